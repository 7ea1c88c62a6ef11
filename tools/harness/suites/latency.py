"""Times what a program waits for on the host, beside Triton and the bare driver. It needs a GPU."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import BUILD, ROOT
from harness.results import Results

HERE = Path(__file__).resolve().parent
KERNELS = ["add", "softmax", "matmul"]

KILN_SOURCE = """
#include <kiln/kiln.h>
using namespace kiln;
const Kernel scale = define("scale", [](Tensor x) {
  Tensor y = output({x.dim(0)}, x.dtype());
  launch({.grid = cdiv(x.dim(0), 1024)}, [&] {
    store(y.tile({1024}, {block()}), load(x.tile({1024}, {block()})) * FACTOR);
  });
  return y;
}, {"x"});
"""
TRITON_SOURCE = """
import numpy as np, torch, triton, triton.language as tl
@triton.jit
def scale(x, y, count):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + i, tl.load(x + i, i < count) * FACTOR, i < count)
x = torch.from_numpy(np.load("x.npy")).cuda()
y = torch.empty_like(x)
scale[(triton.cdiv(len(x), 1024),)](x, y, len(x))
np.save("y.npy", y.cpu().numpy())
"""


def run(folder: Path, *command: Any, **more: str) -> str:
    """Runs in `folder`, which holds both sides' caches."""
    folder.mkdir(exist_ok=True)
    caches = {"KILN_CACHE_DIR": str(folder / "kiln"), "TRITON_CACHE_DIR": str(folder / "triton")}
    path = os.pathsep.join(
        filter(None, [os.getenv("PYTHONPATH"), f"{BUILD}/python", f"{ROOT}/tools"])
    )
    environment = {**os.environ, **caches, "PYTHONPATH": path, **more}
    return subprocess.check_output([*map(str, command)], cwd=folder, env=environment, text=True)


def probe(folder: Path, *words: str, **more: str) -> Any:
    return json.loads(
        run(folder, sys.executable, "-m", "harness.suites.latency_probe", *words, **more)
    )


def launches(root: Path, _: int, results: Results) -> None:
    for line in run(root, BUILD / "bin/launch-latency").splitlines():
        name, maps, ours, first, bare = line.split()
        title = f"launch from C++, {name}, {maps} tensor maps"
        results.add(title, float(ours) / 1e6, "the driver", float(bare) / 1e6)
        results.add(f"{title}, a new output", float(first) / 1e6, "the driver", float(bare) / 1e6)
    for name, (ours, theirs) in probe(root, "launch", "both", "add", "matmul").items():
        results.add(f"launch from Python, {name}", ours, "Triton", theirs)


def compilation(root: Path, repeats: int, results: Results) -> None:
    sides = ("kiln", "triton")
    for mode, title in (("compile", "cold JIT"), ("call", "first call, warm disk cache")):
        with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
            jobs = {
                side: [
                    pool.submit(probe, root / f"{side}{n}", mode, side, *KERNELS)
                    for n in range(repeats)
                ]
                for side in sides
            }
        for name in KERNELS:
            ours, theirs = (statistics.median(j.result()[name] for j in jobs[s]) for s in sides)
            results.add(f"{title}, {name}", ours, "Triton", theirs)


def stages(root: Path, _: int, results: Results) -> None:
    probe(root / "stages", "compile", "kiln", *KERNELS, KILN_DUMP="dump")
    for name in KERNELS:
        lines = (root / f"stages/dump/{name}.0/times.txt").read_text().splitlines()
        *passes, dialect, ptx, cubin = (float(line.split()[0]) for line in lines)
        print(
            f"stages of {name}, in ms: Kiln's passes {sum(passes):.1f},",
            f"to LLVM's dialect {dialect:.1f}, LLVM {ptx:.1f}, the assembler {cubin:.1f}",
        )


def edits(root: Path, repeats: int, results: Results) -> None:
    import numpy as np

    x = np.arange(5000, dtype=np.float32)
    np.save(root / "x.npy", x)
    kiln_run = [f"{BUILD}/bin/kiln", "run", "--device", "gpu", "scale", "x.npy", "-o", "y.npy"]
    medians = []
    for file, source, command in [
        ("scale.cpp", KILN_SOURCE, [*kiln_run, "--load"]),
        ("scale.py", TRITON_SOURCE, [sys.executable]),
    ]:
        times = []
        for factor in range(2, 3 + repeats):
            (root / file).write_text(source.replace("FACTOR", str(factor)))
            start = time.perf_counter()
            run(root, *command, file)
            times.append(time.perf_counter() - start)
            if not np.array_equal(np.load(root / "y.npy"), factor * x):
                sys.exit(f"error: {file} gave a wrong result")
        medians.append(statistics.median(times[1:]))  # The first is no edit.
    results.add("from saving a file to its result", medians[0], "a Triton script", medians[1])


def notebook(root: Path, repeats: int, results: Results) -> None:
    ours, theirs = probe(root / "notebook", "edit", "both", str(repeats))
    results.add("in a running process, from an edit to its result", ours, "Triton", theirs)


def attention(root: Path, _: int, results: Results) -> None:
    for name, (ours, theirs) in probe(root / "attention", "attention", "both").items():
        results.add(f"cold JIT, plain attention, {name}", ours, "Triton", theirs)


def growth(root: Path, _: int, results: Results) -> None:
    """Ten times as long a kernel should take about ten times as long to compile. Needs no GPU."""
    source = HERE / "authors.cpp"
    command = [BUILD / "bin/kiln", "compile", "unrolled", "f16[16384,128]", "--load", source]
    for title, products, short in (("loads and stores", "false", 100), ("products", "true", 20)):
        times = []
        for count in (1, short, 10 * short):  # The first builds the source.
            start = time.perf_counter()
            run(root, *command, f"count={count}", f"products={products}", "--target", "sm_90a")
            times.append(time.perf_counter() - start)
        results.add(f"{10 * short} unrolled {title}", times[2], f"{short} of them", times[1])


def cutlass(root: Path, _: int, results: Results) -> None:
    """From a GEMM's source to its cubin, with nothing cached."""
    if "CUTLASS_PATH" not in os.environ:
        print("CUTLASS is left out, since CUTLASS_PATH is not set")
        return
    headers = Path(os.environ["CUTLASS_PATH"], "include").resolve()
    source, operand = ROOT / "examples/tutorial/6_schedule.cpp", "bf16[4096,4096]"
    kiln_compile = [BUILD / "bin/kiln", "compile", "matmul", operand, operand, "--load", source]
    nvcc = ["nvcc", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{headers}"]
    times = []
    for command in (
        [*kiln_compile, "--target", "sm_90a", "--emit", "cubin"],
        [
            *nvcc,
            "-gencode=arch=compute_90a,code=sm_90a",
            "-cubin",
            HERE.parent / "peers/cutlass_gemm.cu",
        ],
    ):
        start = time.perf_counter()
        run(root / "gemm", *command, "-o", "gemm.cubin")
        times.append(time.perf_counter() - start)
    results.add("from a GEMM's source to its cubin", times[0], "CUTLASS", times[1])


def main(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parts = {
        part.__name__: part
        for part in (launches, compilation, attention, stages, edits, notebook, growth, cutlass)
    }
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    request = parser.parse_args(words)
    card = "host" if request.only == ["growth"] else probe(ROOT, "card", "both")
    results = Results(request.json, card)
    with tempfile.TemporaryDirectory() as root:
        for name in request.only or parts:
            parts[name](Path(root), request.repeats, results)
