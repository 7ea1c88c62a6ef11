"""CUDA kernels, each right as written and then with a fault planted. See cuda/twins.cuh."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

SOURCES = {path.name: path.read_text() for path in Path(__file__).with_name("cuda").glob("*.cu")}
X = np.random.default_rng(3).integers(0, 8, 4096, np.int32)
ROWS = X.reshape(64, 64)
PRODUCTS = X.reshape(256, 16) @ X[:256].reshape(16, 16).T


def reversed_tiles(count):
    return X[: 128 * count].reshape(count, 128)[:, ::-1]


def swap_pairs(values):
    return values.reshape(-1, 2, 64)[:, ::-1]


def sorted_keys():
    keys = np.sort(np.r_[X[:250], [9] * 6])
    return np.r_[keys, keys[:40:4].sum()]


def group_sums():
    values = X[63::-1]
    warps = values.reshape(2, 32)
    alike = (warps[:, :, None] == warps[:, None, :]).sum(2)
    return np.r_[values.reshape(8, 8).sum(1).repeat(8), alike.ravel()]


def narrow_floats():
    a, b = X[:64], X[64:128]
    return np.maximum(a * a + b, b * b + a) + 100 * 2 * np.rint((a + 16) / 2)


def calls():
    t, weights = np.arange(64), np.array([3, 1, 4, 1, 5, 9, 2, 6])
    return np.where(t % 2, weights[X[:64]], 2 * X[:64]) + 10 - X[:64] + 2 * t


def mathematics():
    x = X[:64] + np.arange(64) / 64
    wide = np.sin(x * 2.0**70) + x**1.5 + np.vectorize(math.erf)(x - 3) + np.log1p(x)
    narrow = np.cos(x * 2.0**40) + np.exp(x / 4) + np.tanh(x - 3) + 1 / np.sqrt(x + 1)
    return np.rint(np.r_[1e4 * wide, 1e2 * narrow])


def cluster_exchange():
    mine = X[:256].reshape(2, 2, 64)
    return 10 * swap_pairs(mine) + mine[:, :, ::-1]


def recursion():
    fibonacci = np.array([0, 1, 1, 2, 3, 5, 8, 13])
    return fibonacci[X[:64]] + 100 * X[:64] * (X[:64] + 1) // 2


def packed_bytes():
    a, b = X[:128].reshape(32, 4) * 30, X[128:256].reshape(32, 4) * 30
    return np.r_[abs(a - b).sum(1), (a * b).sum(1), np.minimum(a + b, 255).sum(1)]


def cub_assortment():
    keys = X[:256]
    heads = np.r_[1, keys[1:] != keys[:-1]]
    return np.r_[np.sort(keys), heads, np.bincount(keys), keys[:128].reshape(-1, 16).max(1)]


def wmma_shapes():
    shapes = [(32, 8, 16), (8, 32, 16), (16, 16, 8), (16, 16, 16), (8, 8, 4), (16, 16, 16)]
    return np.concatenate([(ROWS[:m, :k] @ ROWS[:n, :k].T + 1).ravel() for m, n, k in shapes])


def atomic_kinds():
    x = X[:128]
    return [x.sum(), 2 * x.sum(), x.sum(), 7, 255, 128 % 10, np.bitwise_xor.reduce(x), 3 * x.sum()]


# Kernel: the grid, the block, and how `out` has to begin.
KERNELS = {
    "reverse": (1, 128, X[127::-1]),
    "square": (16, 256, ROWS @ ROWS),
    "warp_sum": (1, 32, X[:32].sum()),
    "histogram": (16, 256, np.bincount(X)),
    "ragged_copy": (43, 96, X),
    "stencil": (1, 128, (X[:128] + X[2:130]) * np.arange(128)[::-1]),
    "commonest": (1, 64, [np.bincount(row).max() for row in ROWS]),
    "vector_copy": (1, 64, X[4:260]),
    "padded_sum": (1, 128, np.r_[X[:100], [0] * 28].reshape(2, 64).sum(0)),
    "swap_halves": (1, 64, X[63::-1]),
    "hand_over": (1, 64, X[:128]),
    "last_block_sum": (32, 32, X[:1024].sum()),
    "chained_sum": (300, 32, X[:300].cumsum()),
    "locked_sum": (3, 64, X[:192].sum()),
    "harmless_idioms": (1, 64, np.r_[X[:41], [0] * 23] + 100),
    "calls": (1, 64, calls()),
    "mathematics": (1, 64, mathematics()),
    "cub_scans": (1, 128, X[:128].cumsum().cumsum()),
    "cub_sort": (1, 64, sorted_keys()),
    "barrier_copy": (1, 128, reversed_tiles(4)),
    "pipelined_copy": (1, 128, reversed_tiles(4)),
    "group_sums": (1, 64, group_sums()),
    "grid_reverse": (8, 64, X[511::-1]),
    "message": (2, 64, X[63::-1]),
    "cluster_exchange": (4, 64, cluster_exchange()),
    "narrow_floats": (1, 64, narrow_floats()),
    "wmma_square": (1, 512, ROWS @ ROWS),
    "staged_copy": (1, 128, reversed_tiles(4)),
    "signalled_copy": (1, 128, reversed_tiles(1)),
    "bulk_pipeline": (1, 160, reversed_tiles(8)),
    "bulk_stores": (1, 128, reversed_tiles(4)),
    "row_products": (1, 128, ROWS @ ROWS[:8].T),
    "doubled_products": (1, 128, 3 * PRODUCTS[:64, :8]),
    "two_groups": (1, 128, PRODUCTS[:64, :8]),
    "multicast_copy": (2, 256, X),
    "register_budgets": (1, 384, X[:384]),
    "recursion": (1, 64, recursion()),
    "virtual_calls": (1, 64, np.where(np.arange(64) % 2, X[:64] ** 2, 3 * X[:64])),
    "packed_bytes": (1, 32, packed_bytes()),
    "wide_tiles": (1, 256, X[:256].reshape(4, 64).sum(1).repeat(64)),
    "compaction": (4, 128, np.r_[(X[:512] > 4).sum(), X[:512][X[:512] > 4].sum()]),
    "cub_assortment": (1, 128, cub_assortment()),
    "semaphore_sum": (6, 64, X[:384].sum()),
    "split_roles": (1, 64, X[:256] + 1),
    "wmma_shapes": (1, 32, wmma_shapes()),
    "atomic_kinds": (2, 64, atomic_kinds()),
    "look_back": (24, 64, X[:1536].cumsum()),
    "tensor_round_trip": (1, 256, X[:256] * 3),
    "tensor_cores": (1, 128, PRODUCTS[:128]),
    "paired_tensor_cores": (2, 128, PRODUCTS),
    "stolen_blocks": (512, 32, X * 2),
    "reset_counter": (32, 32, [X[:1024].sum(), 0]),
    "shared_total": (1, 128, X[:128:32].sum()),
    "swap_loop": (3, 64, X[:192].sum()),
    "fenced_by_all": (9, 64, ROWS[:9].sum(0)),
    "shared_indices": (1, 64, X[2 * (np.arange(64) ^ 32)]),
    "carried_padding": (1, 32, X[X[:32] % 6 * 32 + np.arange(32)]),
    "partial_warp": (1, 32, X[:8].sum()),
    "masked_vote": (1, 32, (X[:20] > 3).sum()),
    "async_mail": (4, 64, swap_pairs(X[:256])),
}

# Every other fault is a race.
KINDS = {
    "deadlock": """divergent_barrier counts_disagree waits_for_later_block one_arrival_short
                   too_many_bytes too_many_registers never_released never_freed""",
    "out-of-bounds": "no_edge_mask halo_too_wide local_overrun wrong_quarter",
    "misaligned": "odd_vector box_misaligned",
    "uninitialized": """half_filled counts_not_zeroed adds_to_garbage garbage_through_local
                        garbage_through_call shuffles_from_exited garbage_votes""",
    "missing-fence": """unfenced_store unfenced_operands no_wgmma_fence unfenced_update
                        no_thread_fence scaled_after_fence scaled_with_no_fence""",
}


def declared(macro):
    pattern = rf"^{macro}\((\w+)" + (r", (\w+)" if macro == "PLANT" else "")
    return [
        pytest.param(file, *match.groups(), id=match.groups()[-1])
        for file, text in sorted(SOURCES.items())
        for match in re.finditer(pattern, text, re.MULTILINE)
    ]


def launch(run, nvcc, file, kernel, entry, build=(), status=0):
    """Blackwell's twins keep to the ISA's letter."""
    options = ["--strict"] if file == "blackwell.cu" else []
    if options and run.device == "gpu":
        pytest.skip("needs a Blackwell GPU")
    ptx = nvcc(file, *build, *(["-arch=sm_100a"] if options else []))
    grid, block, _ = KERNELS[kernel]
    arguments = ROWS, np.zeros_like(X), (ROWS, "8x32/128")
    return run(ptx, entry, *arguments, grid=grid, block=block, options=options, status=status)


def check_result(kernel, out):
    expected = np.ravel(KERNELS[kernel][2])
    assert_allclose(out[: expected.size], expected, rtol=0, atol=kernel == "mathematics")


@pytest.mark.parametrize(("file", "kernel"), declared("RIGHT"))
def test_right_twin(run, nvcc, file, kernel):
    check_result(kernel, launch(run, nvcc, file, kernel, kernel)[1])


@pytest.mark.parametrize(("file", "kernel"), declared("RIGHT"))
def test_right_twin_in_a_debug_build(simulate, nvcc, file, kernel):
    """Nothing is inlined, so this takes generic addresses, stack frames and deep calls."""
    if kernel in ("row_products", "doubled_products", "two_groups"):
        pytest.skip("a debug build stores the accumulators while the wgmma is in flight")
    if kernel == "swap_loop":
        pytest.skip("a debug build puts the load and its compare-and-swap in different functions")
    check_result(kernel, launch(simulate, nvcc, file, kernel, kernel, ["-G"])[1])


@pytest.mark.parametrize(("file", "kernel", "fault"), declared("PLANT"))
def test_planted_fault(simulate, nvcc, file, kernel, fault):
    report = launch(simulate, nvcc, file, kernel, f"with_{fault}", status=3)
    kind = next((kind for kind, faults in KINDS.items() if fault in faults.split()), "race")
    assert report.startswith(kind + ":"), report
    lines = enumerate((text.partition("// finds:") for text in SOURCES[file].splitlines()), 1)
    marked = [
        number + code.isspace() for number, (code, _, names) in lines if fault in names.split()
    ]
    assert marked
    for number in marked:
        assert re.search(rf"{file}:{number}\b", report), report
