"""Flash attention in Triton, autotuned, on row-major tensors whose length is a multiple of 128."""

# Triton reads annotations as its own types, and its decorators have none.
# mypy: disable-error-code="no-untyped-def,untyped-decorator,no-untyped-call"

from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


def set_boxes(arguments):
    for name, rows in (("q", "M"), ("k", "N"), ("v", "N"), ("out", "M")):
        arguments[name].block_shape = [arguments[rows], arguments["SIZE"]]


CONFIGURATIONS = [
    triton.Config({"M": m, "N": n}, num_warps=warps, num_stages=stages, pre_hook=set_boxes)
    for m, n, warps in ((128, 128, 8), (128, 64, 8), (128, 64, 4), (64, 64, 4))
    for stages in (2, 3)
]


@triton.jit
def kernel(
    q, k, v, out, length, SIZE: tl.constexpr, CAUSAL: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    base = tl.program_id(1) * length
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * M
    queries = q.load([base + first, 0])
    scale = 1.4426950408889634 * SIZE**-0.5
    top = tl.full([M], -float("inf"), tl.float32)
    total = tl.zeros([M], tl.float32)
    sums = tl.zeros([M, SIZE], tl.float32)
    # Only the second part, the diagonal, needs a mask.
    for part in tl.static_range(2 if CAUSAL else 1):
        begin = first if part == 1 else 0
        end = first + part * M if CAUSAL else length
        for key in tl.range(begin, end, N):
            scores = tl.dot(queries, k.load([base + key, 0]).T)
            if part == 1:
                seen = first + tl.arange(0, M)[:, None] >= key + tl.arange(0, N)[None, :]
                scores = tl.where(seen, scores, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1) * scale)
            weights = tl.exp2(scores * scale - higher[:, None])
            factor = tl.exp2(top - higher)
            top = higher
            total = total * factor + tl.sum(weights, 1)
            values = v.load([base + key, 0])
            sums = tl.dot(weights.to(values.dtype), values, sums * factor[:, None])
    out.store([base + first, 0], (sums * (1 / total)[:, None]).to(queries.dtype))


tuned = triton.autotune(CONFIGURATIONS, key=["length", "SIZE", "CAUSAL"], warmup=3, rep=15)(kernel)


def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    batch, heads, length, size = q.shape
    out = torch.empty_like(q)
    matrices = [TensorDescriptor.from_tensor(x.view(-1, size), [64, size]) for x in (q, k, v, out)]
    tuned[lambda chosen: (length // chosen["M"], batch * heads)](*matrices, length, size, causal)
    return out


def compile_for(size: int, causal: bool, configuration: Any) -> None:
    """Compiles one configuration, or takes it from the disk cache, without running it."""
    m, n = configuration.kwargs["M"], configuration.kwargs["N"]
    x = torch.empty(1024, size, dtype=torch.bfloat16, device="cuda")
    matrices = [TensorDescriptor.from_tensor(x, [rows, size]) for rows in (m, n, n, m)]
    kernel.warmup(*matrices, 1024, size, causal, grid=(1,), **configuration.all_kwargs())
