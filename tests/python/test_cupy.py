import pytest

import kiln

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.skipif(not cupy.cuda.is_available(), reason="no GPU")


def test_arrays_are_used_where_they_lie(kernels):
    x = cupy.arange(300, dtype=cupy.float32)
    y = kernels.affine(x[::-3], to=cupy.float16)
    assert y.dtype == cupy.float16
    assert cupy.array_equal(y, 2 * x[::-3])
    assert kernels.total(x).item() == 44850


def test_a_call_runs_on_the_current_stream_and_waits_for_other_frameworks(kernels):
    torch = pytest.importorskip("torch")
    x, bias = cupy.zeros(300, cupy.float32), torch.zeros(300, device="cuda")
    kernels.affine(x, bias=bias)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        bias += 5
        x += 1
        assert kernels.affine(x, bias=bias).tolist() == [7] * 300


def test_dropout_draws_from_cupys_generator():
    def masks():
        cupy.random.seed(5)
        return [kiln.library.dropout(cupy.ones(300, cupy.float32)).tolist() for _ in range(2)]

    first, second = masks()
    assert first != second
    assert masks() == [first, second]
