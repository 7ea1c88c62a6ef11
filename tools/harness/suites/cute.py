"""The cases of `tools/bench cute`: examples/cute/, beside the twins in cute_twins.cu."""

import argparse
import ctypes
import functools
import importlib
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from harness import ROOT
from harness.measure import DEVICE, Run, device_name
from harness.results import Results
from harness.suite import Setup, Suite, run, with_options

EXAMPLES = ROOT / "examples/cute"
KERNELS = {"add": "vector_add", "sgemm": "sgemm", "hgemm": "hgemm", "hopper": "hopper_gemm"}


@functools.cache
def kernel(example: str) -> Any:
    return importlib.import_module("kiln").load(EXAMPLES / f"{example}.cpp")[KERNELS[example]]


@functools.cache
def twin(example: str) -> ctypes.CDLL:
    headers = Path(os.environ["CUTLASS_PATH"], "include")
    options = ["-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{headers}"]
    shared = ["-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"]
    source = ROOT / "tools/harness/peers/cute_twins.cu"
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/twin.so"
        subprocess.check_call(
            ["nvcc", *options, *shared, f"-DTWIN_{example}", source, "-o", library]
        )
        return ctypes.CDLL(library)


def run_twin(example: str, a: Any, b: Any) -> Any:
    c = a.new_empty(len(a), len(b))
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, c)]
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if status := twin(example).multiply(*pointers, len(a), len(b), a.shape[1], stream):
        raise RuntimeError(f"CUDA error {status}")
    return c


def product(example: str, m: int, n: int, k: int) -> Setup:
    a, b = (
        torch.randn(k, rows, device=DEVICE).T
        if example == "sgemm"
        else torch.randn(rows, k, dtype=torch.float16, device=DEVICE)
        for rows in (m, n)
    )
    twin(example)  # Built now, and not while other processes are timed.
    return Setup(
        example,
        [a, b],
        {},
        2 * m * n * k,
        {"CuTe": functools.partial(run_twin, example, a, b)},
        lambda c: c[::61].double(),
        lambda: a[::61].double() @ b.double().T,
        tolerance=1e-3,
    )


def add(rows: int, columns: int) -> Setup:
    x, y = (torch.randn(rows, columns, device=DEVICE) for _ in range(2))
    copy = importlib.import_module("kiln").library["copy"]
    return Setup(
        "add",
        [x, y],
        {},
        0,
        {"copy": lambda: copy(x)},
        lambda z: z[::61].double(),
        lambda: x[::61].double() + y[::61].double(),
        3 * x.nbytes,
        {"copy": 2 / 3},
        tolerance=1e-6,
    )


def source_to_result(example: str, results: Results) -> None:
    """In a running process with empty caches, for Kiln and then for nvcc."""
    order = (1, 0) if example == "sgemm" else (0, 1)
    dtype = torch.float32 if example == "sgemm" else torch.float16
    a = torch.randn(1024, 1024, dtype=dtype, device=DEVICE).permute(order)
    seconds = []
    runs: list[Run] = [lambda: kernel(example)(a, a), lambda: run_twin(example, a, a)]
    for each in runs:
        start = time.perf_counter()
        each().cpu()
        seconds.append(time.perf_counter() - start)
    results.add(f"from source to result, {example}", seconds[0], "CuTe and nvcc", seconds[1])


PRODUCTS = ["m=4096 n=4096 k=4096", "m=5120 n=2560 k=1536", "m=2048 n=8192 k=8192"]
CASES = {
    "add": ["rows=8192 columns=8192", "rows=20000 columns=3000"],
    **dict.fromkeys(["sgemm", "hgemm", "hopper"], PRODUCTS),
}

SUITE = Suite(
    {name: add if name == "add" else functools.partial(product, name) for name in CASES},
    lambda kind: [f"{kind} {case}" for case in CASES[kind]],
    kernel,
)


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--latency", action="store_true", help="time from source to result")
    request = with_options(parser, SUITE).parse_args(words)
    if "CUTLASS_PATH" not in os.environ:
        parser.error("set CUTLASS_PATH to a checkout of CUTLASS")
    if not request.latency:
        return run(SUITE, request)
    results = Results(request.json, device_name())
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        for example in request.kinds or ("sgemm", "hgemm", "hopper"):
            source_to_result(example, results)
    return 0
