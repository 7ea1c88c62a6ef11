"""Cases as `kiln bench` spells them: a kernel's name, descriptions of tensors, and settings."""

import ast
import functools
import importlib
import re
import subprocess
from collections.abc import Callable
from typing import Any

import torch

from harness import BUILD
from harness.measure import DEVICE, Run, as_tuple
from harness.peers import cute_dsl, pytorch
from harness.suite import Setup, Suite

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i32": torch.int32,
    "i64": torch.int64,
}
DESCRIPTION = re.compile(rf"({'|'.join(DTYPES)})\[([\d,]*)\](T?)")


def settings_in(words: list[str]) -> dict[str, Any]:
    pairs = (word.split("=", 1) for word in words if "=" in word)
    return {key: DTYPES.get(text) or ast.literal_eval(text.capitalize()) for key, text in pairs}


def inputs_in(words: list[str]) -> list[Any]:
    """Normal floats, and integers that are valid indices on any axis of the floats."""
    described = [_parse_description(word) for word in words if "=" not in word]
    extents = [n for dtype, shape, _ in described if dtype.is_floating_point for n in shape]
    tensors = []
    for dtype, shape, transposed in described:
        stored = [*shape[:-2], *shape[:-3:-1]] if transposed else shape
        tensor = torch.empty(stored, dtype=dtype, device=DEVICE)
        if dtype.is_floating_point:
            tensor.normal_()
        else:
            tensor.random_(min(extents, default=100))
        tensors.append(tensor.mT if transposed else tensor)
    return tensors


def _parse_description(word: str) -> tuple[Any, list[int], bool]:
    match = DESCRIPTION.fullmatch(word)
    if not match:
        raise ValueError(f"'{word}' is not a description such as bf16[64,128]")
    return DTYPES[match[1]], [int(n) for n in match[2].split(",") if n], bool(match[3])


def on_first_call(make: Callable[[], Run]) -> Run:
    """A peer that compiles or tunes itself must wait for its turn on the GPU."""
    made = functools.cache(make)
    return lambda: made()()


def case(kernel: str, words: list[str]) -> Setup:
    torch.compiler.reset()
    inputs, settings = inputs_in(words), settings_in(words)
    prepare = functools.partial(pytorch.prepare, kernel)
    peers = {
        who: on_first_call(functools.partial(prepare, inputs, settings, compiled=who != "eager"))
        for who in ("eager", "torch.compile")
    }
    peers |= cute_dsl.quack(kernel, inputs, settings)
    if DEVICE == "cuda":
        triton = importlib.import_module("harness.peers.triton_kernels")
        if run := triton.prepare(kernel, inputs, settings):
            peers["triton"] = run

    def sample(result: Any) -> Any:
        # Peers draw other random numbers, and order ties in other ways.
        if kernel == "dropout":
            return (result != 0).float().mean()
        parts = as_tuple(result)[: 1 if kernel == "top_k" else None]
        return torch.cat([part.flatten()[:: 1 + part.numel() // 999_983].float() for part in parts])

    def truth() -> Any:
        wide = [x.float() if x.is_floating_point() and x.itemsize < 4 else x for x in inputs]
        return sample(prepare(wide, settings, compiled=False)())

    is_narrow = inputs[-1].itemsize < 4 or inputs[0].itemsize < 4 or kernel in ("cast", "dropout")
    setup = Setup(kernel, inputs, settings, 0, peers, sample, truth)
    setup.tolerance = 1e-2 if is_narrow else 1e-4
    setup.rotation = (
        min(200_000_000 // (sum(x.nbytes for x in inputs) + 1), 63 * (DEVICE == "cuda")) + 1
    )
    return setup


def standard_cases(kernel: str) -> list[str]:
    command = [str(BUILD / "bin/kiln"), "bench", "--list", kernel]
    return [
        line for line in subprocess.check_output(command, text=True).splitlines() if "[" in line
    ]


KERNELS = [
    *pytorch.FUNCTIONS,
    *(f"{name}_backward" for name in ("cross_entropy", "layer_norm", "rms_norm")),
]
SUITE = Suite(
    {kernel: functools.partial(case, kernel) for kernel in KERNELS},
    standard_cases,
    parse=lambda words: {"words": words},
    at_once=1,
)
