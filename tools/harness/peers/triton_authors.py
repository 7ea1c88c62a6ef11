"""Autotuned Triton twins of the kernels in authors.cpp."""

# Triton reads annotations as its own types, and its decorators have none.
# mypy: disable-error-code="no-untyped-def,untyped-decorator,no-untyped-call"

from typing import Any

import torch
import triton
import triton.language as tl


@triton.autotune(
    [
        triton.Config({"M": m, "N": n}, num_warps=warps, num_stages=3)
        for m, n, warps in [(64, 64, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (256, 64, 8)]
    ],
    key=["count", "choices", "SIZE"],
)
@triton.jit
def nearest_kernel(
    points,
    centres,
    norms,
    out,
    count,
    choices,
    SIZE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
):
    row, along = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, SIZE)
    x = tl.load(points + row[:, None] * SIZE + along, row[:, None] < count)
    least, best = tl.full([M], float("inf"), tl.float32), tl.zeros([M], tl.int32)
    for start in range(0, choices, N):
        column = start + tl.arange(0, N)
        y = tl.load(centres + column * SIZE + along[:, None], column[None, :] < choices)
        distance = tl.load(norms + column, column < choices, float("inf")) - 2 * tl.dot(x, y)
        here, index = tl.min(distance, 1, return_indices=True)
        best = tl.where(here < least, start + index, best)
        least = tl.minimum(least, here)
    tl.store(out + row, best, row < count)


def nearest_centres(points: Any, centres: Any, norms: Any) -> Any:
    count, size = points.shape
    out = torch.empty(count, dtype=torch.int32, device=points.device)
    nearest_kernel[lambda chosen: (triton.cdiv(count, chosen["M"]),)](
        points, centres, norms, out, count, len(centres), size
    )
    return out


@triton.autotune(
    [triton.Config({"ROWS": rows}, num_warps=warps) for rows in (4, 16, 32) for warps in (1, 4)],
    key=["count", "EXPERTS", "K"],
)
@triton.jit
def route_kernel(
    logits, chosen, shares, count, EXPERTS: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column, rank = tl.arange(0, EXPERTS)[None, :], tl.arange(0, K)[None, :]
    x = tl.load(logits + row * EXPERTS + column, row < count)
    values, indices = tl.zeros([ROWS, K], tl.float32), tl.zeros([ROWS, K], tl.int32)
    for i in tl.static_range(K):
        top, index = tl.max(x, 1, return_indices=True)
        values = tl.where(rank == i, top[:, None], values)
        indices = tl.where(rank == i, index[:, None], indices)
        x = tl.where(column == index[:, None], float("-inf"), x)
    weights = tl.exp(values - tl.max(values, 1, keep_dims=True))
    tl.store(chosen + row * K + rank, indices, row < count)
    tl.store(shares + row * K + rank, weights / tl.sum(weights, 1, keep_dims=True), row < count)


def route(logits: Any, k: int) -> tuple[Any, Any]:
    count, experts = logits.shape
    chosen = torch.empty(count, k, dtype=torch.int32, device=logits.device)
    shares = torch.empty(count, k, device=logits.device)
    route_kernel[lambda tuned: (triton.cdiv(count, tuned["ROWS"]),)](
        logits, chosen, shares, count, experts, k
    )
    return chosen, shares
