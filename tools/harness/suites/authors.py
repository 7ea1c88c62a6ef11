"""The cases of `tools/bench authors`, whose kernels are in authors.cpp."""

import functools
import importlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from harness.measure import DEVICE
from harness.suite import Setup, Suite, library


@functools.cache
def kernels() -> Any:
    return importlib.import_module("kiln").load(Path(__file__).with_suffix(".cpp"))


def twins() -> Any:
    return importlib.import_module("harness.peers.triton_authors")


def half(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.float16, device=DEVICE)


def beside_plain(name: str, inputs: list[Any], flops: int, truth: Any, rows: Any) -> Setup:
    plain = functools.partial(kernels()[name.split("_")[0] + "_plain"], *inputs)
    return Setup(name, inputs, {}, flops, {"plain": plain}, lambda y: y[rows].double(), truth)


def matmul(name: str, side: int) -> Setup:
    a, b = half(side + 1, side), half(side, side)
    offsets = torch.arange(0, side, 64, dtype=torch.int32, device=DEVICE)
    return beside_plain(
        name,
        [a, b, offsets],
        2 * side**3,
        lambda: a[:side:61].double() @ b.double(),
        slice(0, side, 61),
    )


def readme(m: int, n: int, k: int) -> Setup:
    a, b = half(m, k).bfloat16(), half(k, n).bfloat16()
    return Setup(
        "readme_matmul",
        [a, b],
        {},
        2 * m * n * k,
        {"matmul": lambda: library("matmul")(a, b)},
        lambda c: c[::61].double(),
        lambda: a[::61].double() @ b.double(),
    )


def attention(name: str, heads: int, length: int) -> Setup:
    inputs = [half(heads, length, 128) for _ in range(3)]

    def truth() -> Any:
        return F.scaled_dot_product_attention(*(x[:1].double() for x in inputs), is_causal=True)

    return beside_plain(name, inputs, 256 * heads * length**2, truth, slice(1))


def row(name: str, rows: int, length: int) -> Setup:
    x = half(rows, length).float()
    setup = beside_plain(name, [x], 0, lambda: x.amax(1).double(), slice(None))
    setup.bytes = x.nbytes
    return setup


def kmeans(points: int, centres: int, size: int) -> Setup:
    x, y = half(points, size), half(centres, size)
    inputs = [x, y, y.float().square().sum(1)]
    distances = torch.cdist(x[::61].double(), y.double())
    return Setup(
        "nearest_centres",
        inputs,
        {},
        2 * points * centres * size,
        {"Triton": lambda: twins().nearest_centres(*inputs)},
        lambda nearest: distances.gather(1, nearest[::61, None].long())[:, 0],
        lambda: distances.amin(1),
        tolerance=1e-5,
    )


def routing(tokens: int, experts: int, k: int) -> Setup:
    logits = torch.randn(tokens, experts, device=DEVICE)
    top = logits.topk(k).values.double()
    return Setup(
        "route",
        [logits],
        {"k": k},
        0,
        {"Triton": lambda: twins().route(logits, k)},
        lambda out: torch.cat([logits.gather(1, out[0].long()), out[1]]).double(),
        lambda: torch.cat([top, top.softmax(1)]),
        logits.nbytes,
        tolerance=1e-5,
    )


LOOPS = ["masked", "leaves_first", "leaves_last"]
OFFSETS = ["shifted", "carried", "divided", "loaded", "sliced"]
OTHERS = ["left_range", "writes_input", "has_ptx", "conditional", "in_role", "queued", "drawn"]
WARPS = [f"warps{count}" for count in (2, 4, 6, 12, 16)]
PRODUCTS = [(side, side, side) for side in (2048, 4096, 8192)]
PRODUCTS += [(8192, 8192, 512), (4096, 14336, 4096), (4096, 4096, 14336), (5000, 3000, 4104)]
CASES = {
    "readme": [f"m={m} n={n} k={k}" for m, n, k in PRODUCTS],
    **{f"matmul_{name}": ["side=4096"] for name in LOOPS + OFFSETS + OTHERS + WARPS},
    **{
        f"attention_{name}": ["heads=32 length=4096"]
        for name in [*LOOPS, "two_loops", "conditional", "in_role"]
    },
    "row_prefetched": ["rows=256 length=262144", "rows=16384 length=8192"],
    "kmeans": ["points=262144 centres=1024 size=128", "points=1000000 centres=250 size=64"],
    "routing": ["tokens=65536 experts=256 k=8", "tokens=100000 experts=64 k=4"],
}
SPELLED: dict[str, Any] = {"matmul": matmul, "attention": attention, "row": row}

SUITE = Suite(
    {
        **{
            name: functools.partial(SPELLED[name.split("_")[0]], name)
            for name in CASES
            if "_" in name
        },
        "readme": readme,
        "kmeans": kmeans,
        "routing": routing,
    },
    lambda kind: [f"{kind} {case}" for case in CASES[kind]],
    lambda name: kernels()[name],
)
