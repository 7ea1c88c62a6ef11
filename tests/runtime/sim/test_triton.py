"""`kiln sim` on Triton's PTX, which owes nothing to Kiln's compiler."""

import inspect
import os
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

triton = pytest.importorskip("triton", reason="needs Triton (pip install triton)")
import triton_kernels as kernels  # noqa: E402

IS_OLD = tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 6)
TYPES = {"float16": "fp16", "float32": "fp32", "int32": "i32", "int8": "i8", "uint8": "u8"}


@pytest.fixture
def launch(simulate, monkeypatch, tmp_path):
    """Compiles and simulates a kernel. Gives its PTX, and its arrays as it left them."""
    monkeypatch.setenv("TRITON_CACHE_DIR", os.environ.get("TRITON_CACHE_DIR", str(tmp_path)))

    def run(kernel, grid, *values, sm=90, warps=4, blocks=1, types=(), status=0, **constants):
        signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
        for i, (name, value) in enumerate(zip(kernel.arg_names, values, strict=False)):
            is_array = isinstance(value, np.ndarray)
            signature[name] = "*" + TYPES[value.dtype.name] if is_array else "i32"
            if is_array or value % 16 == 0:
                aligned[(i,)] = [["tt.divisibility", 16]]
        signature.update(types)
        compiled = triton.compile(
            triton.compiler.ASTSource(kernel, signature, constants, aligned),
            target=triton.backends.compiler.GPUTarget("cuda", sm, 32),
            options={"num_warps": warps, "num_ctas": blocks},
        )
        ptx, needs = compiled.asm["ptx"], compiled.metadata
        grid = [grid[0] * blocks, *grid[1:]]
        scratch = np.zeros(needs.global_scratch_size * int(np.prod(grid)), np.uint8)
        hidden = len(set(re.findall(needs.name + r"_param_\d+", ptx))) - len(values)
        arguments = ptx, needs.name, *values, *[scratch, 0][:hidden]
        shape = {"grid": ",".join(map(str, grid)), "block": re.search(r"\.reqntid (\d+)", ptx)[1]}
        options = ["--shared", needs.shared]
        if IS_OLD and "tcgen05.mma" in ptx and re.search(r"cp\.async\.c[ag]", ptx):
            # A real fault of Triton 3.6: no proxy fence between cp.async and tcgen05.
            report = simulate(*arguments, **shape, options=options, status=3)
            assert report.startswith("missing-fence")
            options.append("--no-checks")
        result = simulate(*arguments, **shape, options=options, status=status)
        return result if status else (ptx, *(result[:-1] if hidden else result))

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
        ("matmul", 100, np.float16, 128, 64, 4, "tcgen05.mma"),
        ("matmul", 100, np.float32, 64, 32, 4, "kind::tf32"),
        ("matmul", 120, np.float16, 64, 32, 4, "mma.sync"),
        ("tma_matmul", 100, np.float16, 128, 64, 8, "tcgen05.mma"),
        ("tma_matmul", 103, np.float16, 64, 32, 4, "tcgen05.mma"),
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


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_attention(launch, rng, sm):
    q, k, v = rng.standard_normal((3, 256, 64)).astype(np.float16)
    o = np.zeros((256, 64), np.float32)
    *_, o = launch(kernels.attention, [4], q, k, v, o, 256, sm=sm, tile=64, dim=64)
    assert_allclose(o, softmax(q.astype(np.float64) @ k.T / 8) @ v, atol=1e-3)


# The values of the narrow floats, by their bits.
E2M1 = np.r_[[0, 0.5, 1, 1.5, 2, 3, 4, 6], [0, -0.5, -1, -1.5, -2, -3, -4, -6]]
E4M3 = {0x00: 0, 0x30: 0.5, 0x38: 1, 0x3C: 1.5, 0x40: 2, 0xB8: -1, 0xC4: -3}


def narrow(rng, kind, shape):
    """Random elements: as they are stored, and their values."""
    if kind == "e2m1":
        bits = rng.integers(0, 16, shape, np.uint8)
        return bits[:, ::2] | bits[:, 1::2] << 4, E2M1[bits]
    if kind == "ue8m0":
        bits = rng.integers(125, 130, shape, np.uint8)
        return bits, 2.0 ** (bits - 127.0)
    if kind == "i8":
        return (rng.integers(-128, 128, shape, np.int8),) * 2
    bits = rng.choice([b for b in E4M3 if b < 128 or kind == "e4m3"], shape).astype(np.uint8)
    return bits, np.vectorize(E4M3.get, [float])(bits)


@pytest.mark.parametrize(
    ("sm", "kind", "roles", "blocks", "instruction"),
    [
        (90, "f16", False, 1, "wgmma"),
        (90, "f16", True, 1, "setmaxnreg"),
        (90, "f16", False, 2, "cluster"),
        (90, "e4m3", False, 1, "e4m3"),
        (90, "i8", False, 1, "s8"),
        (100, "f16", True, 1, "setmaxnreg"),
        (100, "f16", False, 2, "tcgen05"),
        (100, "e4m3", False, 1, "kind::f8f6f4"),
        (100, "i8", False, 1, "kind::i8"),
        (120, "e4m3", False, 1, "e4m3"),
    ],
)
def test_persistent_matmul(launch, rng, sm, kind, roles, blocks, instruction):
    if IS_OLD and sm == 100 and (roles or kind == "i8"):
        pytest.skip("needs a newer Triton")
    m, n, k = 300, 208, 272
    if kind == "f16":
        (a, x), (b, y) = ((rng.integers(-4, 5, (r, k)).astype(np.float16),) * 2 for r in (m, n))
    else:
        (a, x), (b, y) = narrow(rng, kind, (m, k)), narrow(rng, kind, (n, k))
    values = a, b, np.zeros((m, n), np.int32 if kind == "i8" else np.float32), m, n, k
    types = dict.fromkeys("ab", "*fp8e4nv") if kind == "e4m3" else {}
    options = {"sm": sm, "blocks": blocks, "types": types, "tile": 128, "step": 64, "roles": roles}
    ptx, *_, c = launch(kernels.persistent_matmul, [2], *values, **options)
    assert instruction in ptx
    assert_array_equal(c, x.astype(np.float64) @ y.T)


@pytest.mark.parametrize(
    ("sm", "left", "right", "group", "wide", "instruction"),
    [
        (100, "e4m3", "e4m3", 32, 128, "kind::mxf8f6f4"),
        (100, "e4m3", "e2m1", 32, 128, "kind::mxf8f6f4"),
        (100, "e2m1", "e2m1", 32, 256, "kind::mxf4."),
        (100, "e2m1", "e2m1", 16, 256, "kind::mxf4nvf4"),
        (120, "e4m3", "e4m3", 32, 128, "kind::mxf8f6f4"),
        (120, "e2m1", "e2m1", 32, 128, "scale_vec::2X"),
        (120, "e2m1", "e2m1", 16, 128, "scale_vec::4X"),
    ],
)
def test_block_scaled_matmul(launch, rng, sm, left, right, group, wide, instruction):
    size, k = 256, 512
    elements, scales, values = [], [], []
    for kind in left, right:
        bits, unscaled = narrow(rng, kind, (size, k))
        scale_bits, factors = narrow(rng, "ue8m0" if group == 32 else "ue4m3", (size, k // group))
        elements.append(bits)
        scales.append(scale_bits.reshape(size // 128, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).copy())
        values.append(unscaled * factors.repeat(group, 1))
    is_fp8 = {"a": left == "e4m3", "b": right == "e4m3"}
    is_fp8 |= dict.fromkeys(["a_scales", "b_scales"], group == 16)
    ptx, *_, c = launch(
        kernels.scaled_matmul,
        [size // 128, size // wide],
        *(*elements, *scales, np.zeros((size, size), np.float32), size, size, k),
        sm=sm,
        types={name: "*fp8e4nv" for name in is_fp8 if is_fp8[name]},
        left_type=left,
        right_type=right,
        group=group,
        wide=wide,
    )
    assert instruction in ptx
    assert_array_equal(c, values[0] @ values[1].T)


def test_tensor_maps_gather_and_scatter_rows(launch, rng):
    x, rows = rng.integers(1, 99, (100, 32), np.int32), rng.permutation(100)[:32].astype(np.int32)
    ptx, *_, y = launch(kernels.gather_rows, [1], x, rows, np.zeros_like(x), 100, sm=100, width=32)
    expected = np.zeros_like(x)
    expected[99 - rows] = x[rows]
    assert "gather4" in ptx
    assert_array_equal(y, expected)


@pytest.mark.parametrize("sm", [80, 90, 100])
def test_gather_transpose_argmax_histogram_and_noise(launch, rng, sm):
    x = rng.integers(0, 64, (64, 64), np.int32)
    outputs = x.astype(np.int8), x[0].copy(), x[0].copy(), x.astype(np.float32)
    *_, transposed, best, bins, noise = launch(kernels.assorted, [1], x, *outputs, sm=sm, side=64)
    assert_array_equal(transposed, x[::-1].T)
    assert_array_equal(best, x.argmax(0))
    assert_array_equal(bins, np.bincount(x.ravel()))
    assert_allclose([noise.mean(), noise.std()], [0, 1], atol=0.05)


def place_of(comment):
    lines = inspect.getsource(kernels).splitlines()
    return f"triton_kernels.py:{1 + next(i for i, text in enumerate(lines) if comment in text)} "


def test_missing_mask_is_named_by_its_python_line(launch):
    report = launch(kernels.unmasked_fill, [4], np.zeros(1000, np.float32), block=256, status=3)
    assert report.startswith("out-of-bounds")
    assert place_of("# past the end") in report


def test_missing_barrier_is_named_by_its_python_lines(launch):
    arguments = kernels.reverse_through_memory, [1], *np.zeros((2, 512), np.int32)
    *_, y = launch(*arguments, block=512, synchronized=True)
    assert_array_equal(y, np.arange(512)[::-1])
    report = launch(*arguments, block=512, synchronized=False, status=3)
    assert report.startswith("race")
    assert place_of("# hands over") in report
    assert place_of("# takes over") in report
