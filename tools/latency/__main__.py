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

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build"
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
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), f"{BUILD}/python"]))
    environment = {**os.environ, **caches, "PYTHONPATH": path, **more}
    return subprocess.check_output([*map(str, command)], cwd=folder, env=environment, text=True)


def probe(folder: Path, *words: str, **more: str) -> Any:
    return json.loads(run(folder, sys.executable, HERE / "probe.py", *words, **more))


def show(title: str, ours: float, theirs: float, unit: str, peer: str = "Triton") -> float:
    print(f"{title:<44}{ours:9.2f} {unit}  {peer} {theirs:9.2f} {unit}  {ours / theirs:.2f}x")
    return ours / theirs


def launches(root: Path, _: int) -> None:
    for line in run(root, BUILD / "bin/launch-latency").splitlines():
        name, maps, ours, first, bare = line.split()
        title = f"launch from C++, {name}, {maps} tensor maps"
        show(title, float(ours), float(bare), "us", "driver")
        show("  with an output at a new address", float(first), float(bare), "us", "driver")
    for name, (ours, theirs) in probe(root, "launch", "both", "add", "matmul").items():
        show(f"launch from Python, {name}", ours * 1e6, theirs * 1e6, "us")


def compilation(root: Path, repeats: int) -> None:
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
        ratios = []
        for name in KERNELS:
            ours, theirs = (statistics.median(j.result()[name] for j in jobs[s]) for s in sides)
            ratios.append(show(f"{title}, {name}", ours * 1e3, theirs * 1e3, "ms"))
        print(f"{title}, geometric mean: {statistics.geometric_mean(ratios):.2f}x")


def stages(root: Path, _: int) -> None:
    probe(root / "stages", "compile", "kiln", *KERNELS, KILN_DUMP="dump")
    for name in KERNELS:
        lines = (root / f"stages/dump/{name}.0/times.txt").read_text().splitlines()
        *passes, dialect, ptx, cubin = (float(line.split()[0]) for line in lines)
        print(
            f"stages of {name}, in ms: Kiln's passes {sum(passes):.1f},",
            f"to LLVM's dialect {dialect:.1f}, LLVM {ptx:.1f}, the assembler {cubin:.1f}",
        )


def edits(root: Path, repeats: int) -> None:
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
    show("from saving a file to its result", medians[0], medians[1], "s ")


def growth(root: Path, _: int) -> None:
    """Ten times as long a kernel should take about ten times as long to compile. Needs no GPU."""
    source = HERE.parent / "peers/authors.cpp"
    command = [BUILD / "bin/kiln", "compile", "unrolled", "f16[16384,128]", "--load", source]
    for title, products, short in (("loads and stores", "false", 100), ("products", "true", 20)):
        times = []
        for count in (1, short, 10 * short):  # The first builds the source.
            start = time.perf_counter()
            run(root, *command, f"count={count}", f"products={products}", "--target", "sm_90a")
            times.append(time.perf_counter() - start)
        show(f"{10 * short} unrolled {title}", times[2], times[1], "s ", f"{short}:")


def cutlass(root: Path, _: int) -> None:
    """From a GEMM's source to its cubin, with nothing cached."""
    if "CUTLASS_PATH" not in os.environ:
        print("CUTLASS is left out, since CUTLASS_PATH is not set")
        return
    headers = Path(os.environ["CUTLASS_PATH"], "include").resolve()
    source, operand = HERE.parents[1] / "examples/tutorial/6_schedule.cpp", "bf16[4096,4096]"
    kiln_compile = [BUILD / "bin/kiln", "compile", "matmul", operand, operand, "--load", source]
    nvcc = ["nvcc", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr", f"-I{headers}"]
    times = []
    for command in (
        [*kiln_compile, "--target", "sm_90a", "--emit", "cubin"],
        [*nvcc, "-gencode=arch=compute_90a,code=sm_90a", "-cubin", HERE / "cutlass_gemm.cu"],
    ):
        start = time.perf_counter()
        run(root / "gemm", *command, "-o", "gemm.cubin")
        times.append(time.perf_counter() - start)
    show("from a GEMM's source to its cubin", times[0], times[1], "s ", "CUTLASS")


def main() -> None:
    parts = {
        part.__name__: part for part in (launches, compilation, stages, edits, growth, cutlass)
    }
    parser = argparse.ArgumentParser(prog="tools/latency", description=__doc__)
    parser.add_argument("--only", choices=parts, action="append")
    parser.add_argument("--repeats", type=int, default=3)
    request = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for name in request.only or parts:
            parts[name](Path(root), request.repeats)


if __name__ == "__main__":
    try:
        main()
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"error: {error}")
