"""`kiln sim` on Triton's PTX, which owes nothing to Kiln's compiler."""

import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

triton = pytest.importorskip("triton", reason="needs Triton (pip install triton)")
import triton_kernels as kernels  # noqa: E402

POINTERS = {"float16": "*fp16", "float32": "*fp32", "int32": "*i32"}


@pytest.fixture
def launch(kiln, monkeypatch, tmp_path):
    """Compiles and simulates a kernel, and returns its arrays as it left them."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path.parent / "triton"))

    def run(kernel, grid, *values, sm=90, warps=4, status=0, **constants):
        signature = dict.fromkeys(kernel.arg_names, "constexpr")
        words, aligned = [], {}
        for i, (name, value) in enumerate(zip(kernel.arg_names, values, strict=False)):
            is_array = isinstance(value, np.ndarray)
            signature[name] = POINTERS[value.dtype.name] if is_array else "i32"
            words.append(f"{kiln.save(f'{name}.npy', value)}:{name}.npy" if is_array else value)
            if is_array or value % 16 == 0:
                aligned[(i,)] = [["tt.divisibility", 16]]
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants, aligned),
            target=triton.backends.compiler.GPUTarget("cuda", sm, 32),
            options={"num_warps": warps},
        )
        ptx, needs = compiled.asm["ptx"], compiled.metadata
        (tmp_path / "kernel.ptx").write_text(ptx)
        scratch = np.zeros(needs.global_scratch_size * int(np.prod(grid)), np.uint8)
        hidden = len(set(re.findall(r"_param_\d+", ptx))) - len(words)
        words += [kiln.save("scratch.npy", scratch), 0][:hidden]
        shape = ["--grid", ",".join(map(str, grid)), "--block", 32 * needs.num_warps]
        result = kiln(
            "sim", "kernel.ptx", needs.name, *shape, "--shared", needs.shared, *words, status=status
        )
        if status != 0:
            return result.stderr
        names = [name for name in kernel.arg_names if signature[name].startswith("*")]
        return ptx, *(np.load(tmp_path / f"{name}.npy") for name in names)

    return run


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_softmax(launch, rng):
    x = rng.standard_normal((7, 781), np.float32)
    *_, y = launch(kernels.softmax, [7], x, np.zeros_like(x), 781, block=1024)
    assert_allclose(y, softmax(x), rtol=1e-5)


def test_scan_sort_and_atomic(launch, rng):
    x = rng.integers(-99, 99, (3, 512), np.int32)
    outputs = np.zeros_like(x), np.zeros_like(x), np.zeros(1, np.int32)
    *_, scanned, ordered, total = launch(kernels.scan_sort_total, [3], x, *outputs, block=512)
    assert_array_equal(scanned, x.cumsum(1))
    assert_array_equal(ordered, np.sort(x))
    assert total[0] == x.sum()


def test_spin_lock_orders_blocks(launch, rng):
    x = rng.integers(-99, 99, (40, 256), np.int32)
    zeros = np.zeros(256, np.int32), np.zeros(1, np.int32)
    *_, total, _ = launch(kernels.locked_sum, [40], x, *zeros, block=256)
    assert_array_equal(total, x.sum(0))


@pytest.mark.parametrize(
    ("kernel", "sm", "dtype", "tile", "step", "warps", "instruction"),
    [
        ("matmul", 90, np.float16, 128, 64, 8, "wgmma.mma_async"),
        ("matmul", 90, np.float16, 64, 16, 4, "wgmma.mma_async"),
        ("matmul", 90, np.float32, 64, 32, 4, "tf32"),
        ("matmul", 80, np.float16, 64, 32, 4, "ldmatrix"),
        ("matmul", 80, np.float32, 32, 32, 2, "tf32"),
        ("tma_matmul", 90, np.float16, 128, 64, 4, "cp.async.bulk.tensor"),
        ("tma_matmul", 90, np.float16, 64, 32, 4, "cp.async.bulk.tensor"),
    ],
)
def test_matmul_is_exact_on_small_integers(
    launch, rng, kernel, sm, dtype, tile, step, warps, instruction
):
    m, n, k = 150, 208, 336
    a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in [(m, k), (k, n)])
    grid = [-(-m // tile), -(-n // tile)]
    values = a, b, np.zeros((m, n), np.float32), m, n, k
    ptx, *_, c = launch(
        getattr(kernels, kernel), grid, *values, sm=sm, warps=warps, tile=tile, step=step
    )
    assert instruction in ptx
    assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))


@pytest.mark.parametrize("sm", [80, 90])
def test_attention(launch, rng, sm):
    q, k, v = rng.standard_normal((3, 256, 64)).astype(np.float16)
    o = np.zeros((256, 64), np.float32)
    *_, o = launch(kernels.attention, [4], q, k, v, o, 256, sm=sm, tile=64, dim=64)
    assert_allclose(o, softmax(q.astype(np.float64) @ k.T / 8) @ v, atol=1e-3)


def test_missing_mask_is_named_by_its_python_line(launch):
    x = np.zeros(1000, np.float32)
    report = launch(kernels.unmasked_fill, [4], x, block=256, status=3)
    lines = inspect.getsource(kernels).splitlines()
    line = 1 + next(i for i, text in enumerate(lines) if "# past the end" in text)
    assert report.startswith("out-of-bounds")
    assert f"triton_kernels.py:{line} " in report
