"""The Triton kernels that Kiln's `add`, `softmax` and `matmul` are timed beside."""

# Triton reads annotations as its own types, and its decorators have none.
# mypy: disable-error-code="no-untyped-def,untyped-decorator,no-untyped-call"

from typing import Any

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def copy(x, out, count, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, tl.load(x + i, i < count), i < count)


@triton.jit
def add(x, y, out, count, TILE: tl.constexpr):
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(out + i, tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)


@triton.jit
def softmax(x, out, n, TILE: tl.constexpr):
    column = tl.arange(0, TILE)
    i = tl.program_id(0) * n + column
    row = tl.load(x + i, column < n, float("-inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + i, powers / tl.sum(powers, 0), column < n)


@triton.jit
def matmul(a, b, c, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    row, column = tl.program_id(0) * M, tl.program_id(1) * N
    total = tl.zeros([M, N], tl.float32)
    for depth in range(0, k, K):
        total = tl.dot(a.load([row, depth]), b.load([depth, column]), total)
    c.store([row, column], total.to(tl.bfloat16))


def bind(name: str, tensors: list[Any]) -> tuple[Any, tuple[int, ...], list[Any], dict[str, int]]:
    """The kernel, its grid, its arguments and its options."""
    rows, columns = tensors[0].shape
    if name == "softmax":
        return softmax, (rows,), [*tensors, columns, columns], {}
    if name == "matmul":
        boxes = [[128, 64], [64, 256], [128, 256]]
        maps = [TensorDescriptor.from_tensor(*pair) for pair in zip(tensors, boxes, strict=True)]
        options = {"num_warps": 8, "num_stages": 3}
        return matmul, (rows // 128, columns // 256), [*maps, columns, 128, 256, 64], options
    kernel = {"add": add, "copy": copy}[name]
    return kernel, (rows * columns // 1024,), [*tensors, rows * columns, 1024], {}
