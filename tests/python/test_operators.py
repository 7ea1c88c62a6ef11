"""The library's fused operators and their derived gradients, beside PyTorch's in f64."""

import math

import pytest

import kiln
from kiln import library

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

from kiln.losses import linear_cross_entropy, linear_jsd  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def outcome(function, inputs, grads=None):
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = as_tuple(function(*inputs))
    grads = grads or [torch.randn(y.shape).to(y.dtype) for y in results]
    typed = [g.to(y.dtype) for g, y in zip(grads, results, strict=True)]
    return [*results, *torch.autograd.grad(results, inputs, typed)], grads


def assert_agree(ours, theirs, inputs):
    """No element may be off by more than some roundings of itself and of a typical one."""
    found, grads = outcome(ours, inputs)
    expected, _ = outcome(theirs, [x.double() for x in inputs], grads)
    tolerance = {8: 1e-10, 4: 1e-4, 2: 2**-6}[inputs[0].itemsize]
    for a, b in zip(found, expected, strict=True):
        typical = float(b.detach().nan_to_num(0, 0, 0).square().mean().sqrt()) if b.numel() else 0
        torch.testing.assert_close(a.double(), b, rtol=tolerance, atol=tolerance * typical)


def normed(x, eps=0.01):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def sparsemax(x):
    ordered = x.sort(-1, descending=True).values
    thresholds = (ordered.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def labels(x):
    """The first row of each batch is ignored."""
    found = torch.arange(x.shape[:-1].numel()).view(x.shape[:-1]) * 11 % x.shape[-1]
    return found.index_fill(-1, torch.tensor(0), -100)


def counted_mean(losses, x):
    return losses[labels(x) != -100].mean()


def jsd(log_q, log_p, beta):
    if beta in (0, 1):
        first, second = (log_q, log_p) if beta else (log_p, log_q)
        return (first.exp() * (first - second)).sum(-1)
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    return beta * jsd(log_m, log_p, 0) + (1 - beta) * jsd(log_m, log_q, 0)


def cross_entropy(x):
    x, target = 2 * (x.flatten(0, 1) / 2).tanh(), labels(x).flatten()
    z_loss = 0.1 * x.logsumexp(-1)[target != -100].square().mean()
    return F.cross_entropy(x, target, label_smoothing=0.2) + z_loss


def grpo_arguments(x):
    steps = torch.arange(x.shape[:2].numel(), dtype=torch.float64).view(x.shape[:2])
    near = -math.log(x.shape[2]) + steps.sin()
    named = {"old_logp": near, "ref_logp": near.flip(1), "mask": labels(x) != -100}
    return (labels(x), steps[:, 1].cos() * 2), named


def ppo(logp, ratio, advantage):
    return torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.4) * advantage)


def cispo(logp, ratio, advantage):
    return ratio.detach().clamp(max=1.2) * advantage * logp


def sapo(logp, ratio, advantage):
    tau = torch.where(advantage > 0, 1.0, 1.5)
    return 4 / tau * (tau * (ratio - 1)).sigmoid() * advantage


def grpo(x, objective=ppo):
    (tokens, advantages), named = grpo_arguments(x)
    logp = (x / 0.9).log_softmax(-1).gather(-1, tokens.clamp(min=0)[..., None])[..., 0]
    ratio, gap = (logp - named["old_logp"]).exp(), named["ref_logp"] - logp
    gain = objective(logp, ratio, advantages[:, None])
    return (0.04 * (gap.exp() - gap - 1) - gain) * named["mask"]


def grpo_loss(x, **settings):
    positional, named = grpo_arguments(x)
    exact = torch.promote_types(x.dtype, torch.float32)
    named = {name: t.to(exact) if t.is_floating_point() else t for name, t in named.items()}
    return library.grpo_loss(x, positional[0], positional[1].to(exact), **named, **settings)[0]


# The inputs' shapes, where X is [2, rows, N]; Kiln's function; and PyTorch's.
OPERATORS = {
    "rms_norm": (
        "X N",
        lambda x, w: library.rms_norm(x, w, eps=0.01, offset=1),
        lambda x, w: normed(x) * (1 + w),
    ),
    "add_rms_norm": (
        "X X N",
        lambda *inputs: library.add_rms_norm(*inputs, eps=0.01),
        lambda x, r, w: (normed(x + r) * w, x + r),
    ),
    "gated_rms_norm": (
        "X X N",
        lambda *inputs: library.gated_rms_norm(*inputs, eps=0.01),
        lambda x, g, w: normed(x) * w * F.silu(g),
    ),
    "gate_first": (
        "X X N",
        lambda *inputs: library.gated_rms_norm(*inputs, eps=0.01, gate_first=True),
        lambda x, g, w: normed(x * F.silu(g)) * w,
    ),
    "modulated_rms_norm": (
        "X 2,1,N N 2,1,N",
        lambda x, s, w, b: library.modulated_rms_norm(x, s, weight=w, shift=b, eps=0.01),
        lambda x, s, w, b: normed(x) * w * (1 + s) + b,
    ),
    "poly_norm": (
        "X 3 1",
        lambda *inputs: library.poly_norm(*inputs, eps=0.01),
        lambda x, w, b: w[0] * normed(x**3) + w[1] * normed(x**2) + w[2] * normed(x) + b,
    ),
    "dyt": (
        "X 1 N N",
        lambda x, a, g, b: library.dyt(x, a, g, beta=b),
        lambda x, a, g, b: (a * x).tanh() * g + b,
    ),
    "group_norm": (
        "2,6,N 6 6",
        lambda *inputs: library.group_norm(*inputs, groups=2),
        lambda x, w, b: F.group_norm(x, 2, w, b),
    ),
    "geglu": ("X X", library.geglu, lambda g, u: F.gelu(g, approximate="tanh") * u),
    "exact_geglu": (
        "X X",
        lambda g, u: library.geglu(g, u, approximate=False),
        lambda g, u: F.gelu(g) * u,
    ),
    "gelu": ("X", library.gelu, F.gelu),
    "relu": ("X", library.relu, F.relu),
    "squared_relu": ("X", library.squared_relu, lambda x: x.relu().square()),
    "sparsemax": ("X", library.sparsemax, sparsemax),
    "kl_div": (
        "X X",
        lambda x, y: library.kl_div(x, y.abs()),
        lambda x, y: F.kl_div(x.flatten(0, 1), y.abs().flatten(0, 1), reduction="batchmean"),
    ),
    "log_target": (
        "X X",
        lambda x, y: library.kl_div(x, y, log_target=True, reduce=False),
        lambda x, y: F.kl_div(x, y, log_target=True, reduction="none").sum(-1),
    ),
    "tvd": (
        "X X",
        lambda p, q: library.tvd(p, q, labels=labels(p)),
        lambda p, q: counted_mean((p - q).abs().sum(-1) / 2, p),
    ),
    "jsd": (
        "X X",
        lambda x, y: library.jsd(x, y, labels=labels(x), beta=0.3),
        lambda x, y: counted_mean(jsd(x, y, 0.3), x),
    ),
    "jsd_of_logits": (
        "X X",
        lambda x, y: library.jsd(x, y, beta=1, temperature=2),
        lambda x, y: jsd((x / 2).log_softmax(-1), (y / 2).log_softmax(-1), 1).mean(),
    ),
    "cross_entropy": (
        "X",
        lambda x: library.cross_entropy(
            x.flatten(0, 1), labels(x).flatten(), label_smoothing=0.2, softcap=2, z_loss=0.1
        ),
        cross_entropy,
    ),
    "grpo_loss": ("X", grpo_loss, grpo),
    "cispo": ("X", lambda x: grpo_loss(x, cap=1.2), lambda x: grpo(x, cispo)),
    "sapo": (
        "X",
        lambda x: grpo_loss(x, tau_positive=1, tau_negative=1.5),
        lambda x: grpo(x, sapo),
    ),
}
# Several short rows to a block; and a cluster's row, which starts at every misalignment.
ROWS = [(torch.float64, 37, 21), (torch.bfloat16, 3, 8301)]


@pytest.mark.parametrize(("dtype", "rows", "length"), ROWS, ids=["short", "long"])
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_and_its_gradients_are_pytorchs(device, name, dtype, rows, length):
    shapes, ours, theirs = OPERATORS[name]
    spelled = shapes.replace("X", f"2,{rows},N").replace("N", str(length)).split()
    inputs = [torch.randn([int(n) for n in shape.split(",")]).to(dtype) for shape in spelled]
    assert_agree(ours, theirs, inputs)


@pytest.mark.parametrize("name", ["modulated_rms_norm", "poly_norm", "dyt", "tvd", "group_norm"])
def test_the_gradient_of_what_no_row_uses_is_zero(device, name):
    shapes, ours, _ = OPERATORS[name]
    spelled = shapes.replace("2,6,N", "0,6,8").replace("X", "2,0,N").replace("N", "8").split()
    inputs = [torch.randn([int(n) for n in shape.split(",")]) for shape in spelled]
    found, _ = outcome(library.tvd if name == "tvd" else ours, inputs)
    assert [x.shape for x in found[1:]] == [x.shape for x in inputs]
    assert not any(x.any() for x in found)


def test_ties_and_infinities_have_pytorchs_gradient(device):
    x = torch.tensor([[0.0, -0.0, 1.0, -1.0, -200.0, 200.0]])
    for name in ("relu", "squared_relu", "geglu", "tvd"):
        shapes, ours, theirs = OPERATORS[name]
        if name == "tvd":
            ours, theirs = library.tvd, lambda p, q: (p - q).abs().sum() / 2
        assert_agree(ours, theirs, [x, x.abs()][: len(shapes.split())])
    masked, target = torch.tensor([[1.0, -math.inf, 2.0]]), torch.tensor([2])
    assert_agree(
        lambda v: library.cross_entropy(v, target), lambda v: F.cross_entropy(v, target), [masked]
    )


def test_what_does_not_count_gives_no_nan(device):
    x = torch.tensor([[1.0, 2.0, 3.0], [math.nan, math.inf, 0.0]])
    target = torch.tensor([1, -100])
    assert_agree(
        lambda v: library.cross_entropy(v, target),
        lambda v: F.cross_entropy(v[:1], target[:1]),
        [x],
    )
    log_p = torch.tensor([[-math.inf, -0.5, -1.0], [-math.inf, -1.0, -0.5]])
    log_q = torch.tensor([[-math.inf, -1.0, -0.5], [-2.0, -0.7, -1.0]])
    assert_agree(
        lambda q, p: library.jsd(q, p, reduce=False),
        lambda q, p: jsd(q.clamp(min=-700), p.clamp(min=-700), 0.5),
        [log_q, log_p],
    )
    (loss, gradient), _ = outcome(lambda v: library.cross_entropy(v, target[1:]), [x[:1]])
    assert loss.isnan()
    assert not gradient.any()


def sinkhorn(logits):
    matrix = logits.softmax(-1) + 1e-6
    for axis in [-2, -1, -2, -1, -2]:
        matrix = matrix / (matrix.sum(axis, True) + 1e-6)
    return matrix


@pytest.mark.parametrize(("n", "dtype"), [(3, torch.float64), (4, torch.float16)])
def test_the_coefficients_of_hyper_connections(device, n, dtype):
    def theirs(x, phi, bias, alphas):
        mixed = (normed(x.flatten(-2)) @ phi).split([n, n, n * n], -1)
        parts = zip(mixed, alphas, bias.split([n, n, n * n]), strict=True)
        pre, post, res = (mix * alpha + b for mix, alpha, b in parts)
        projected = torch.cat([x.flatten(-2) @ phi, x.square().sum((-2, -1))[..., None]], -1)
        coefficients = (
            pre.sigmoid() + 0.1,
            3 * post.sigmoid(),
            sinkhorn(res.unflatten(-1, (n, n))),
        )
        return *coefficients, projected / 100

    def ours(x, phi, bias, alphas):
        settings = {"iterations": 3, "rms_eps": 0.01, "pre_eps": 0.1, "post_mult": 3}
        *coefficients, projected = library.mhc_coeffs(x, phi, bias, *alphas, **settings)
        return *coefficients, projected / 100

    count = n * (n + 2)
    inputs = [torch.randn(2, 35, n, 75), torch.randn(n * 75, count) / 16, torch.randn(count)]
    assert_agree(ours, theirs, [x.to(dtype) for x in (*inputs, torch.randn(3))])


@pytest.mark.parametrize(("streams", "width"), [(3, 203), (4, 203), (4, 2056)])
def test_hyper_connections(device, streams, width):
    def theirs(x, pre, post, logits):
        layer = (pre[..., None] * x).sum(-2).tanh()
        return sinkhorn(logits) @ x + post[..., None] * layer[..., None, :]

    def ours(x, pre, post, logits):
        layer = library.mhc_pre(x, pre).tanh()
        return library.mhc_post_res(x, layer, post, library.sinkhorn(logits, iterations=3))

    shapes = [(streams, width), (streams,), (streams,), (streams, streams)]
    assert_agree(ours, theirs, [torch.randn(2, 9, *shape) for shape in shapes])


def rotated(x, cos, sin):
    a, b, rest = x.split([cos.shape[-1], cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def test_ropes_variants(device):
    x, (cos, sin) = torch.randn(2, 3, 5, 24), torch.randn(2, 3, 5, 12)
    part = (cos[0, :, :8], sin[0, :, :8])
    assert_agree(lambda v: library.rope(v, *part, width=16), lambda v: rotated(v, *part), [x])
    merged = [torch.cat([t[0, :, :2], t[1, :, 2:7], t[2, :, 7:]], -1) for t in (cos, sin)]
    assert_agree(lambda v: library.mrope(v, cos, sin, 2, 5), lambda v: rotated(v, *merged), [x])
    scale = torch.tensor(2.0**-7)
    found = library.rope_fp8(x.requires_grad_(), *part, scale, width=16)
    exact = rotated(x, *part) / scale
    assert found.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(found.float(), exact.clamp(-448, 448), rtol=2**-4, atol=2**-10)
    grad = torch.randn(x.shape).to(found.dtype)
    gradients = [torch.autograd.grad(y, x, grad.to(y.dtype)) for y in (found, exact)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("name", ["add_rms_norm", "cross_entropy", "swiglu"])
def test_a_backward_kernel_can_give_the_outputs_too(device, name):
    x, other, weight = torch.randn(5, 70), torch.randn(5, 70), torch.randn(70)
    inputs = {"add_rms_norm": (x, other, weight), "cross_entropy": (x, labels(x))}
    given = inputs.get(name, (x, other))
    outputs = as_tuple(library[name](*given))
    grad = torch.randn_like(outputs[0])
    gradients = as_tuple(library[name].backward(grad, *given))
    found = library[name].backward(grad, *given, with_outputs=True)
    torch.testing.assert_close(found, (*gradients, *outputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_linear_layers_cross_entropy_goes_through_in_chunks(device, dtype):
    hidden, weight = torch.randn(2, 150, 24).to(dtype), (torch.randn(203, 24) / 4).to(dtype)
    target = labels(torch.empty(2, 150, 203))

    def theirs(h, w):
        return 3 * F.cross_entropy((h @ w.T).flatten(0, 1), target.flatten(), label_smoothing=0.1)

    def ours(h, w):
        return 3 * linear_cross_entropy(h, w, target, label_smoothing=0.1, chunk_bytes=1)

    assert_agree(ours, theirs, [hidden, weight])


def test_a_chunked_loss_can_go_backward_twice_or_not_at_all(device):
    hidden, weight = torch.randn(9, 8, requires_grad=True), torch.randn(20, 8)
    target = torch.arange(9)
    loss = linear_cross_entropy(hidden, weight, target, divisor=2)
    expected = F.cross_entropy(hidden @ weight.T, target, reduction="sum") / 2
    for scale in (2, 3):
        found, wanted = (
            torch.autograd.grad(scale * y, hidden, retain_graph=True) for y in (loss, expected)
        )
        torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    with pytest.raises(kiln.InputError, match="no second derivative"):
        torch.autograd.grad(loss, hidden, create_graph=True)
    with torch.no_grad():
        torch.testing.assert_close(
            linear_cross_entropy(hidden, weight, target, divisor=2), expected
        )
    with pytest.raises(kiln.InputError, match="one label for each token"):
        linear_cross_entropy(hidden, weight, target[1:])
    (loss, *gradients), _ = outcome(
        lambda h, w: linear_cross_entropy(h, w, target[:0]), [hidden[:0], weight]
    )
    assert loss.isnan()
    assert not gradients[1].any()


def test_a_linear_layers_jsd_goes_through_in_chunks(device):
    teacher, target = (torch.randn(140, 16), torch.randn(51, 16)), labels(torch.empty(140, 51))

    def theirs(h, w):
        logits = (h @ w.T, teacher[0].double() @ teacher[1].double().T)
        return jsd(*((x / 2).log_softmax(-1) for x in logits), 0.3)[target != -100].mean()

    def ours(h, w):
        return linear_jsd(h, w, *teacher, target, beta=0.3, temperature=2, chunk_bytes=1)

    assert_agree(ours, theirs, [torch.randn(140, 8), torch.randn(51, 8)])


@pytest.mark.parametrize(
    ("m", "n", "k"), [(700, 520, 130), (390, 72, 2100)], ids=["tiles", "split"]
)
def test_a_product_is_added_once_to_each_element(device, m, n, k):
    total, a, b = (torch.randint(-2, 3, shape).bfloat16() for shape in [(m, n), (k, m), (k, n)])
    expected = total.float() + (a.T.float() @ b.float()).bfloat16().float()
    library.add_matmul(total, a.T, b)
    torch.testing.assert_close(total.float(), expected, rtol=2**-7, atol=0)


@pytest.mark.parametrize(("alpha", "beta"), [(0.5, 1), (2, -0.25), (1, 0)])
def test_both_terms_of_a_sum_have_a_factor(device, alpha, beta):
    total, a, b = torch.randn(70, 40), torch.randn(70, 24).half(), torch.randn(24, 40).half()
    if beta == 0:
        total[3] = math.nan
    expected = torch.addmm(total, a.float(), b.float(), alpha=alpha, beta=beta)
    library.add_matmul(total, a, b, alpha=alpha, beta=beta)
    torch.testing.assert_close(total, expected, rtol=1e-5, atol=1e-5)
