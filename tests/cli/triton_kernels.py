"""Triton kernels for test_sim_triton.py. Triton compiles them without a GPU."""

import triton
import triton.language as tl


@triton.jit
def softmax(x, y, columns, block: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, block)
    inside = tl.arange(0, block) < columns
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(y + at, weights / tl.sum(weights, 0), mask=inside)


@triton.jit
def unmasked_fill(y, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(y + at, 1.0)  # past the end


@triton.jit
def scan_sort_total(x, scanned, ordered, total, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(x + at)
    tl.store(scanned + at, tl.cumsum(values, 0))
    tl.store(ordered + at, tl.sort(values))
    tl.atomic_add(total, tl.sum(values, 0))


@triton.jit
def locked_sum(x, total, lock, block: tl.constexpr):
    at = tl.arange(0, block)
    values = tl.load(x + tl.program_id(0) * block + at)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + at, tl.load(total + at) + values)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit
def matmul(a, b, c, m, n, k, tile: tl.constexpr, step: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    columns = tl.program_id(1) * tile + tl.arange(0, tile)[None, :]
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, k, step):
        inner = start + tl.arange(0, step)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def tma_matmul(a, b, c, m, n, k, tile: tl.constexpr, step: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [tile, step])
    right = tl.make_tensor_descriptor(b, [k, n], [n, 1], [step, tile])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [tile, tile])
    row, column = tl.program_id(0) * tile, tl.program_id(1) * tile
    total = tl.zeros((tile, tile), tl.float32)
    for start in range(0, k, step):
        total = tl.dot(left.load([row, start]), right.load([start, column]), total)
    out.store([row, column], total)


@triton.jit
def attention(q, k, v, o, length, tile: tl.constexpr, dim: tl.constexpr):
    offsets = tl.arange(0, tile)[:, None] * dim + tl.arange(0, dim)[None, :]
    query = tl.load(q + tl.program_id(0) * tile * dim + offsets)
    top = tl.full((tile,), -float("inf"), tl.float32)
    weight = tl.zeros((tile,), tl.float32)
    total = tl.zeros((tile, dim), tl.float32)
    for start in range(0, length, tile):
        scores = tl.dot(query, tl.trans(tl.load(k + start * dim + offsets))) * 0.125
        new_top = tl.maximum(top, tl.max(scores, 1))
        p = tl.exp(scores - new_top[:, None])
        decay = tl.exp(top - new_top)
        weight = weight * decay + tl.sum(p, 1)
        total = tl.dot(p.to(tl.float16), tl.load(v + start * dim + offsets), total * decay[:, None])
        top = new_top
    tl.store(o + tl.program_id(0) * tile * dim + offsets, total / weight[:, None])
