"""Call Kiln's GPU kernels on PyTorch, JAX and CuPy arrays, or on NumPy arrays in the simulator."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

from kiln import _core, _help
from kiln._core import Kernel, Spec
from kiln._errors import Error, Finding, InputError
from kiln._frameworks import dtype_name
from kiln._measuring import profile, timeline, tune
from kiln._module import Module

if TYPE_CHECKING:
    from kiln._library import Library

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


def load(path: str | os.PathLike[str] | None = None, *, source: str | None = None) -> Module:
    """The kernels of a C++ source file, a shared library or a bundle.

    A C++ file's text may be given as `source`, or in place of the path if it has several lines.
    """
    if path is None and source is not None:
        return Module(_core.load_source(source))
    if path is None or source is not None:
        raise InputError("load takes either a path or source=")
    if isinstance(path, str) and "\n" in path:
        return load(source=path)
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


library = cast("Library", Module(_core.library()))
_help.install()
