"""A user's kernel that has a backward kernel has a gradient wherever it is called."""

import re
import subprocess
from pathlib import Path

import pytest

import kiln

torch = pytest.importorskip("torch")

from kiln.torch import custom_op  # noqa: E402

SOURCE = Path(__file__).with_name("pairs.cpp")
COMMAND = Path(kiln.__file__).parents[2] / "bin/kiln"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def own():
    return kiln.load(SOURCE)


@pytest.fixture
def inputs():
    torch.manual_seed(0)
    shapes = [(5, 40), (5, 40), (40,)]
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def add_norm(x, residual, weight):
    h = x + residual
    return h * (h.square().mean(-1, True) + 0.5).rsqrt() * weight, h


def assert_same_gradients(ours, theirs, inputs):
    found, expected = (
        [y, *torch.autograd.grad(y, inputs)] for y in (ours(*inputs), theirs(*inputs))
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def command(*words, status=0):
    done = subprocess.run([COMMAND, *words, "--load", SOURCE], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


LOSSES = [
    lambda y, h: y.sum(),
    lambda y, h: h.sin().sum() + 0 * y.sum(),
    lambda y, h: (y * h).sum(),
]


@pytest.mark.parametrize("way", ["direct", "compiled", "operator", "bundle"])
def test_a_row_function_trains(own, inputs, way, tmp_path):
    kernel = custom_op(own.add_norm) if way == "operator" else own.add_norm
    if way == "bundle":
        example = ["add_norm", "f32[5,40]", "f32[5,40]", "f32[40]", "--only-examples"]
        command("compile", *example, "--backward", "--emit", "bundle", "-o", tmp_path / "k.kiln")
        kernel = kiln.load(tmp_path / "k.kiln").add_norm
    for loss in LOSSES:

        def ours(*given, loss=loss):
            return loss(*kernel(*given))

        if way in ("compiled", "operator"):
            torch._dynamo.reset()
            ours = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
        assert_same_gradients(ours, lambda *given, loss=loss: loss(*add_norm(*given)), inputs)


def test_a_bundle_of_a_function_of_elements_serves_any_broadcast(inputs, tmp_path):
    example = ["library.swiglu", "f32[5,40]", "f32[5,40]"]
    command("compile", *example, "--emit", "bundle", "-o", tmp_path / "k.kiln")
    x, y, _ = (x.detach() for x in inputs)
    for gate, up in [(x, y), (x[:1], y), (x, y[:1]), (x[:1], y[:1])]:
        found = kiln.load(tmp_path / "k.kiln").swiglu(gate, up)
        torch.testing.assert_close(found, torch.nn.functional.silu(gate) * up)


def test_a_backward_kernel_skips_what_it_can(own, inputs):
    x, residual, weight = (x.detach() for x in inputs)
    _, h = own.add_norm(x, residual, weight)
    expected = own.add_norm.backward(h, x, residual, weight)
    # Given the sum, it reads neither of its terms, and their two gradients are one.
    nan = torch.full_like(x, torch.nan)
    found = own.add_norm.backward(
        h, nan, nan, weight, out1=h, share_gradients=True, want_weight=False
    )
    torch.testing.assert_close(found[0], expected[1])
    assert [(x.shape, x.dtype) for x in found[1:]] == [((0, 0), torch.bool), ((0,), torch.float32)]


def test_functions_compose_into_one_kernel(own, inputs):
    def theirs(*given):
        y, h = add_norm(*given)
        return (y.abs().amax(-1) / 127 * h.sum(-1)).sum()

    def ours(*given):
        _, scale, h = own.add_norm_quantize(*given)
        return (scale * h.sum(-1)).sum()

    assert_same_gradients(ours, theirs, inputs)
    quantized, scale, _ = own.add_norm_quantize(*inputs)
    assert (quantized - add_norm(*inputs)[0] / scale[:, None]).abs().max() < 0.501
    ptx = command("compile", "add_norm_quantize", "f32[5,40]", "f32[5,40]", "f32[40]")
    assert ptx.count(".entry") == 1


def test_a_view_has_a_gradient_and_cannot_be_overwritten(own, inputs):
    square = inputs[0].detach()[:, :5].clone().requires_grad_()
    weights = inputs[1].detach()[:, :5]
    assert_same_gradients(
        lambda x: (own.transposed(x) * weights).sum(), lambda x: (x.T**2 * weights).sum(), [square]
    )
    with torch.no_grad(), pytest.raises(kiln.InputError, match="overlaps"):
        own.transposed(square, out=square)


def test_a_hand_written_pair_trains_and_is_checked(own, inputs):
    for kernel in (own.square, own.square.configured(), custom_op(own.square)):
        assert_same_gradients(lambda w, f=kernel: f(w).sum(), lambda w: 3 * w @ w, inputs[2:])
    with pytest.raises(kiln.InputError, match="unpaired has no backward pass"):
        own.unpaired(inputs[2]).sum().backward()
    assert "x: right at 16 of 300" in command("gradcheck", "square", "f64[300]", "scale=2")
    assert "element 299 of the gradient of x" in command("gradcheck", "wrong", "f64[300]", status=1)
    assert "not paired" in command("gradcheck", "unpaired", "f64[300]", status=2)
    assert "f32 or f64" in command("gradcheck", "add_norm", *["bf16[9]"] * 3, status=2)


@pytest.mark.parametrize(
    ("name", "words", "cause"),
    [
        ("by_extent", "x.dim(0); }", "cannot use its row's extent"),
        ("running", "cumsum", "can only work on each element"),
        ("peeking", "load(x[0])", "cannot touch memory"),
        ("half_of", '"half_of"', "must be in exactly one input"),
    ],
)
def test_a_mistake_in_a_row_function_is_refused_at_its_line(own, inputs, name, words, cause):
    line = next(n for n, text in enumerate(SOURCE.read_text().splitlines(), 1) if words in text)
    with pytest.raises(kiln.InputError, match=rf"pairs\.cpp:{line}: .*{re.escape(cause)}"):
        own[name](inputs[2]).sum().backward()
