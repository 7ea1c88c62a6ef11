"""What `torch.compile` traces in place of a direct call, which it cannot see into."""

import itertools
import sys
import weakref
from typing import Any

_numbers = itertools.count()
# A graph holds only plain constants, so it names a kernel by its key here. A number could
# become symbolic.
kernels: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def enrol(kernel: Any) -> None:
    """Also keeps the parameters' names, since listing them takes longer than a launch."""
    parameters = kernel.parameters
    kernel._key = str(next(_numbers))
    kernel._names = tuple(p.name for p in parameters)
    kernel._required = tuple(p.name for p in parameters if not p.has_default)
    kernels[kernel._key] = kernel


def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel's `__call__`. Python itself skips it, and calls `_call`; see bindings/module.cpp."""
    if "torch" not in sys.modules:
        return kernel._call(*args, **kwargs)
    import torch

    if not torch.compiler.is_dynamo_compiling():
        return kernel._call(*args, **kwargs)
    from kiln.torch import _call_as_operator

    given = [*args, *(value for value in kwargs.values() if value is not None)]
    missing = [name for name in kernel._required if kwargs.get(name) is None][len(args) :]
    is_plain = all(isinstance(v, (torch.Tensor, int, float, str, torch.dtype)) for v in given)
    # An operator makes its own outputs, and draws no seed.
    if missing or not is_plain or kwargs.get("out") is not None:
        torch._dynamo.graph_break()
        return kernel._call(*args, **kwargs)
    return _call_as_operator(kernel._key, *args, **kwargs)
