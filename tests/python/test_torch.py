import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kiln

torch = pytest.importorskip("torch")
from kiln.torch import custom_op  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def x(request):
    return torch.arange(300, dtype=torch.float32, device=request.param)


def test_tensors_are_used_where_they_lie(kernels, x):
    y = kernels.affine(x[1::3], to=torch.bfloat16)
    assert (y.dtype, y.device) == (torch.bfloat16, x.device)
    assert torch.equal(y, (2 * x[1::3]).bfloat16())
    assert torch.equal(kernels.affine(torch.nn.Parameter(x), bias=y[:1].expand(300)), 2 * x + 2)
    assert kernels.total(x).item() == 44850
    assert kernels.affine(x[:0]).shape == (0,)
    kernels.increment(x[299:])
    assert x[-2:].tolist() == [298, 300]


def negated(x):
    """A view whose memory holds the opposite of its values."""
    view = torch.complex(x, x).conj().imag
    assert view.is_neg()
    return view


def test_a_tensor_means_what_it_means_to_pytorch(kernels, x):
    assert torch.equal(kernels.affine(negated(x), bias=negated(x + 1)), -3 * x - 1)
    assert kernels.affine.outputs(negated(x))[0].shape == (300,)
    out = negated(x)
    assert kernels.affine(x, out=out) is out
    kernels.increment(out)
    assert torch.equal(out, 2 * x + 1)

    zeros = torch._efficientzerotensor(302, device=x.device)
    for view in (zeros[:300], zeros[2:]):
        assert torch.equal(kernels.affine(view, bias=x), x)
    with pytest.raises(RuntimeError, match="immutable"):
        kernels.increment(zeros)

    class Tagged(torch.Tensor):
        pass

    assert torch.equal(kernels.affine(x.as_subclass(Tagged)), 2 * x)
    assert np.array_equal(kernels.affine(np.ones(300, "f4"), bias=negated(x.cpu())), 2 - x.cpu())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_that_is_not_its_memory_is_refused(kernels, x):
    freed = x.clone()[4:]
    freed.untyped_storage().resize_(0)
    for wrong, cause in [
        (x.to_sparse(), "sparse"),
        (x[None].to_sparse_csr(), "sparse"),
        (torch.nested.nested_tensor([x, x]), "nested"),
        (torch.nested.nested_tensor([x, x], layout=torch.jagged), "NestedTensor"),
        (torch._subclasses.FakeTensorMode().from_tensor(x), "FakeTensor"),
        (torch.masked.masked_tensor(x, x > 3), "MaskedTensor"),
        (x.to("meta"), "meta"),
        (freed, "freed"),
        (x.to(torch.complex64).conj(), ""),
        (x.to(torch.float8_e8m0fnu), "float8_e8m0fnu"),
        (x.to(torch.float8_e4m3fnuz), ""),
    ]:
        with pytest.raises(kiln.InputError, match=f"'x': .*{cause}"):
            kernels.affine(wrong)


def test_scales_may_be_powers_of_two(x):
    torch.manual_seed(0)
    a, b = torch.randint(-3, 4, (2, 20, 64), device=x.device).to(torch.float8_e4m3fn)
    scales = (2.0 ** torch.randint(-2, 3, (2, 20, 2), device=x.device)).to(torch.float8_e8m0fnu)
    rows, columns = scales[0, :, :1], scales[1, :, :1].T
    found = kiln.library.scaled_matmul(a, b.T, rows, columns, dtype=torch.float32)
    assert torch.equal(found, (a.float() * rows.float()) @ (b.float().T * columns.float()))

    a, b, scales = a.cpu(), b.cpu(), scales.cpu()
    left, right = torch.stack([a, b]).float() * scales.float().repeat_interleave(32, -1)
    nibbles = torch.full((20, 32), 0x42, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)  # 1, 2
    op = torch.compile(custom_op(kiln.library.matmul_mx), backend="aot_eager", fullgraph=True)
    kiln.simulate("sm_120a")
    try:
        for product in (kiln.library.matmul_mx, op):
            found = product(a, scales[0], b, scales[1], to=torch.float32)
            assert torch.equal(found, left @ right.T)
        found = kiln.library.matmul_mx(nibbles, scales[0], nibbles, scales[1], to=torch.float32)
        assert torch.equal(found, 16 * (1 + 4) * scales[0].float() @ scales[1].float().T)
    finally:
        kiln.simulate()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_tracer_never_misses_a_call(kernels, x):
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils.flop_counter import FlopCounterMode

    op = custom_op(kernels.affine)
    for trace in (lambda f: make_fx(f)(x), lambda f: torch.jit.trace(f, x)):
        with pytest.raises(kiln.InputError, match="custom_op"):
            trace(lambda v: kernels.affine(v))
        assert torch.equal(trace(lambda v: op(v))(x + 1), 2 * x + 2)
    with FlopCounterMode(display=False):
        assert torch.equal(kernels.affine(x), 2 * x)
    with torch.device("meta"):
        assert torch.equal(kernels.affine(x), 2 * x)
        with pytest.raises(kiln.InputError):
            kernels.affine(x, bias="none")
        assert torch.empty(1).is_meta


def test_custom_operators_pass_pytorchs_own_checks(kernels, x):
    torch.library.opcheck(custom_op(kernels.affine), (x,), {"bias": x, "to": torch.float16})
    torch.library.opcheck(custom_op(kernels.half_and_negated, outputs=2), (x,))
    torch.library.opcheck(custom_op(kernels.increment, outputs=0, mutates=["x"]), (x,))
    with pytest.raises(kiln.InputError, match="pass outputs=2"):
        custom_op(kernels.half_and_negated)(x)
    with (
        torch._subclasses.FakeTensorMode() as mode,
        pytest.raises(kiln.InputError, match="mutates"),
    ):
        custom_op(kernels.increment, outputs=0)(mode.from_tensor(x))
    with pytest.raises(kiln.InputError, match=r"mutates=\['x'\]"):
        custom_op(kernels.increment, outputs=0)(x)
    assert x[0] == 0
    with pytest.raises(kiln.InputError, match="no tensor 'y'"):
        custom_op(kernels.increment, outputs=0, mutates=["y"])


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_direct_call_compiles_with_nothing_to_register(kernels, x, backend):
    @torch.compile(backend=backend, fullgraph=True)
    def function(kernel, v):
        copy = v.clone()
        kernels.increment(copy)
        return kernel(copy), *kernels.half_and_negated(v), kernels.affine(v, bias=v, to="f16")

    for kernel, plain in [(kiln.library.relu, torch.relu), (kiln.library.sum, torch.sum)]:
        expected = (plain(x + 1), *kernels.half_and_negated(x), kernels.affine(x, bias=x, to="f16"))
        torch.testing.assert_close(function(kernel, x), expected)
    out = torch.empty_like(x)
    torch.compile(lambda v: kiln.library.relu(v + 1, out=out), backend=backend)(x)
    torch.testing.assert_close([out, kiln.library.relu.__call__(x + 1)], [(x + 1).relu()] * 2)


def test_a_compiled_call_with_no_gradient_raises_only_in_the_backward_pass(x):
    compiled = torch.compile(
        lambda v: kiln.library.cumsum(2 * v), backend="aot_eager", fullgraph=True
    )
    found = compiled(x.requires_grad_())
    torch.testing.assert_close(found, 2 * x.cumsum(0), rtol=1e-4, atol=1e-4)
    with pytest.raises(kiln.InputError, match="cumsum has no backward pass"):
        found.sum().backward()


def test_a_compiled_call_follows_a_constant_that_changes(x):
    def function(v, axis):
        total = kiln.library.sum(v, axis=axis)
        return total + len(total.flatten())

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    v = x[:120].view(2, 3, 4, 5)
    for axis in (2, 3):
        torch.testing.assert_close(compiled(v, axis), v.sum(axis) + 120 // v.shape[axis])


def test_a_compiled_operator_may_write_its_input(kernels, x):
    increment = custom_op(kernels.increment, outputs=0, mutates=["x"])

    @torch.compile(backend="aot_eager", fullgraph=True)
    def function(v):
        changed = v * 2
        increment(changed)
        return changed

    assert torch.equal(function(x), 2 * x + 1)
    with pytest.raises(RuntimeError, match="no backward pass"):
        function(x.requires_grad_()).sum().backward()


def test_one_compiled_graph_serves_every_length(kernels, x):
    affine, split = custom_op(kernels.affine), custom_op(kernels.half_and_negated, outputs=2)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if x.is_cuda else "aot_eager")(graph, inputs)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def function(v):
        half, negated = split(v + 1)
        return torch.cat([affine(half, scale=3.0), negated]) - 1

    for n in (300, 37, 128):
        v = x[:n].clone()
        assert torch.equal(function(v), torch.cat([3 * (v[: n // 2] + 1), -v - 1]) - 1)
    assert len(graphs) == 1


def test_ranks_share_a_product():
    example = Path(__file__).parents[2] / "examples/python/sharded_matmul.py"
    ranks = min(torch.cuda.device_count(), 2) or 2
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    printed = subprocess.check_output([*command, f"--nproc-per-node={ranks}", example], text=True)
    assert f"{ranks} ranks on" in printed


@needs_gpu
def test_a_call_runs_on_the_current_stream(kernels):
    x = torch.zeros(300, device="cuda")
    kernels.total(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x += 1
        assert kernels.total(x).item() == 300
    with pytest.raises(kiln.InputError, match="'bias' is on the host"):
        kernels.affine(x, bias=x.cpu())


@needs_gpu
def test_a_graph_captures_a_first_call(kernels):
    x = torch.ones(1001, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = kernels.total(kernels.affine(x[1:], scale=3))
    for expected in (3000, 6000):
        graph.replay()
        assert y.item() == expected
        x *= 2


@needs_gpu
def test_a_tuned_kernel_uses_its_winner(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_TUNING_FILE", str(tmp_path / "winners.tsv"))
    x = torch.randn(1 << 24, device="cuda")
    untuned = kiln.profile(kernels.tiled_copy, x)
    winner = kiln.tune(kernels.tiled_copy, x).winner
    tuned = kiln.profile(kernels.tiled_copy, x)
    assert tuned.launches[0].blocks == len(x) // winner.configuration["tile"]
    assert tuned.seconds < untuned.seconds
    assert torch.equal(kernels.tiled_copy(x), x)


@needs_gpu
def test_kiln_and_triton_share_a_process():
    pytest.importorskip("triton")
    x = torch.randn(64, 1000, device="cuda")
    by_triton = torch.compile(lambda v: torch.softmax(v, -1))(x)
    torch.testing.assert_close(kiln.library.softmax(x), by_triton)
