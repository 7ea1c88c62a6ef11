"""Routing, grouped products and the experts' layer, against PyTorch in f64."""

import pytest

import kiln

torch = pytest.importorskip("torch")
from kiln import library  # noqa: E402

pytestmark = pytest.mark.usefixtures("default_device")
ENDS, ROWS = [70, 70, 203, 210], 230


def normal(*shape):
    return torch.randn(shape).bfloat16()


def assert_close(ours, truth, tolerance=5e-3):
    assert ours.shape == truth.shape
    assert ((ours - truth).abs() <= tolerance * (truth.abs() + 2 * truth.std())).all()


def assert_same_gradients(ours, theirs, inputs, tolerance):
    leaves, exact = (
        [x.requires_grad_() for x in inputs],
        [x.detach().double().requires_grad_() for x in inputs],
    )
    out, truth = ours(*leaves), theirs(*exact)
    grad = torch.randn_like(out)
    found = [out, *torch.autograd.grad(out, leaves, grad)]
    for x, y in zip(found, [truth, *torch.autograd.grad(truth, exact, grad.double())], strict=True):
        assert_close(x, y, tolerance)
    return found


def by_groups(a, b, ends):
    """For packed or masked rows; those of no group give zeros, whatever they hold."""
    if a.dim() == 3:
        return torch.where(torch.arange(a.shape[1])[:, None] < ends[:, None, None], a @ b, 0)
    *parts, rest = a.tensor_split(ends.tolist())
    return torch.cat([*map(torch.matmul, parts, b), rest.new_zeros(len(rest), b.shape[2])])


def rows_in_groups(is_masked, depth):
    ends = torch.tensor([70, 0, 133, 7] if is_masked else ENDS)
    a = normal(4, 133, depth) if is_masked else normal(ROWS, depth)
    a[(-1, slice(7, None)) if is_masked else slice(ENDS[-1], None)] = torch.nan
    return a, ends


def test_masked_groups_use_the_start_of_their_room():
    (a, counts), b = rows_in_groups(True, 72), normal(4, 72, 40)
    assert_close(library.grouped_matmul(a, b, counts), by_groups(a.double(), b.double(), counts))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_groups_along_k_give_a_matrix_each(is_transposed):
    (a, ends), b = rows_in_groups(False, 136), normal(ROWS, 72)
    parts = zip(*(x.double().tensor_split(ENDS)[:-1] for x in (a, b)), strict=True)
    found = library.grouped_matmul(a.T if is_transposed else a.T.contiguous(), b, ends)
    assert_close(found, torch.stack([x.T @ y for x, y in parts]))


def test_a_grouped_product_has_gradients():
    ends, inputs = torch.tensor(ENDS), [normal(ROWS, 72), normal(4, 72, 50)]
    assert_same_gradients(
        lambda a, b: library.grouped_matmul(a, b, ends),
        lambda a, b: by_groups(a, b, ends),
        inputs,
        5e-3,
    )


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("columns", [128, 0])
def test_groups_in_fp8(is_masked, columns):
    (a, ends), sides = rows_in_groups(is_masked, 272), {"block_rows": 1, "block_columns": columns}
    codes, scales = library.quantize_fp8(
        a.flatten(0, -2) * torch.rand(272).mul(9).bfloat16(), **sides
    )
    a = library.dequantize_fp8(codes, scales, dtype=torch.float32, **sides).view(a.shape)
    b, b_scale = normal(4, 200, 272).to(codes.dtype).mT, torch.rand(4, 3, 2)
    wide = b.double() * b_scale.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :272, :200]
    given = codes.view(a.shape), b, scales.view(*a.shape[:-1], -1), b_scale, ends
    assert_close(library.grouped_scaled_matmul(*given), by_groups(a.double(), wide, ends))


@pytest.mark.parametrize("is_masked", [False, True])
def test_groups_with_int4_weights(is_masked):
    x, ends = rows_in_groups(is_masked, 256)
    parts = [library.quantize_int4(normal(80, 256), group_size=64) for _ in range(4)]
    packed, scales, zeros = map(torch.stack, zip(*parts, strict=True))
    k = torch.arange(256)
    numbers = packed[..., k // 32 * 4 + k % 8 // 2] >> (k % 32 // 8 * 4 + k % 2 * 16) & 15
    wide = (numbers.mT - zeros[:, k // 64]) * scales[:, k // 64].double()
    found = library.grouped_int4_matmul(x, packed, scales, ends, zeros=zeros, group_size=64)
    assert_close(found, by_groups(x.double(), wide, ends))


@pytest.mark.parametrize("save", [False, True])
def test_the_layer_has_gradients_that_repeat(save):
    experts = torch.randint(-1, 4, (150, 3))
    inputs = [
        normal(150, 72) / 8,
        normal(5, 40, 72).mT,
        normal(5, 72, 40),
        normal(5, 40, 72),
        torch.rand(150, 3),
    ]

    def ours(*given):
        result = library.moe(*given[:4], experts, given[4], save=save)
        return result[0] if save else result

    def theirs(x, gate, up, down, weights):
        shares = ((experts[..., None] == torch.arange(5)) * weights[..., None]).sum(1)
        return torch.einsum(
            "te,eth->th", shares, (torch.nn.functional.silu(x @ gate) * (x @ up)) @ down
        )

    torch.manual_seed(1)
    first = assert_same_gradients(ours, theirs, inputs, 0.02)
    assert not first[2][4].any()
    if save:
        torch.manual_seed(1)
        assert all(map(torch.equal, first, assert_same_gradients(ours, theirs, inputs, 0.02)))


def route(logits, k, sigmoid=False, normalize=True, scale=1, bias=None, groups=1, top_groups=None):
    scores = logits.sigmoid() if sigmoid else logits.softmax(-1)
    merit = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    best = merit.topk(1 if bias is None else 2).values.sum(-1).topk(top_groups or groups).indices
    is_kept = (best[..., None] == torch.arange(groups)).any(1)[..., None]
    chosen = merit.masked_fill(~is_kept, -torch.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, chosen)
    return (weights / weights.sum(-1, keepdim=True) if normalize else weights) * scale, chosen


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (128, {"k": 8}),
        (60, {"k": 4, "normalize": False, "groups": 6, "top_groups": 2}),
        (256, {"k": 8, "sigmoid": True, "scale": 2.5, "bias": True, "groups": 8, "top_groups": 4}),
    ],
)
def test_routing_chooses_as_the_models_do(experts, options):
    logits = torch.randn(37, experts)
    options = options | ({"bias": torch.randn(experts) / 4} if "bias" in options else {})
    assert torch.equal(
        library.route_experts(logits, **options)[1], route(logits.double(), **options)[1]
    )
    assert_same_gradients(
        lambda x: library.route_experts(x, **options)[0],
        lambda x: route(x, **options)[0],
        [logits],
        1e-5,
    )


@pytest.mark.parametrize("given", [None, 0.004])
def test_nvfp4_takes_the_nearest_number_and_feeds_the_block_scaled_product(given):
    x = normal(130, 288) * torch.rand(130, 1).bfloat16()
    x[3] = 0
    codes, scales, whole = library.quantize_nvfp4(x, scale=given and torch.tensor(given))
    torch.testing.assert_close(
        whole, torch.tensor(given) if given else x.abs().max().float() / 2688
    )
    magnitudes = x.float().view(130, -1, 16).abs().amax(-1)
    assert torch.equal(scales.float(), (magnitudes / (6 * whole)).to(scales.dtype).float())
    numbers = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()
    numbers, step = torch.cat([numbers, -numbers]), scales.double().repeat_interleave(16, 1) * whole
    wide = numbers[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()] * step
    least = (x[..., None] - numbers * step[..., None]).abs().amin(-1)
    assert ((x - wide).abs() <= least + 1e-6).all()
    product = library.matmul_mx(codes, scales, codes, scales, to=torch.float32) * whole**2
    assert_close(product, wide @ wide.T, 1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (1, 0), (1, 64), (128, 128)])
def test_8_bit_integers_round_to_the_nearest_step(rows, columns):
    x, sides = torch.randn(130, 200), {"block_rows": rows, "block_columns": columns}
    codes, scale = library.quantize_fp8(x, dtype=torch.int8, **sides)
    step = scale.repeat_interleave(rows or 130, 0).repeat_interleave(columns or 200, 1)[:130, :200]
    assert codes.abs().max() == 127
    assert ((x - codes * step).abs() <= 0.5001 * step).all()
    assert torch.equal(
        library.dequantize_fp8(codes, scale, dtype=torch.float32, **sides), codes * step
    )


def test_a_count_past_its_room_is_named(default_device):
    if default_device == "cuda":
        pytest.skip("on a GPU, a failed check ends the context")
    with pytest.raises(kiln.Error, match=r"ends\[1\] is 9, but must be from 0 to 8"):
        library.grouped_matmul(normal(2, 8, 16), normal(2, 16, 16), torch.tensor([8, 9]))
