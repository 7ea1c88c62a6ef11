import subprocess
import sys
from pathlib import Path

import pytest

import kiln

torch = pytest.importorskip("torch")
custom_op = pytest.importorskip("kiln.torch").custom_op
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
    for wrong in (x.to_sparse(), x.to("meta"), x.to(torch.complex64)):
        with pytest.raises(kiln.InputError, match="'x'"):
            kernels.affine(wrong)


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


def test_swiglus_gradients_are_pytorchs(x):
    gate, up = ((x / 15 - 10).requires_grad_(), x.sin().requires_grad_())
    expected = torch.autograd.grad(torch.nn.functional.silu(gate) * up, (gate, up), x.cos())
    torch.testing.assert_close(kiln.library.swiglu_backward(x.cos(), gate, up), expected)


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
