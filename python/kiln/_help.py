"""Gives `help` and `inspect` the library's signatures and texts, from its type stub."""

import ast
import functools
import inspect
from pathlib import Path
from typing import Any

from kiln import _core


@functools.cache
def _declarations() -> dict[str, ast.FunctionDef]:
    stub = ast.parse(Path(__file__).with_name("_library.pyi").read_bytes())
    return {node.name: node for node in ast.walk(stub) if isinstance(node, ast.FunctionDef)}


def _signature(kernel: Any) -> inspect.Signature:
    declared, make = _declarations()[kernel.name].args, inspect.Parameter
    names = [each.arg for each in declared.args[1:]]
    defaults = [make.empty] * (len(names) - len(declared.defaults)) + [...] * len(declared.defaults)
    first = [
        make(n, make.POSITIONAL_OR_KEYWORD, default=d) for n, d in zip(names, defaults, strict=True)
    ]
    named = [
        make(each.arg, make.KEYWORD_ONLY, default=ast.literal_eval(default))
        for each, default in zip(declared.kwonlyargs, declared.kw_defaults, strict=True)
        if default
    ]
    return inspect.Signature(first + named)


def _text(kernel: Any) -> str:
    return f"{kernel.name}{_signature(kernel)}\n\n{ast.get_docstring(_declarations()[kernel.name])}"


def install() -> None:
    """The stub is read only when someone asks, which keeps the import quick."""
    for name, getter in (("__doc__", _text), ("__signature__", _signature)):
        setattr(_core.LibraryKernel, name, property(getter))
