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


def spec(dtype: Any, shape: Sequence[int]) -> Spec:
    """Stands for a row-major, aligned tensor in `Kernel.outputs` and `Kernel.prepare`."""
    return Spec(dtype_name(dtype), shape)


def simulate(target: str = "sm_90a", sms: int = 4) -> None:
    """Sets what kind of GPU is simulated for tensors in host memory."""
    _core.simulate(target, sms)


library = Module(_core.library())
