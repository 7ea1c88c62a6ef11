"""Autotuned Triton kernels for the commonest cases, on row-major tensors."""

# Triton reads annotations as its own types, and its decorators have none.
# mypy: disable-error-code="no-untyped-def,untyped-decorator,no-untyped-call"

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

LONGEST_HELD_ROW = 16384


@triton.autotune([triton.Config({"TILE": n}, num_warps=4) for n in (1024, 4096)], key=["count"])
@triton.jit
def add_kernel(x, y, out, count, TILE: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(out + i, tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)


@triton.jit
def chunk(x, row_ok, start, n, padding: tl.constexpr, COLUMNS: tl.constexpr):
    column = start + tl.arange(0, COLUMNS)[None, :]
    return tl.load(x + column, row_ok & (column < n), padding).to(tl.float32)


@triton.autotune([triton.Config({}, num_warps=n) for n in (4, 8, 16)], key=["m", "n", "KIND"])
@triton.jit
def row_kernel(
    x,
    weight,
    bias,
    out,
    m,
    eps,
    n: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One pass for a row's statistics and one for its result. A short row's loops fold away."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x += row * n
    top = tl.full([ROWS, 1], float("-inf"), tl.float32)
    total = tl.zeros([ROWS, 1], tl.float32)
    squares = tl.zeros([ROWS, 1], tl.float32)
    padding: tl.constexpr = float("-inf") if KIND == "softmax" else 0.0
    for start in range(0, n, COLUMNS):
        v = chunk(x, row < m, start, n, padding, COLUMNS)
        if KIND == "softmax":
            higher = tl.maximum(top, tl.max(v, 1, keep_dims=True))
            total = total * tl.exp(top - higher) + tl.sum(tl.exp(v - higher), 1, keep_dims=True)
            top = higher
        else:
            total += tl.sum(v, 1, keep_dims=True)
            squares += tl.sum(v * v, 1, keep_dims=True)
    if KIND == "sum":
        tl.store(out + row, total, row < m)
    else:
        for start in range(0, n, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            v = chunk(x, row < m, start, n, padding, COLUMNS)
            if KIND == "softmax":
                y = tl.exp(v - top) * (1 / total)
            elif KIND == "rms_norm":
                y = v * tl.rsqrt(squares / n + eps) * tl.load(weight + column, column < n)
            else:
                mean = total / n
                y = (v - mean) * tl.rsqrt(squares / n - mean * mean + eps)
                y = y * tl.load(weight + column, column < n) + tl.load(bias + column, column < n)
            tl.store(out + row * n + column, y, (row < m) & (column < n))


@triton.autotune(
    [
        triton.Config({"M": m, "N": n, "K": 64}, num_warps=warps, num_stages=stages)
        for m, n, warps, stages in [
            (128, 256, 8, 3),
            (128, 256, 8, 4),
            (256, 128, 8, 3),
            (128, 128, 4, 3),
            (128, 128, 4, 4),
            (64, 128, 4, 5),
            (16, 64, 4, 5),
        ]
    ],
    key=["m", "n", "k"],
)
@triton.jit
def matmul_kernel(
    a, b, c, m, n, k: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    across = tl.cdiv(n, N)
    i, j = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(m, M), across, 8
    )
    rows = i * M + tl.arange(0, M)[:, None]
    columns = j * N + tl.arange(0, N)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, k, K):
        depth = start + tl.arange(0, K)
        left = tl.load(a + rows * k + depth[None, :], (rows < m) & (depth[None, :] < k), 0)
        right = tl.load(b + depth[:, None] * n + columns, (depth[:, None] < k) & (columns < n), 0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


def add(x: Any, y: Any) -> Any:
    out = torch.empty_like(x)
    add_kernel[lambda tuned: (triton.cdiv(x.numel(), tuned["TILE"]),)](x, y, out, x.numel())
    return out


def along_rows(kind: str, x: Any, weight: Any = None, bias: Any = None) -> Any:
    m, n = x.shape
    out = x.new_empty(m) if kind == "sum" else torch.empty_like(x)
    columns = triton.next_power_of_2(n) if n <= LONGEST_HELD_ROW else LONGEST_HELD_ROW // 2
    rows = max(4096 // columns, 1)
    eps = 2.0**-23 if kind == "rms_norm" else 1e-5
    row_kernel[(triton.cdiv(m, rows),)](x, weight, bias, out, m, eps, n, kind, rows, columns)
    return out


def matmul(a: Any, b: Any) -> Any:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[lambda tuned: (triton.cdiv(m, tuned["M"]) * triton.cdiv(n, tuned["N"]),)](
        a, b, c, m, n, k
    )
    return c


def prepare(kernel: str, inputs: list[Any], settings: dict[str, Any]) -> Callable[[], Any] | None:
    """None for a case that these kernels do not cover."""
    if settings or inputs[0].dim() != 2 or not all(tensor.is_contiguous() for tensor in inputs):
        return None
    if kernel == "add" and inputs[0].shape == inputs[1].shape:
        return lambda: add(*inputs)
    if kernel in ("softmax", "rms_norm", "layer_norm", "sum"):
        return lambda: along_rows(kernel, *inputs)
    if kernel.startswith("matmul") and inputs[0].element_size() == 2:
        return lambda: matmul(*inputs)
    return None
