"""Call Kiln's GPU kernels on PyTorch, JAX and CuPy arrays, or on NumPy arrays in the simulator."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

from kiln import _core
from kiln._core import Kernel, Spec
from kiln._errors import Error, Finding, InputError
from kiln._frameworks import dtype_name
from kiln._measuring import profile, timeline, tune

__all__ = [
    "Error",
    "Finding",
    "InputError",
    "Kernel",
    "Module",
    "Spec",
    "library",
    "load",
    "profile",
    "simulate",
    "spec",
    "timeline",
    "tune",
]
__version__ = _core.version


class Module:
    """Kernels by name: `module.softmax` or `module["softmax"]`. Iterating gives the names."""

    def __init__(self, kernels: list[Kernel]) -> None:
        vars(self).update({kernel.name: kernel for kernel in kernels})

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(f"there is no kernel '{name}'; the module has {list(self)}")

    def __getitem__(self, name: str) -> Kernel:
        kernel: Kernel = vars(self)[name]
        return kernel

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __repr__(self) -> str:
        return f"<kernels {', '.join(self)}>"


def load(path: str | os.PathLike[str]) -> Module:
    """The kernels of a C++ source file, a shared library or a bundle."""
    return Module(_core.load(os.fsencode(path)))


class _RangedSpec(Spec):
    """Has the largest of its sizes, and for each axis with a range, the least."""

    _least: dict[int, int]


def spec(dtype: Any, shape: Sequence[int | range]) -> Spec:
    """Stands for a row-major, aligned tensor in `Kernel.outputs` and `Kernel.prepare`.

    `prepare` covers every size of an extent that is a `range`.
    """
    ranges = {axis: sizes for axis, sizes in enumerate(shape) if isinstance(sizes, range)}
    for sizes in ranges.values():
        if not sizes or sizes.step != 1:
            raise InputError(f"a range of sizes must hold some, in steps of 1, unlike {sizes}")
    largest = [sizes[-1] if isinstance(sizes, range) else sizes for sizes in shape]
    if not ranges:
        return Spec(dtype_name(dtype), largest)
    made = _RangedSpec(dtype_name(dtype), largest)
    made._least = {axis: sizes.start for axis, sizes in ranges.items()}
    return made


def simulate(target: str = "sm_90a", sms: int = 4) -> None:
    """Sets what kind of GPU is simulated for tensors in host memory."""
    _core.simulate(target, sms)


library = Module(_core.library())
