"""Measures in a fresh process, and prints JSON: `MODE SIDE NAME...`, for latency.py."""

import functools
import importlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.peers import triton_attention

Action = Callable[[], object]
# Each kernel's tensors, with its output: how many, and their shape.
CASES = {
    "copy": (2, (1, 1024)),
    "add": (3, (1, 1024)),
    "softmax": (2, (4096, 1024)),
    "matmul": (3, (2048, 2048)),
}


def kiln_actions(name: str, tensors: list[Any]) -> tuple[Action, Action]:
    import kiln

    kernel, inputs, out = kiln.library[name], tensors[:-1], tensors[-1]
    return functools.partial(kernel.prepare, *inputs), functools.partial(kernel, *inputs, out=out)


def triton_actions(name: str, tensors: list[Any]) -> tuple[Action, Action]:
    from harness.peers.triton_latency import bind

    kernel, grid, arguments, options = bind(name, tensors)
    compile_only = functools.partial(kernel.warmup, *arguments, grid=grid, **options)
    return compile_only, functools.partial(kernel[grid], *arguments, **options)


def actions(side: str, name: str) -> tuple[Action, Action]:
    """What compiles the kernel, and what calls it."""
    count, shape = CASES[name]
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for _ in range(count)]
    return (kiln_actions if side == "kiln" else triton_actions)(name, tensors)


def seconds_for(action: Action, runs: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(runs):
        action()
    return (time.perf_counter() - start) / runs


def first_use(mode: str, side: str, names: list[str]) -> dict[str, float]:
    actions(side, "copy")[1]()  # Pays for what a process does only once.
    results = {}
    for name in names:
        compile_only, call = actions(side, name)
        results[name] = seconds_for(compile_only if mode == "compile" else call)
        call()
    return results


def launches(name: str) -> list[float]:
    calls = [actions(side, name)[1] for side in ("kiln", "triton")]
    rounds = [[seconds_for(call, 100) for call in calls] for _ in range(41)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def attention() -> dict[str, list[float]]:
    """From empty caches to a loaded kernel, for one configuration."""
    for side in ("kiln", "triton"):
        actions(side, "copy")[1]()
    kernel, results = importlib.import_module("kiln").library["attention_plain"], {}
    for size, causal in itertools.product((128, 64), (False, True)):
        x = torch.randn(2, 2, 1024, size, device="cuda", dtype=torch.bfloat16)
        ours = functools.partial(kernel.prepare, x, x, x, causal=causal)
        configuration = triton_attention.CONFIGURATIONS[0]
        theirs = functools.partial(triton_attention.compile_for, size, causal, configuration)
        results[f"size={size} causal={causal:d}"] = [seconds_for(ours), seconds_for(theirs)]
    return results


def edits(repeats: int) -> list[float]:
    """Each side's attention gets another scale, and is then built and called."""
    kiln, x = importlib.import_module("kiln"), torch.randn(8, 1024, 128, device="cuda").bfloat16()
    source = Path(__file__).with_name("edited.cpp").read_text()
    twin = Path(triton_attention.__file__).read_text()

    def ours(edit: int) -> None:
        Path("k.cpp").write_text(source.replace("std::sqrt(size)", f"std::sqrt(size + {edit})"))
        kiln.load("k.cpp").attention(x, x, x).cpu()

    def theirs(edit: int) -> None:
        Path(f"k{edit}.py").write_text(
            twin.replace("SIZE**-0.5", f"(SIZE + {edit})**-0.5").replace(
                "autotune(CONFIGURATIONS", "autotune(CONFIGURATIONS[:1]"
            )
        )
        importlib.invalidate_caches()
        importlib.import_module(f"k{edit}").attention(x[None], x[None], x[None], True).cpu()

    rounds = [
        [seconds_for(functools.partial(side, edit)) for side in (ours, theirs)]
        for edit in range(2 + repeats)
    ]
    # The first is no edit, and the second precompiles Kiln's header, once for all processes.
    return [statistics.median(times) for times in zip(*rounds[2:], strict=True)]


if __name__ == "__main__":
    mode, side, *names = sys.argv[1:]
    if mode == "launch":
        print(json.dumps({name: launches(name) for name in names}))
    elif mode == "card":
        print(json.dumps(torch.cuda.get_device_name()))
    elif mode == "attention":
        print(json.dumps(attention()))
    elif mode == "edit":
        print(json.dumps(edits(int(names[0]))))
    else:
        print(json.dumps(first_use(mode, side, names)))
