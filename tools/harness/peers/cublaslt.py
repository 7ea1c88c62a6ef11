"""cuBLASLt at its best. PyTorch takes only the first of the heuristic's candidates."""

import ctypes
import functools
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

import torch

from harness import measure
from harness.measure import Run

# The numbers of cublasLt.h.
TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28}
COMPUTE_32F, TRANSPOSE_FIRST, FAST_ACCUMULATION, MAX_WORKSPACE = 68, 3, 25, 1
SCALE_POINTERS, SCALE_MODES = (17, 18), (31, 32)
MODE_FOR_SIDES = {(0, 0): 0, (1, 0): 3, (1, 128): 4, (128, 128): 5}

WORKSPACE_BYTES = 128 << 20
MOST_CANDIDATES = 16
Candidate = c_uint64 * 12

fastest_for: dict[tuple[Any, ...], int] = {}


@dataclass
class Operand:
    """A row-major [lines, K] matrix, and in fp8 its scales, each for a block with these sides."""

    matrix: Any
    scales: Any = None
    sides: tuple[int, int] = (0, 0)


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")


def call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cublasLt{name}")(*arguments):
        raise RuntimeError(f"cublasLt{name} gave status {status}")


def create(kind: str, *arguments: Any) -> c_void_p:
    made = c_void_p()
    call(f"{kind}Create", byref(made), *arguments)
    return made


def set_attribute(kind: str, of: c_void_p, attribute: int, value: Any) -> None:
    call(f"{kind}SetAttribute", of, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def address(tensor: Any) -> c_void_p:
    return c_void_p(tensor.data_ptr())


@functools.cache
def handle_and_workspace() -> tuple[c_void_p, Any]:
    return create(""), torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def candidates(a: Operand, b: Operand, fast: bool, result: Any) -> list[Run]:
    """cuBLAS is column-major, so it is asked for the transpose: b times the transpose of a."""
    handle, workspace = handle_and_workspace()
    operation = create("MatmulDesc", COMPUTE_32F, TYPES[torch.float32])
    describe = functools.partial(set_attribute, "MatmulDesc", operation)
    describe(TRANSPOSE_FIRST, c_int32(1))
    for operand, pointer, mode in zip((b, a), SCALE_POINTERS, SCALE_MODES, strict=True):
        if operand.scales is not None:
            describe(pointer, address(operand.scales))
            describe(mode, c_int32(MODE_FOR_SIDES[operand.sides]))
            describe(FAST_ACCUMULATION, c_int8(fast))
    matrices = (b.matrix, a.matrix, result, result)
    layouts = [
        create("MatrixLayout", TYPES[m.dtype], *map(c_int64, (*m.shape[::-1], m.stride(0))))
        for m in matrices
    ]
    preference = create("MatmulPreference")
    set_attribute("MatmulPreference", preference, MAX_WORKSPACE, c_size_t(WORKSPACE_BYTES))
    found, count = (Candidate * MOST_CANDIDATES)(), c_int32()
    query = (handle, operation, *layouts, preference, MOST_CANDIDATES, found, byref(count))
    call("MatmulAlgoGetHeuristic", *query)
    pairs = [x for m, layout in zip(matrices, layouts, strict=True) for x in (address(m), layout)]
    operands = (byref(c_float(1)), *pairs[:4], byref(c_float(0)), *pairs[4:])

    def run(index: int) -> Any:
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        scratch = (address(workspace), c_size_t(WORKSPACE_BYTES))
        call("Matmul", handle, operation, *operands, found[index], *scratch, stream)
        return result

    return [functools.partial(run, index) for index in range(count.value)]


def product(a: Operand, b: Operand, fast: bool = False, dtype: Any = torch.bfloat16) -> Run:
    """a times the transpose of b. The first call for a shape times the candidates."""

    @functools.cache
    def fastest() -> Run:
        result = a.matrix.new_empty((len(a.matrix), len(b.matrix)), dtype=dtype)
        runs = candidates(a, b, fast, result)
        if not runs:
            raise RuntimeError("the heuristic has no candidate")
        key = (result.shape, a.matrix.shape, a.matrix.dtype, a.sides, b.sides, fast, dtype)
        if key not in fastest_for:
            seconds = measure.race({str(i): [run] for i, run in enumerate(runs)}, rounds=3)
            fastest_for[key] = int(min(seconds, key=lambda index: seconds[index]))
        return runs[fastest_for[key]]

    return lambda: fastest()()
