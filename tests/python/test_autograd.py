"""A gradient through a kernel is PyTorch's, or it raises."""

import numpy as np
import pytest

import kiln
from kiln import library

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from kiln.torch import custom_op  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def leaf(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=request.param, requires_grad=True)


def assert_same_gradients(found, expected, inputs):
    grad = torch.randn_like(expected)
    found, expected = ([y, *torch.autograd.grad(y, inputs, grad)] for y in (found, expected))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def labels(logits):
    return torch.tensor([3, 1, 0, 36, 1], device=logits.device)


def tables(x):
    angles = torch.arange(15, device=x.device).view(5, 3)
    return angles.cos(), angles.sin()


def rotated_neighbours(x):
    pairs = torch.view_as_complex(x.unflatten(-1, (3, 2)))
    return torch.view_as_real(pairs * torch.complex(*tables(x))).flatten(-2)


ROWS = (5, 37)
# The kernel, its inputs' shapes, how it is called, and PyTorch's function.
RULES = [
    ("softmax", [ROWS], lambda f, x: f(x, axis=0), lambda x: x.softmax(0)),
    (
        "rms_norm",
        [(2, *ROWS), (37,)],
        lambda f, x, w: f(x, weight=w, eps=0.5),
        lambda x, w: F.rms_norm(x, [37], w, 0.5),
    ),
    (
        "layer_norm",
        [ROWS, (37,), (37,)],
        lambda f, *args: f(*args, eps=0.5),
        lambda x, w, b: F.layer_norm(x, [37], w, b, 0.5),
    ),
    ("swiglu", [(5, 1), ROWS], None, lambda gate, up: F.silu(gate) * up),
    (
        "cross_entropy",
        [ROWS],
        lambda f, x: f(x, labels(x), ignore_index=1),
        lambda x: F.cross_entropy(x, labels(x), ignore_index=1),
    ),
    (
        "cross_entropy",
        [ROWS],
        lambda f, x: f(x, labels(x), reduce=False),
        lambda x: F.cross_entropy(x, labels(x), reduction="none"),
    ),
    (
        "attention",
        [(1, 2, 5, 16), (1, 2, 7, 16), (1, 2, 7, 8)],
        lambda f, *qkv: f(*qkv, scale=0.7),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, scale=0.7),
    ),
    (
        "dropout",
        [ROWS],
        lambda f, x: f(x, seed=7, p=0.25),
        lambda x: x * library.dropout(torch.ones_like(x), seed=7, p=0.25),
    ),
    ("add", [ROWS, (37,)], None, torch.add),
    ("copy", [ROWS], None, torch.clone),
    ("cast", [ROWS], lambda f, x: f(x, to=torch.float64), lambda x: x.double()),
    ("transpose", [(3, 3, 3)], lambda f, x: f(x, axis0=0), lambda x: x.transpose(0, -1)),
    ("rope", [(2, 5, 6)], lambda f, x: f(x, *tables(x), interleaved=True), rotated_neighbours),
    ("matmul", [(2, 5, 7), (7, 3)], None, torch.matmul),
    ("matmul", [(7,), (2, 7, 3)], None, torch.matmul),
    ("matmul", [(2, 5, 7), (7,)], None, torch.matmul),
    (
        "linear",
        [(5, 7), (3, 7), (3,)],
        lambda f, x, w, b: f(x, w, bias=b, gelu=True),
        lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"),
    ),
    (
        "linear",
        [(5, 7), (6, 7)],
        lambda f, x, w: f(x, w, swiglu=True),
        lambda x, w: F.silu(F.linear(x, w[::2])) * F.linear(x, w[1::2]),
    ),
    (
        "linear",
        [(2, 5, 7), (3, 7), (3,), (2, 5, 3)],
        lambda f, x, w, b, r: f(x, w, bias=b, residual=r),
        lambda x, w, b, r: F.linear(x, w, b) + r,
    ),
    (
        "conv",
        [(2, 4, 7, 6), (6, 2, 3, 3), (6,)],
        lambda f, x, w, b: f(x, w, bias=b, groups=2, stride=2, padding=1),
        lambda x, w, b: F.conv2d(x, w, b, groups=2, stride=2, padding=1),
    ),
]


@pytest.mark.parametrize(("name", "shapes", "call", "theirs"), RULES, ids=[r[0] for r in RULES])
def test_a_library_kernel_has_pytorchs_gradient(leaf, name, shapes, call, theirs):
    inputs, op = [leaf(*shape) for shape in shapes], custom_op(library[name])
    call = call or (lambda f, *args: f(*args))
    torch._dynamo.reset()
    compiled = torch.compile(lambda *args: call(op, *args), backend="aot_eager", fullgraph=True)
    for found in (call(library[name], *inputs), compiled(*inputs)):
        assert_same_gradients(found, theirs(*inputs), inputs)


def test_a_configured_kernel_keeps_its_gradient_and_a_namesake_has_none(leaf, kernels):
    x = leaf(*ROWS)
    assert_same_gradients(library.softmax.configured()(x), x.softmax(-1), x)
    with pytest.raises(kiln.InputError, match="copy has no backward pass"):
        kernels.copy(x[0]).sum().backward()


def test_a_direct_call_keeps_its_gradient_under_torch_compile(leaf):
    x = leaf(*ROWS)
    compiled = torch.compile(lambda v: library.softmax(v * 2) + v, fullgraph=True)
    assert_same_gradients(compiled(x), (x * 2).softmax(-1) + x, x)


def test_any_other_kernel_raises_when_a_gradient_is_asked(leaf, kernels):
    x, w = leaf(300), leaf(4, 300)
    buffer, changed, by_op = torch.zeros(2, 300, device=x.device), x * 1, x * 1
    kernels.affine(x, out=buffer[1])
    kernels.increment(changed[1:])
    custom_op(kernels.increment, outputs=0, mutates=["x"])(by_op)
    assert torch.equal(changed[1:], x[1:] + 1)
    for result in [
        kernels.affine(x.detach(), bias=x),
        kernels.half_and_negated(x)[1],
        library.top_k(x)[0],
        library.rope(w.detach(), x[:150], x[150:]),
        buffer,
        changed,
        by_op,
    ]:
        with pytest.raises(kiln.InputError, match=r"no backward pass|no gradient for"):
            (result.sum() + x.sum()).backward()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        custom_op(kernels.affine)(x).sum().backward()

    assert not library.argmax(x).requires_grad
    assert torch.equal(torch.autograd.grad((kernels.affine(x) * w).sum(), w)[0][0], 2 * x)
    with torch.no_grad():
        assert not kernels.affine(x).requires_grad


def test_another_frameworks_array_cannot_drop_a_gradient(kernels):
    x, array = torch.ones(300, requires_grad=True), np.ones(300, np.float32)
    for call in (
        lambda: kernels.affine(array, bias=x),
        lambda: library.add(array, x),
        lambda: library.add(x, x, out=array),
    ):
        with pytest.raises(kiln.InputError, match="ndarray cannot carry a gradient"):
            call()
    assert array[0] == 1


def test_a_second_derivative_is_right_or_raises(leaf):
    def second(function, x):
        (first,) = torch.autograd.grad((function(x) * x.detach()).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum() + x.sum(), x)[0]

    x = leaf(7, 7)
    torch.testing.assert_close(
        second(lambda v: library.matmul(v, v), x), second(lambda v: v @ v, x), rtol=1e-4, atol=1e-3
    )
    with pytest.raises(kiln.InputError, match="softmax_backward has no backward pass"):
        second(library.softmax, x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_other_kinds_of_derivative_raise(leaf):
    x, op = leaf(*ROWS).detach(), custom_op(library.softmax)
    for function in (library.softmax, op):
        with forward_ad.dual_level(), pytest.raises(kiln.InputError, match="forward-mode"):
            function(forward_ad.make_dual(x, x))
        with pytest.raises(kiln.InputError, match=r"forward-mode|torch\.func"):
            torch.func.jvp(function, (x,), (x,))
    for transform in (torch.func.jacrev, torch.vmap, torch.func.functionalize):
        with pytest.raises(kiln.InputError, match=r"torch\.func"):
            transform(lambda v: library.softmax(v))(x)


def test_an_output_that_is_passed_joins_autograd(leaf):
    def overwrite(x, softmax):
        blank, buffer, same = torch.empty_like(x), torch.stack([x, x]), x * 2
        for source, out in [(x, blank), (x * 3, buffer[1]), (same, same)]:
            softmax(source, out)
        return blank + buffer + same

    x = leaf(*ROWS)
    found = overwrite(x, lambda v, out: library.softmax(v, out=out))
    assert_same_gradients(found, overwrite(x, lambda v, out: out.copy_(v.softmax(-1))), x)
    with pytest.raises(kiln.InputError, match="output 0 must be"):
        library.softmax(x, out=x[0] * 1)


def test_a_write_spoils_what_autograd_saved(leaf, kernels):
    w = leaf(300)
    for write in (
        lambda v: kernels.affine(w.detach(), out=v),
        lambda v: kernels.half_and_negated(w.detach(), out=(torch.empty_like(v[:150]), v)),
        lambda v: kernels.increment(v[5:]),
        lambda v: library.add(w, w, out=v),
    ):
        saved = torch.ones_like(w)
        # From its third time on, a call takes a shorter path.
        for _ in range(4):
            product = (w * saved).sum()
            write(saved)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                product.backward()
    product = (w * saved.detach_()).sum()
    kernels.affine(saved, bias=saved)
    product.backward()

    hidden = w * 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        library.rms_norm(hidden, w, out=hidden.detach()).sum().backward()


def test_a_write_that_pytorch_forbids_is_refused(leaf, kernels):
    w = leaf(300)
    with torch.inference_mode():
        frozen = torch.zeros_like(w)
        kernels.increment(frozen)
    for target, cause in [(w, "a leaf"), (w[:], "a leaf"), (frozen, "an inference tensor")]:
        before = target.tolist()
        with pytest.raises(kiln.InputError, match=cause):
            kernels.increment(target)
        with pytest.raises(kiln.InputError, match=cause):
            library.copy(w.detach() * 2, out=target)
        assert target.tolist() == before
    with torch.no_grad():
        kernels.affine(frozen, out=w)
    assert (w.tolist(), w.is_leaf) == ([2] * 300, True)


def test_a_mistake_in_a_call_is_named_under_autograd_too(leaf):
    x = leaf(*ROWS)
    for call, cause in [
        (lambda: library.rms_norm(x), "'weight' is missing"),
        (lambda: library.softmax(x, 0), "takes 1 arguments"),
        (lambda: library.softmax(x, dim=0), "no parameter 'dim'"),
    ]:
        with pytest.raises(kiln.InputError, match=cause):
            call()


@pytest.mark.parametrize("way", ["no grad", "grad", "compiled"])
def test_dropout_draws_from_pytorchs_generator(leaf, way):
    def twice(v):
        return library.dropout(v + 0), library.dropout(v, seed=None)

    def masks(seed):
        torch.manual_seed(seed)
        return [(y != 0).tolist() for _ in range(2) for y in twice(x)]

    x = leaf(300).requires_grad_(way != "no grad")
    if way == "compiled":
        twice = torch.compile(twice, backend="aot_eager")
    first = masks(1)
    assert masks(1) == first
    assert len({tuple(mask) for mask in first + masks(2)}) == 8


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropouts_gradient_has_its_mask(leaf, reentrant):
    def function(v):
        return library.dropout(v).square()

    x = leaf(300)
    y = function(x) if reentrant is None else checkpoint(function, x, use_reentrant=reentrant)
    library.dropout(x)
    y.sum().backward()
    assert 100 < y.count_nonzero() < 200
    torch.testing.assert_close(x.grad, 8 * x * (y != 0))


def test_dropout_as_an_operator_needs_a_seed(leaf):
    with pytest.raises(RuntimeError, match="seed"):
        custom_op(library.dropout)(leaf(300))


@needs_gpu
def test_a_graph_cannot_capture_a_drawn_seed():
    x = torch.ones(300, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        library.dropout(x, seed=1)
        with pytest.raises(kiln.InputError, match="a graph would replay"):
            library.dropout(x)
