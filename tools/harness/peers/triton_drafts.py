"""Triton twins of the kernels in drafts.cpp, with TMA, for sizes that their tiles divide.

Each takes a configuration first. The harness races them all, which is what autotuning would do.
"""

# Triton reads annotations as its own types, and its decorators have none.
# mypy: disable-error-code="no-untyped-def,untyped-decorator,no-untyped-call"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Choice(NamedTuple):
    m: int
    n: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {"M": self.m, "N": self.n, "num_warps": self.warps, "num_stages": self.stages}


def choices(*tiles: tuple[int, int, int], stages: tuple[int, int] = (3, 4)) -> list[Choice]:
    return [Choice(*tile, depth) for tile in tiles for depth in stages]


PRODUCTS = choices((128, 256, 8), (128, 128, 8), (128, 128, 4))
CHOICES = {
    "linear_attention": choices((64, 64, 4), (64, 128, 8), (64, 32, 4), stages=(2, 3)),
    "sparse_attention": choices((128, 128, 8), (64, 128, 4), stages=(2, 3)),
    "key_gradients": choices((64, 128, 8), (32, 128, 8), (64, 64, 4), stages=(2, 3)),
    "lora": PRODUCTS,
    "int8_linear": PRODUCTS,
    "fp8_linear": choices((128, 128, 8), (64, 128, 4), (256, 128, 16)),
    "gated_linear": choices((128, 128, 8), (128, 64, 4), (64, 128, 4)),
    "partial_losses": PRODUCTS,
}


def tiles(x: Any, rows: int, columns: int) -> Any:
    return TensorDescriptor.from_tensor(x.view(-1, x.shape[-1]), [rows, columns])


@triton.jit
def place(rows, M: tl.constexpr, N: tl.constexpr):
    """A tile's first row and column, in bands of 16 tiles of rows."""
    height = tl.minimum(16, rows // M)
    band = height * (tl.num_programs(0) // (rows // M))
    within = tl.program_id(0) % band
    return (tl.program_id(0) // band * height + within % height) * M, within // height * N


def product_grid(c: Choice, y: Any) -> tuple[int]:
    return (y.shape[0] // c.m * (y.shape[1] // c.n),)


@triton.jit
def linear_attention_kernel(
    q, k, v, out, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    column, first = tl.program_id(0) * N, tl.program_id(1) * length
    state = tl.zeros([D, N], tl.float32)
    seen = tl.arange(0, M)[:, None] >= tl.arange(0, M)[None, :]
    for row in range(first, first + length, M):
        queries, keys, values = q.load([row, 0]), k.load([row, 0]).T, v.load([row, column])
        scores = tl.where(seen, tl.dot(queries, keys), 0).to(values.dtype)
        earlier = tl.dot(queries, state.to(values.dtype))
        out.store([row, column], tl.dot(scores, values, earlier).to(values.dtype))
        state = tl.dot(keys, values, state)


def linear_attention(c: Choice, q: Any, k: Any, v: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(v)
    maps = [tiles(x, c.m, width) for x, width in ((q, d), (k, d), (v, c.n), (out, c.n))]
    linear_attention_kernel[d // c.n, heads](*maps, length, d, **c.options())
    return out


@triton.jit
def sparse_attention_kernel(
    q, k, v, out, lists, counts, length, width, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first, row = tl.program_id(1) * length, tl.program_id(0) * M
    queries, scale = q.load([first + row, 0]), 1.4426950408889634 * D**-0.5
    top, total = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32)
    acc = tl.zeros([M, D], tl.float32)
    for step in range(tl.load(counts + row // N)):
        key = first + tl.load(lists + row // N * width + step) * N
        scores = tl.dot(queries, k.load([key, 0]).T)
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, factor = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * factor + tl.sum(weights, 1)
        acc = tl.dot(weights.to(queries.dtype), v.load([key, 0]), acc * factor[:, None])
    out.store([first + row, 0], (acc * (1 / total)[:, None]).to(queries.dtype))


def sparse_attention(c: Choice, q: Any, k: Any, v: Any, lists: Any, counts: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(q)
    maps = [tiles(x, rows, d) for x, rows in ((q, c.m), (k, c.n), (v, c.n), (out, c.m))]
    sparse_attention_kernel[length // c.m, heads](
        *maps, lists, counts, length, lists.shape[1], d, **c.options()
    )
    return out


@triton.jit
def key_gradients_kernel(
    q, grad, k, v, dk, dv, lse, delta, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first = tl.program_id(1) * length
    own, scale = first + tl.program_id(0) * N, D**-0.5
    keys, values = k.load([own, 0]), v.load([own, 0])
    for_k, for_v = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for row in range(first, first + length, M):
        queries, g, rows = q.load([row, 0]), grad.load([row, 0]), row + tl.arange(0, M)
        p = tl.exp2(tl.dot(keys, queries.T) * (scale * 1.4426950408889634) - tl.load(lse + rows))
        for_v = tl.dot(p.to(g.dtype), g, for_v)
        slope = p * (tl.dot(values, g.T) - tl.load(delta + rows))
        for_k = tl.dot(slope.to(g.dtype), queries, for_k)
    dk.store([own, 0], (for_k * scale).to(keys.dtype))
    dv.store([own, 0], for_v.to(keys.dtype))


def key_gradients(c: Choice, q: Any, k: Any, v: Any, grad: Any, lse: Any, delta: Any) -> Any:
    (heads, length, d), dk, dv = q.shape, torch.empty_like(k), torch.empty_like(v)
    maps = [tiles(x, c.m, d) for x in (q, grad)] + [tiles(x, c.n, d) for x in (k, v, dk, dv)]
    key_gradients_kernel[length // c.n, heads](*maps, lse, delta, length, d, **c.options())
    return dk, dv


@triton.jit
def lora_kernel(x, w, down, up, y, rows, depth, R: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    acc, low = tl.zeros([M, N], tl.float32), tl.zeros([M, R], tl.float32)
    for k in range(0, depth, 64):
        left = x.load([i, k])
        acc = tl.dot(left, w.load([j, k]).T, acc)
        low = tl.dot(left, down.load([0, k]).T, low)
    y.store([i, j], tl.dot(low.to(tl.bfloat16), up.load([j, 0]).T, acc).to(tl.bfloat16))


def lora(c: Choice, x: Any, w: Any, down: Any, up: Any) -> Any:
    y, rank = x.new_empty(len(x), len(w)), len(down)
    maps = tiles(x, c.m, 64), tiles(w, c.n, 64), tiles(down, rank, 64), tiles(up, c.n, rank)
    lora_kernel[product_grid(c, y)](*maps, tiles(y, c.m, c.n), *x.shape, rank, **c.options())
    return y


@triton.jit
def int8_kernel(x, w, y, x_scales, w_scales, rows, depth, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    acc = tl.zeros([M, N], tl.int32)
    for k in range(0, depth, 128):
        acc = tl.dot(x.load([i, k]), w.load([j, k]).T, acc, out_dtype=tl.int32)
    left, right = tl.load(x_scales + i + tl.arange(0, M)), tl.load(w_scales + j + tl.arange(0, N))
    y.store([i, j], (acc.to(tl.float32) * (left[:, None] * right)).to(tl.bfloat16))


@triton.jit
def fp8_kernel(x, w, y, x_scales, w_scales, rows, depth, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    acc, steps = tl.zeros([M, N], tl.float32), depth // 128
    for k in range(steps):
        left = tl.load(x_scales + k * rows + i + tl.arange(0, M))
        scales = left * tl.load(w_scales + j // 128 * steps + k)
        acc += tl.dot(x.load([i, k * 128]), w.load([j, k * 128]).T) * scales[:, None]
    y.store([i, j], acc.to(tl.bfloat16))


def scaled_linear(kernel: Any, c: Choice, x: Any, w: Any, *scales: Any) -> Any:
    y = x.new_empty(len(x), len(w), dtype=torch.bfloat16)
    maps = tiles(x, c.m, 128), tiles(w, c.n, 128), tiles(y, c.m, c.n)
    kernel[product_grid(c, y)](*maps, *scales, *x.shape, **c.options())
    return y


def int8_linear(c: Choice, *inputs: Any) -> Any:
    return scaled_linear(int8_kernel, c, *inputs)


def fp8_linear(c: Choice, *inputs: Any) -> Any:
    return scaled_linear(fp8_kernel, c, *inputs)


@triton.jit
def gated_kernel(x, gate, up, y, rows, depth, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    g, u = tl.zeros([M, N], tl.float32), tl.zeros([M, N], tl.float32)
    for k in range(0, depth, 64):
        left = x.load([i, k])
        g = tl.dot(left, gate.load([j, k]).T, g)
        u = tl.dot(left, up.load([j, k]).T, u)
    y.store([i, j], (g * u * tl.sigmoid(g)).to(tl.bfloat16))


def gated_linear(c: Choice, x: Any, gate: Any, up: Any) -> Any:
    y = x.new_empty(len(x), len(up))
    maps = tiles(x, c.m, 64), tiles(gate, c.n, 64), tiles(up, c.n, 64), tiles(y, c.m, c.n)
    gated_kernel[product_grid(c, y)](*maps, *x.shape, **c.options())
    return y


@triton.jit
def losses_kernel(x, w, y, rows, depth, M: tl.constexpr, N: tl.constexpr):
    i, first = place(rows, M, 1024)
    top, total = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32)
    for j in range(first, first + 1024, N):
        logits = tl.zeros([M, N], tl.float32)
        for k in range(0, depth, 64):
            logits = tl.dot(x.load([i, k]), w.load([j, k]).T, logits)
        higher = tl.maximum(top, tl.max(logits, 1))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
        top = higher
    tl.store(y + first // 1024 * rows + i + tl.arange(0, M), top + tl.log(total))


def partial_losses(c: Choice, x: Any, w: Any) -> Any:
    y = x.new_empty(len(w) // 1024, len(x), dtype=torch.float32)
    maps = tiles(x, c.m, 64), tiles(w, c.n, 64)
    losses_kernel[(len(x) // c.m * len(y),)](*maps, y, *x.shape, **c.options())
    return y
