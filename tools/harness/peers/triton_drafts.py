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
ATTENTION = choices(
    (128, 128, 8), (128, 64, 8), (128, 64, 4), (64, 128, 4), (64, 64, 4), stages=(2, 3)
)
CHOICES = {
    "retention": choices((64, 64, 4), (64, 128, 8), (64, 32, 4), stages=(2, 3)),
    "local_attention": ATTENTION,
    "biased_attention": ATTENTION,
    "query_gradient": ATTENTION,
    "adapters": PRODUCTS,
    "int8_groups": choices((128, 128, 8), (64, 128, 4), (128, 64, 4)),
    "logit_gradient": PRODUCTS,
    "fused_layers": choices((128, 64, 8), (128, 32, 8), (64, 64, 4), stages=(2, 3)),
}
LOG2E = tl.constexpr(1.4426950408889634)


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
def retention_kernel(
    q, k, v, out, decays, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    column, first = tl.program_id(0) * N, tl.program_id(1) * length
    decay, index = tl.load(decays + tl.program_id(1)), tl.arange(0, M)[:, None]
    gap = index - tl.arange(0, M)[None, :]
    fading = tl.where(gap >= 0, tl.exp2(gap * decay), 0)
    since, until = tl.exp2((index + 1) * decay), tl.exp2((M - 1 - index) * decay)
    state = tl.zeros([D, N], tl.float32)
    for row in range(first, first + length, M):
        queries, keys, values = q.load([row, 0]), k.load([row, 0]).T, v.load([row, column])
        scores = (tl.dot(queries, keys) * fading).to(tl.bfloat16)
        earlier = tl.dot(queries, state.to(tl.bfloat16)) * since
        out.store([row, column], tl.dot(scores, values, earlier).to(tl.bfloat16))
        state = tl.dot(keys, (values * until).to(tl.bfloat16), state * tl.exp2(M * decay))


def retention(c: Choice, q: Any, k: Any, v: Any, decays: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(v)
    maps = [tiles(x, c.m, width) for x, width in ((q, d), (k, d), (v, c.n), (out, c.n))]
    retention_kernel[d // c.n, heads](*maps, decays, length, d, **c.options())
    return out


@triton.jit
def softmax_start(D: tl.constexpr, M: tl.constexpr):
    top = tl.full([M], -float("inf"), tl.float32)
    return top, tl.zeros([M], tl.float32), tl.zeros([M, D], tl.float32)


@triton.jit
def softmax_step(scores, scale, values, top, total, acc):
    higher = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, factor = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
    acc = tl.dot(weights.to(tl.bfloat16), values, acc * factor[:, None])
    return higher, total * factor + tl.sum(weights, 1), acc


@triton.jit
def local_attention_kernel(q, k, v, out, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    first, row = tl.program_id(1) * length, tl.program_id(0) * M
    queries, scale = q.load([first + row, 0]), LOG2E * D**-0.5
    top, total, acc = softmax_start(D, M)
    begin, own = tl.maximum(row // 128 - 8, 0) * 128, row // N * N
    # Only the keys beside the queries need a mask, so they have a loop of their own.
    for step in range(begin, own, N):
        key = first + tl.where(step < begin + 128, step - begin, step)
        scores = tl.dot(queries, k.load([key, 0]).T)
        top, total, acc = softmax_step(scores, scale, v.load([key, 0]), top, total, acc)
    for step in range(own, row + M, N):
        seen = step + tl.arange(0, N)[None, :] <= row + tl.arange(0, M)[:, None]
        scores = tl.where(seen, tl.dot(queries, k.load([first + step, 0]).T), -float("inf"))
        top, total, acc = softmax_step(scores, scale, v.load([first + step, 0]), top, total, acc)
    out.store([first + row, 0], (acc * (1 / total)[:, None]).to(tl.bfloat16))


def attention_maps(c: Choice, q: Any, k: Any, v: Any, out: Any) -> list[Any]:
    return [tiles(x, rows, q.shape[2]) for x, rows in ((q, c.m), (k, c.n), (v, c.n), (out, c.m))]


def local_attention(c: Choice, q: Any, k: Any, v: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(q)
    maps = attention_maps(c, q, k, v, out)
    local_attention_kernel[length // c.m, heads](*maps, length, d, **c.options())
    return out


@triton.jit
def biased_attention_kernel(
    q, k, v, out, bias, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first, row = tl.program_id(1) * length, tl.program_id(0) * M
    queries = q.load([first + row, 0])
    top, total, acc = softmax_start(D, M)
    for key in range(0, length, N):
        scores = tl.dot(queries, k.load([first + key, 0]).T) * D**-0.5 + bias.load([row, key])
        top, total, acc = softmax_step(scores, LOG2E, v.load([first + key, 0]), top, total, acc)
    out.store([first + row, 0], (acc * (1 / total)[:, None]).to(tl.bfloat16))


def biased_attention(c: Choice, q: Any, k: Any, v: Any, bias: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(q)
    maps = [*attention_maps(c, q, k, v, out), tiles(bias, c.m, c.n)]
    biased_attention_kernel[length // c.m, heads](*maps, length, d, **c.options())
    return out


@triton.jit
def query_gradient_kernel(
    q, k, v, dq, grad, lse, delta, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first, scale = tl.program_id(1) * length, D**-0.5
    own = first + tl.program_id(0) * M
    queries, g, rows = q.load([own, 0]), grad.load([own, 0]), own + tl.arange(0, M)[:, None]
    level, mean, acc = tl.load(lse + rows), tl.load(delta + rows), tl.zeros([M, D], tl.float32)
    for key in range(first, first + length, N):
        keys = k.load([key, 0])
        p = tl.exp2(tl.dot(queries, keys.T) * (scale * LOG2E) - level)
        slope = p * (tl.dot(g, v.load([key, 0]).T) - mean)
        acc = tl.dot(slope.to(tl.bfloat16), keys, acc)
    dq.store([own, 0], (acc * scale).to(tl.bfloat16))


def query_gradient(c: Choice, q: Any, k: Any, v: Any, grad: Any, lse: Any, delta: Any) -> Any:
    (heads, length, d), dq = q.shape, torch.empty_like(q)
    maps = [*attention_maps(c, q, k, v, dq), tiles(grad, c.m, d)]
    query_gradient_kernel[length // c.m, heads](*maps, lse, delta, length, d, **c.options())
    return dq


@triton.jit
def adapters_kernel(
    x, w, low, ups, y, choices, rows, depth, columns, M: tl.constexpr, N: tl.constexpr
):
    i, j = place(rows, M, N)
    acc = tl.dot(low.load([i, 0]), ups.load([tl.load(choices + i // 128) * columns + j, 0]).T)
    for k in range(0, depth, 64):
        acc = tl.dot(x.load([i, k]), w.load([j, k]).T, acc)
    y.store([i, j], acc.to(tl.bfloat16))


def adapters(c: Choice, x: Any, w: Any, low: Any, ups: Any, choices: Any) -> Any:
    y, rank = x.new_empty(len(x), len(w)), low.shape[1]
    maps = tiles(x, c.m, 64), tiles(w, c.n, 64), tiles(low, c.m, rank), tiles(ups, c.n, rank)
    adapters_kernel[product_grid(c, y)](
        *maps, tiles(y, c.m, c.n), choices, *x.shape, len(w), **c.options()
    )
    return y


@triton.jit
def int8_groups_kernel(
    x, w, y, left, right, rows, depth, columns, M: tl.constexpr, N: tl.constexpr
):
    i, j = place(rows, M, N)
    acc = tl.zeros([M, N], tl.float32)
    for k in range(depth // 128):
        sums = tl.dot(x.load([i, k * 128]), w.load([j, k * 128]).T)
        of_rows = tl.load(left + k * rows + i + tl.arange(0, M))
        of_columns = tl.load(right + k * columns + j + tl.arange(0, N))
        acc += sums.to(tl.float32) * of_rows[:, None] * of_columns[None, :]
    y.store([i, j], acc.to(tl.bfloat16))


def int8_groups(c: Choice, x: Any, w: Any, left: Any, right: Any) -> Any:
    y = x.new_empty(len(x), len(w), dtype=torch.bfloat16)
    maps = tiles(x, c.m, 128), tiles(w, c.n, 128), tiles(y, c.m, c.n)
    int8_groups_kernel[product_grid(c, y)](*maps, left, right, *x.shape, len(w), **c.options())
    return y


@triton.jit
def logit_gradient_kernel(x, w, y, lse, targets, rows, depth, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    logits, own = tl.zeros([M, N], tl.float32), i + tl.arange(0, M)[:, None]
    for k in range(0, depth, 64):
        logits = tl.dot(x.load([i, k]), w.load([j, k]).T, logits)
    p = tl.exp(logits - tl.load(lse + own))
    is_target = j + tl.arange(0, N)[None, :] == tl.load(targets + own)
    y.store([i, j], tl.where(is_target, p - 1, p).to(tl.bfloat16))


def logit_gradient(c: Choice, x: Any, w: Any, lse: Any, targets: Any) -> Any:
    y = x.new_empty(len(x), len(w))
    maps = tiles(x, c.m, 64), tiles(w, c.n, 64), tiles(y, c.m, c.n)
    logit_gradient_kernel[product_grid(c, y)](*maps, lse, targets, *x.shape, **c.options())
    return y


@triton.jit
def fused_layers_kernel(x, up, down, y, count, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    rows, acc = x.load([tl.program_id(0) * M, 0]), tl.zeros([M, D], tl.float32)
    for j in range(0, count, N):
        hidden = tl.maximum(tl.dot(rows, up.load([j, 0]).T), 0)
        acc = tl.dot((hidden * hidden).to(tl.bfloat16), down.load([0, j]).T, acc)
    y.store([tl.program_id(0) * M, 0], acc.to(tl.bfloat16))


def fused_layers(c: Choice, x: Any, up: Any, down: Any) -> Any:
    (rows, d), y = x.shape, torch.empty_like(x)
    maps = tiles(x, c.m, d), tiles(up, c.n, d), tiles(down, d, c.n), tiles(y, c.m, d)
    fused_layers_kernel[rows // c.m,](*maps, len(up), d, **c.options())
    return y
