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
    "linear_attention": choices((64, 64, 4), (64, 32, 4), (128, 64, 8), stages=(2, 3)),
    "chosen_blocks": ATTENTION,
    "sloped_attention": ATTENTION,
    "key_gradients": choices(
        (64, 128, 8), (64, 128, 4), (32, 128, 4), (64, 64, 4), (128, 64, 4), stages=(2, 3)
    ),
    "adapted_layer": PRODUCTS,
    "int8_layer": PRODUCTS,
    "contrastive_loss": ATTENTION,
    "gated_update": PRODUCTS,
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


@triton.jit
def linear_attention_kernel(
    q, k, v, out, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    column, first, index = tl.program_id(0) * N, tl.program_id(1) * length, tl.arange(0, M)
    state, key_sums = tl.zeros([D, N], tl.float32), tl.zeros([D], tl.float32)
    for row in range(first, first + length, M):
        queries, keys, values = q.load([row, 0]), k.load([row, 0]), v.load([row, column])
        scores = tl.where(index[:, None] >= index[None, :], tl.dot(queries, keys.T), 0)
        total = tl.sum(scores, 1) + tl.sum(queries * key_sums[None, :], 1)
        sums = tl.dot(scores.to(tl.bfloat16), values, tl.dot(queries, state.to(tl.bfloat16)))
        out.store([row, column], (sums / total[:, None]).to(tl.bfloat16))
        state = tl.dot(keys.T, values, state)
        key_sums += tl.sum(keys.to(tl.float32), 0)


def linear_attention(c: Choice, q: Any, k: Any, v: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(v)
    maps = [tiles(x, c.m, width) for x, width in ((q, d), (k, d), (v, c.n), (out, c.n))]
    linear_attention_kernel[d // c.n, heads](*maps, length, d, **c.options())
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


def attend(kernel: Any, c: Choice, q: Any, k: Any, v: Any, *more: Any) -> Any:
    (heads, length, d), out = q.shape, torch.empty_like(q)
    maps = [tiles(x, rows, d) for x, rows in ((q, c.m), (k, c.n), (v, c.n), (out, c.m))]
    kernel[length // c.m, heads](*maps, *more, length, d, **c.options())
    return out


@triton.jit
def chosen_blocks_kernel(
    q, k, v, out, chosen, count, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first = tl.program_id(1) * length
    row = first + tl.program_id(0) * M
    queries, scale = q.load([row, 0]), LOG2E * D**-0.5
    top, total, acc = softmax_start(D, M)
    for place in range(0, count * 128, N):
        key = first + tl.load(chosen + row // 128 * count + place // 128) * 128 + place % 128
        scores = tl.dot(queries, k.load([key, 0]).T)
        top, total, acc = softmax_step(scores, scale, v.load([key, 0]), top, total, acc)
    out.store([row, 0], (acc * (1 / total)[:, None]).to(tl.bfloat16))


def chosen_blocks(c: Choice, q: Any, k: Any, v: Any, chosen: Any) -> Any:
    return attend(chosen_blocks_kernel, c, q, k, v, chosen, chosen.shape[2])


@triton.jit
def sloped_attention_kernel(
    q, k, v, out, slopes, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first, row = tl.program_id(1) * length, length - M - tl.program_id(0) * M
    queries, slope = q.load([first + row, 0]), tl.load(slopes + tl.program_id(1)) * LOG2E
    top, total, acc = softmax_start(D, M)
    # Only the keys beside the queries need a mask, so they have a loop of their own.
    for masks in tl.static_range(2):
        for step in range(row // N * N * masks, row + M if masks else row // N * N, N):
            key = step - row + tl.arange(0, N)[None, :]
            scores = tl.dot(queries, k.load([first + step, 0]).T) * (LOG2E * D**-0.5) + key * slope
            if masks:
                scores = tl.where(key <= tl.arange(0, M)[:, None], scores, -float("inf"))
            top, total, acc = softmax_step(scores, 1.0, v.load([first + step, 0]), top, total, acc)
    out.store([first + row, 0], (acc * (1 / total)[:, None]).to(tl.bfloat16))


def sloped_attention(c: Choice, q: Any, k: Any, v: Any, slopes: Any) -> Any:
    return attend(sloped_attention_kernel, c, q, k, v, slopes)


@triton.jit
def key_gradients_kernel(
    q, grad, k, v, dk, dv, lse, delta, length, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    first, scale = tl.program_id(1) * length, D**-0.5
    own = first + tl.program_id(0) * N
    keys, values, clear = k.load([own, 0]), v.load([own, 0]), tl.cdiv(own + N, M) * M
    of_keys, of_values = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    for masks in tl.static_range(2):
        for row in range(own // M * M if masks else clear, clear if masks else first + length, M):
            queries, g, rows = q.load([row, 0]), grad.load([row, 0]), row + tl.arange(0, M)[None, :]
            p = tl.exp2(tl.dot(keys, queries.T) * (scale * LOG2E) - tl.load(lse + rows))
            if masks:
                p = tl.where(own + tl.arange(0, N)[:, None] <= rows, p, 0)
            slope = p * (tl.dot(values, g.T) - tl.load(delta + rows))
            of_values = tl.dot(p.to(tl.bfloat16), g, of_values)
            of_keys = tl.dot(slope.to(tl.bfloat16), queries, of_keys)
    dk.store([own, 0], (of_keys * scale).to(tl.bfloat16))
    dv.store([own, 0], of_values.to(tl.bfloat16))


def key_gradients(c: Choice, q: Any, k: Any, v: Any, grad: Any, lse: Any, delta: Any) -> Any:
    (heads, length, d), dk, dv = q.shape, torch.empty_like(k), torch.empty_like(v)
    maps = [tiles(x, c.m, d) for x in (q, grad)] + [tiles(x, c.n, d) for x in (k, v, dk, dv)]
    key_gradients_kernel[length // c.n, heads](*maps, lse, delta, length, d, **c.options())
    return dk, dv


def multiply(kernel: Any, c: Choice, x: Any, w: Any, *more: Any) -> Any:
    y, step = x.new_empty(len(x), len(w)), 128 // x.element_size()
    maps = tiles(x, c.m, step), tiles(w, c.n, step), tiles(y, c.m, c.n)
    kernel[len(x) // c.m * (len(w) // c.n),](*maps, *x.shape, *more, **c.options())
    return y


@triton.jit
def adapted_layer_kernel(
    x, w, y, rows, depth, down, up, magnitudes, R: tl.constexpr, M: tl.constexpr, N: tl.constexpr
):
    i, j = place(rows, M, N)
    acc, low = tl.zeros([M, N], tl.float32), tl.zeros([M, R], tl.float32)
    for k in range(0, depth, 64):
        tile = x.load([i, k])
        low = tl.dot(tile, down.load([0, k]).T, low)
        acc = tl.dot(tile, w.load([j, k]).T, acc)
    acc = tl.dot(low.to(tl.bfloat16), up.load([j, 0]).T, acc)
    y.store([i, j], (acc * tl.load(magnitudes + j + tl.arange(0, N))[None, :]).to(tl.bfloat16))


def adapted_layer(c: Choice, x: Any, w: Any, down: Any, up: Any, magnitudes: Any) -> Any:
    maps = tiles(down, len(down), 64), tiles(up, c.n, len(down))
    return multiply(adapted_layer_kernel, c, x, w, *maps, magnitudes, len(down))


@triton.jit
def int8_layer_kernel(x, w, y, rows, depth, left, right, bias, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    sums, columns = tl.zeros([M, N], tl.int32), j + tl.arange(0, N)[None, :]
    for k in range(0, depth, 128):
        sums = tl.dot(x.load([i, k]), w.load([j, k]).T, sums, out_dtype=tl.int32)
    z = sums * tl.load(left + i + tl.arange(0, M))[:, None] * tl.load(right + columns)
    y.store([i, j], (tl.clamp(z + tl.load(bias + columns), 0, 127) + 0.5).to(tl.int8))


def int8_layer(c: Choice, *inputs: Any) -> Any:
    return multiply(int8_layer_kernel, c, *inputs)


@triton.jit
def contrastive_loss_kernel(x, y, twins, losses, count, M: tl.constexpr, N: tl.constexpr):
    row = tl.program_id(0) * M
    rows = x.load([row, 0])
    top, total = tl.full([M], -float("inf"), tl.float32), tl.zeros([M], tl.float32)
    for j in range(0, count, N):
        products = tl.dot(rows, y.load([j, 0]).T)
        higher = tl.maximum(top, tl.max(products, 1) * LOG2E)
        weights = tl.exp2(products * LOG2E - higher[:, None])
        top, total = higher, total * tl.exp2(top - higher) + tl.sum(weights, 1)
    own = tl.sum(rows.to(tl.float32) * twins.load([row, 0]), 1)
    tl.store(losses + row + tl.arange(0, M), (top + tl.log2(total)) / LOG2E - own)


def contrastive_loss(c: Choice, x: Any, y: Any) -> Any:
    (rows, d), losses = x.shape, x.new_empty(len(x), dtype=torch.float32)
    maps = tiles(x, c.m, d), tiles(y, c.n, d), tiles(y, c.m, d)
    contrastive_loss_kernel[rows // c.m,](*maps, losses, rows, **c.options())
    return losses


@triton.jit
def gated_update_kernel(x, w, y, rows, depth, gate, stream, M: tl.constexpr, N: tl.constexpr):
    i, j = place(rows, M, N)
    acc = tl.zeros([M, N], tl.float32)
    for k in range(0, depth, 64):
        acc = tl.dot(x.load([i, k]), w.load([j, k]).T, acc)
    update = tl.sigmoid(gate.load([i, j]).to(tl.float32)) * acc
    y.store([i, j], (stream.load([i, j]) + update).to(tl.bfloat16))


def gated_update(c: Choice, x: Any, w: Any, gate: Any, stream: Any) -> Any:
    return multiply(gated_update_kernel, c, x, w, tiles(gate, c.m, c.n), tiles(stream, c.m, c.n))
