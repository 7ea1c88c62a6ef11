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


@triton.jit
def persistent_matmul(
    a, b, c, m, n, k, tile: tl.constexpr, step: tl.constexpr, roles: tl.constexpr
):
    """`b` is stored transposed."""
    left = tl.make_tensor_descriptor(a, [m, k], [k, 1], [tile, step])
    right = tl.make_tensor_descriptor(b, [n, k], [k, 1], [tile, step])
    out = tl.make_tensor_descriptor(c, [m, n], [n, 1], [tile, tile])
    across = tl.cdiv(n, tile)
    tiles = tl.cdiv(m, tile) * across
    for i in tl.range(tl.program_id(0), tiles, tl.num_programs(0), warp_specialize=roles):
        row, column = i // across * tile, i % across * tile
        total = tl.zeros((tile, tile), c.dtype.element_ty)
        for start in range(0, k, step):
            x, y = left.load([row, start]), right.load([column, start])
            total = tl.dot(x, y.T, total, out_dtype=c.dtype.element_ty)
        out.store([row, column], total)


@triton.jit
def load_scales(
    scales, first, start, k, tile: tl.constexpr, count: tl.constexpr, group: tl.constexpr
):
    """Each 128 rows by 4 scales are stored as 32 by 4 by 4."""
    blocks = tl.make_tensor_descriptor(
        scales,
        [64, k // group // 4, 2, 256],
        [k // group * 128, 512, 256, 1],
        [tile // 128, count // 4, 2, 256],
    )
    values = blocks.load([first // 128, start // group // 4, 0, 0])
    return (
        values.reshape(tile // 128, count // 4, 32, 4, 4).trans(0, 3, 2, 1, 4).reshape(tile, count)
    )


@triton.jit
def scaled_matmul(
    a,
    b,
    a_scales,
    b_scales,
    c,
    m,
    n,
    k,
    left_type: tl.constexpr,
    right_type: tl.constexpr,
    group: tl.constexpr,
    wide: tl.constexpr,
):
    """`b` is stored transposed."""
    step: tl.constexpr = 256
    a_pack: tl.constexpr = 2 if left_type == "e2m1" else 1
    b_pack: tl.constexpr = 2 if right_type == "e2m1" else 1
    left = tl.make_tensor_descriptor(a, [m, k // a_pack], [k // a_pack, 1], [128, step // a_pack])
    right = tl.make_tensor_descriptor(b, [n, k // b_pack], [k // b_pack, 1], [wide, step // b_pack])
    row, column = tl.program_id(0) * 128, tl.program_id(1) * wide
    total = tl.zeros((128, wide), tl.float32)
    for start in tl.range(0, k, step, num_stages=2):
        x, y = left.load([row, start // a_pack]), right.load([column, start // b_pack])
        x_scales = load_scales(a_scales, row, start, k, 128, step // group, group)
        y_scales = load_scales(b_scales, column, start, k, wide, step // group, group)
        total = tl.dot_scaled(x, x_scales, left_type, y.T, y_scales, right_type, total)
    tl.store(
        c + (row + tl.arange(0, 128)[:, None]) * n + column + tl.arange(0, wide)[None, :], total
    )


@triton.jit
def gather_rows(x, rows, y, count, width: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [count, width], [width, 1], [1, width])
    target = tl.make_tensor_descriptor(y, [count, width], [width, 1], [1, width])
    picked = tl.load(rows + tl.arange(0, 32))
    target.scatter(source.gather(picked, 0), count - 1 - picked, 0)


@triton.jit
def assorted(x, transposed, best, bins, noise, side: tl.constexpr):
    at = tl.arange(0, side)
    grid = at[:, None] * side + at[None, :]
    values = tl.load(x + grid)
    tl.store(transposed + grid, tl.gather(values, side - 1 - grid // side, 0).T.to(tl.int8))
    tl.store(best + at, tl.argmax(values, 0))
    tl.store(bins + at, tl.histogram(values.reshape(side * side), side))
    tl.store(noise + grid, tl.randn(5, grid))


@triton.jit
def reverse_through_memory(x, y, block: tl.constexpr, synchronized: tl.constexpr):
    at = tl.arange(0, block)
    tl.store(x + at, at)  # hands over
    if synchronized:
        tl.debug_barrier()
    tl.store(y + at, tl.load(x + block - 1 - at))  # takes over
