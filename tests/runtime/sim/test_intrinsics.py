"""Every function that CUDA's headers declare on plain values, as nvcc compiles it. The simulator
has to run each with no finding, and agree with a GPU."""

import re
from pathlib import Path

import numpy as np
import pytest
from conftest import find_nvcc
from operands import operands

THREADS = 32
HEADERS = {
    "half": ["cuda_fp16.h"],
    "bfloat16": ["cuda_bf16.h"],
    "narrow": ["cuda_fp8.h"],
    "integer": ["crt/device_functions.h", "sm_61_intrinsics.h", "sm_20_intrinsics.h"],
    "memory": [
        "sm_32_intrinsics.h",
        "device_atomic_functions.h",
        "sm_32_atomic_functions.h",
        "sm_60_atomic_functions.h",
        "crt/sm_90_rt.h",
    ],
    "warp": ["sm_30_intrinsics.h", "crt/sm_70_rt.h", "crt/sm_80_rt.h"],
    "math": ["crt/math_functions.h", "crt/device_double_functions.h"],
}
KINDS = {
    r"float[24]?": "mild:f32x2",
    r"double2?": "mild:f64",
    r"__half2?(_raw)?": "mild:f16x4",
    r"__nv_bfloat162?(_raw)?": "mild:bf16x4",
    r"(un)?signed|((un)?signed )?(char|short|int|long|long long)( int)?|bool": "i64",
    r"u?(char|short|int|long|longlong)[24]|__nv_fp8(x2)?_storage_t": "i64",
}
CONSTANTS = {"__nv_saturation_t": "__NV_SATFINITE", "__nv_fp8_interpretation_t": "__NV_E4M3"}
# They need the host, end the kernel, depend on the card, or take more than one element.
LEFT_OUT = r"_*(r?normf?|nanf?|clock|trap|brkpt|prof_|pm\d|barrier|cluster|is)"
DECLARATION = re.compile(
    r"^(?:extern |__[A-Z0-9_]+__ +|__(?:device|host|device_builtin|cudart_builtin)__ +)+"
    r"([\w ]+?) +(?:__CRTDECL +|__cdecl +)?(\w+)\(([\w ,*=]+)\) *(?:__THROW)?(?:;| __DEF_IF_HOST)",
    re.MULTILINE,
)
PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
// Each operand and each result has a row of 16-byte cells.
template <class T> __device__ __forceinline__ T* cell(ulonglong2* rows, int row) {
  return reinterpret_cast<T*>(rows + 32 * row + threadIdx.x);
}
template <class T> __device__ __forceinline__ void put(ulonglong2* rows, int row, T value) {
  *cell<T>(rows, row) = value;
}
extern "C" __global__ void run(ulonglong2* rows) {
"""


def kind_of(type_name):
    return next((kind for names, kind in KINDS.items() if re.fullmatch(names, type_name)), None)


class Program:
    def __init__(self, family):
        self.rows, self.calls, self.source = [], [], PRELUDE
        include = Path(find_nvcc()).resolve().parents[1] / "include"
        text = "".join((include / header).read_text() for header in HEADERS[family])
        text = re.sub(r"(,|_storage_t|_raw)\n *", r"\1 ", text).replace("(\n", "(")
        for result, name, parameters in sorted(set(DECLARATION.findall(text))):
            if not re.match(LEFT_OUT, name) and (result == "void" or kind_of(result)):
                self.add(family, result, name, parameters)
        self.source += "}\n"

    def add(self, family, result, name, parameters):
        arguments, rows = [], []
        for parameter in parameters.replace("const ", "").split(","):
            words = parameter.replace("*", " * ").split()
            type_name = " ".join(word for word in words[:-1] if word != "*")
            kind = kind_of(type_name)
            if "=" in parameter:
                break
            if words[-1] == "mask" and re.search("_sync", name):
                arguments.append("~0U")
            elif type_name in CONSTANTS:
                arguments.append(CONSTANTS[type_name])
            elif kind is None:
                return
            else:
                arguments.append(
                    "*" * ("*" not in words)
                    + f"cell<{type_name}>(rows, {len(self.rows) + len(rows)})"
                )
                counts = kind == "i64" and family == "math" and kind_of(result) != "i64"
                counts |= name == "__fns" and words[-1] != "mask"
                rows.append("lane" if counts else kind)
        call = f"{name}({', '.join(arguments)})"
        if result != "void":
            call = f"put(rows, {len(self.rows) + len(rows)}, {call})"
            rows.append(kind_of(result))
        self.source += f"  {call};\n"
        self.rows += rows
        self.calls += [f"{name}({parameters})"] * len(rows)

    def run(self, runner, nvcc, folder):
        (folder / "intrinsics.cu").write_text(self.source)
        ptx = nvcc(folder / "intrinsics.cu", "-w")
        values = [operands(kind, str(i), 2 * THREADS) for i, kind in enumerate(self.rows)]
        return runner(ptx, "run", np.array(values, np.uint64), block=THREADS)[0]


def agree(kind, ours, theirs):
    """Floats may differ by what an approximate instruction allows."""
    if not kind.startswith("mild"):
        return np.array_equal(ours, theirs)
    if "bf16" in kind:
        x, y = (
            (row.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for row in (ours, theirs)
        )
    else:
        dtype = np.float16 if "f16" in kind else np.float32 if "f32" in kind else np.float64
        x, y = ours.view(dtype), theirs.view(dtype)
    bound = {"mild:bf16x4": 2**-7, "mild:f16x4": 2**-9, "mild:f32x2": 2**-16}.get(kind, 2**-45)
    return np.allclose(x, y, rtol=bound, atol=bound, equal_nan=True)


@pytest.mark.parametrize("family", HEADERS)
def test_the_simulator_runs_them(simulate, nvcc, tmp_path, family):
    program = Program(family)
    assert len(set(program.calls)) > 5
    program.run(simulate, nvcc, tmp_path)


@pytest.mark.parametrize("family", HEADERS)
def test_the_gpu_agrees(simulate, gpu, nvcc, tmp_path, family):
    program = Program(family)
    ours, theirs = (program.run(runner, nvcc, tmp_path) for runner in (simulate, gpu))
    rows = zip(program.calls, program.rows, ours, theirs, strict=True)
    assert [call for call, *row in rows if not agree(*row)] == []
    print(f"\n{family}: {len(set(program.calls))} functions agree")
