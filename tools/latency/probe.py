"""Measures in a fresh process, and prints JSON: `probe.py compile|call|launch SIDE NAME...`"""

import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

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
    from triton_side import bind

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


if __name__ == "__main__":
    mode, side, *names = sys.argv[1:]
    if mode == "launch":
        print(json.dumps({name: launches(name) for name in names}))
    else:
        print(json.dumps(first_use(mode, side, names)))
