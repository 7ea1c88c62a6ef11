"""Kernels as PyTorch custom operators, which `torch.compile` traces with no graph break."""

import contextlib
import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from kiln import _autograd, _gradients, _tracing, library
from kiln._core import Kernel, Spec
from kiln._errors import InputError
from kiln._frameworks import HOST, LONG_NAMES, dtype_name, substitute_dtype
from kiln._plans import Expression, Plan

__all__ = ["custom_op"]

_SCHEMA_TYPES = {"tensor": "Tensor", "int": "SymInt", "dtype": "ScalarType"}
_names_in_use: set[str] = set()
_traced_operators: dict[tuple[Kernel, int, tuple[str, ...]], Any] = {}


def custom_op(
    kernel: Kernel,
    *,
    outputs: int | None = None,
    mutates: Sequence[str] = (),
    name: str | None = None,
) -> Any:
    """Registers `torch.ops.kiln.NAME`, and returns what `torch.library.custom_op` does.

    `outputs` is how many tensors the kernel returns, and `mutates` names the inputs that it writes.
    A kernel keeps its gradient, and its backward kernel says how many tensors it returns.
    """
    sources = kernel._pairing.sources if kernel._pairing else []
    if outputs is None:
        outputs = 1 + max((s.number for s in sources if s.kind == "gradient"), default=0)
    if unknown := set(mutates) - {p.name for p in kernel.parameters if p.kind == "tensor"}:
        raise InputError(f"{kernel.name} has no tensor '{min(unknown)}' to mutate")
    parameters = sorted(kernel.parameters, key=lambda parameter: parameter.has_default)

    def by_name(args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        # PyTorch's operators would give a derivative of zero.
        if forward_ad._current_level >= 0:
            raise InputError(f"{kernel.name} has no forward-mode derivative")
        return {p.name: value for p, value in zip(parameters, args, strict=False)} | kwargs

    def returned(results: Any) -> Any:
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != outputs:
            raise InputError(f"{kernel.name}: pass outputs={len(results)} to custom_op")
        return results[0] if outputs == 1 else results or None

    def real(*args: Any, **kwargs: Any) -> Any:
        arguments = by_name(args, kwargs)
        declared = {id(arguments.get(name)) for name in mutates}
        if not declared.issuperset(map(id, kernel._written(**arguments))):
            written = Plan(*kernel._plan(**arguments)).written
            raise InputError(f"{kernel.name}: pass mutates={written} to custom_op")
        return returned(kernel._launch(**arguments))

    def fake(*args: Any, **kwargs: Any) -> Any:
        return returned(_fake_outputs(kernel, by_name(args, kwargs), mutates))

    declared = [
        _SCHEMA_TYPES.get(kind, kind)
        + (f"(m{index}!)" if parameter in mutates else "")
        + (f"? {parameter}=None" if has_default else f" {parameter}")
        for index, (parameter, kind, has_default) in enumerate(parameters)
    ]
    results = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    name = name or _unused_name(kernel.name)
    op = torch.library.custom_op(
        name,
        real,
        mutates_args=mutates,
        schema=f"({', '.join(declared)}) -> {results}",
    )
    op.register_fake(fake)
    names = [parameter.name for parameter in parameters]
    if mutates:
        _refuse_gradients(op, kernel.name, names, mutates)
    elif _gradients.has_gradient(kernel):
        paired = None
        if kernel.backward and kernel._pairing:
            count = len(kernel._pairing.gradients)
            backward_op = custom_op(kernel.backward, outputs=count, name=f"{name}__backward")
            paired = functools.partial(_call_with_dtypes, backward_op)

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            results = output if isinstance(output, tuple | list) else [output]
            _gradients.save(ctx, kernel, dict(zip(names, inputs, strict=True)), results)

        def backward(ctx: Any, *grads: Any) -> Any:
            return _gradients.differentiate(ctx, _Operators(), paired, grads)

        op.register_autograd(backward, setup_context=save)
    return op


def _call_as_operator(key: str, /, *args: Any, **kwargs: Any) -> Any:
    """A direct call in a compiled graph. Its plan says what `custom_op` would have to be told."""
    kernel = _tracing.kernels[key]
    examples = {name: _example(value, kernel.name, name) for name, value in kwargs.items()}
    unnamed = [name for name in kernel._required if name not in kwargs]
    if len(args) > len(unnamed):
        kernel.outputs(*map(_example, args), **examples)  # It names the mistake.
    arguments = dict(zip(unnamed, args, strict=True))
    examples |= {name: _example(value, kernel.name, name) for name, value in arguments.items()}
    plan = Plan(*kernel._plan(**examples))
    outputs, mutates = len(plan.output_shapes), tuple(plan.written)
    if (kernel, outputs, mutates) not in _traced_operators:
        op = custom_op(kernel, outputs=outputs, mutates=mutates)
        if not mutates and not _gradients.has_gradient(kernel):
            _refuse_gradients(op, kernel.name, list(kernel._names), mutates)
        _traced_operators[kernel, outputs, mutates] = op
    given = {name: value for name, value in kwargs.items() if value is not None}
    results = _call_with_dtypes(_traced_operators[kernel, outputs, mutates], **arguments, **given)
    return () if results is None else results


torch.compiler.allow_in_graph(_call_as_operator)


def _call_with_dtypes(op: Any, /, **arguments: Any) -> Any:
    """A dtype may come by its name, which an operator does not take."""
    names = {n: dtype_name(a) for n, a in arguments.items() if isinstance(a, str)}
    return op(**arguments | {n: getattr(torch, LONG_NAMES[name]) for n, name in names.items()})


def _refuse_gradients(op: Any, kernel_name: str, names: list[str], mutates: Sequence[str]) -> None:
    """Gives what the kernel makes or writes a history that raises in the backward pass.

    PyTorch leaves a mutated tensor's history as it was, so gradients would skip the kernel.
    """

    def call(*args: Any) -> Any:
        def launch() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args)

        tensors = {n: a for n, a in zip(names, args, strict=False) if isinstance(a, torch.Tensor)}
        if not _autograd.needs_gradient(list(tensors.values())):
            return launch()
        written = [tensor for name, tensor in tensors.items() if name in mutates]
        return _autograd.without_gradient(kernel_name, launch, list(tensors.values()), written)

    for key in ("AutogradCPU", "AutogradCUDA"):
        op._lib.impl(op._name, call, key)


class _Operators:
    """The library as custom operators, so that `torch.compile` traces the backward passes too."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        # An operator allocates its results, so a rule's wish for their layout is dropped.
        return lambda *args, out=None, **kwargs: _backward_operators[name](*args, **kwargs)


def _unused_name(kernel_name: str) -> str:
    stem = "kiln::" + re.sub(r"\W", "_", kernel_name)
    candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    name = next(name for name in candidates if name not in _names_in_use)
    _names_in_use.add(name)
    return name


def _example(value: Any, kernel: str = "", parameter: str = "") -> Any:
    """What a fake tensor or a symbolic number was traced from. Asking adds no guard."""
    if isinstance(value, torch.SymInt):
        if value.node.hint is None:
            raise InputError("a kernel cannot be compiled for a size that depends on data")
        return int(value.node.hint)
    if isinstance(value, torch.SymFloat):
        return float(value)
    if not isinstance(value, torch.Tensor):
        return value
    shape, strides = ([_example(n) for n in sizes] for sizes in (value.shape, value.stride()))
    offset = _example(value.storage_offset()) * value.element_size()
    dtype = substitute_dtype(value.dtype, kernel, parameter) or dtype_name(value.dtype)
    return Spec(dtype, shape, strides, offset, _ordinal(value.device))


def _ordinal(device: Any) -> int:
    return (device.index or 0) if device.type == "cuda" else HOST


def _fake_outputs(
    kernel: Kernel, arguments: dict[str, Any], mutates: Sequence[str]
) -> tuple[Any, ...]:
    examples = {name: _example(value, kernel.name, name) for name, value in arguments.items()}
    plan = Plan(*kernel._plan(**examples))
    if not set(plan.written) <= set(mutates):
        raise InputError(f"{kernel.name}: pass mutates={plan.written} to custom_op")
    like = next(value for value in arguments.values() if isinstance(value, torch.Tensor))
    known = [arguments.get(parameter.name) for parameter in kernel.parameters]
    # An integer that the plan does not read is a constant of it, as an axis is.
    read = {index for op, index, *_ in plan.expressions if op == "scalar"}
    known = [
        int(value) if isinstance(value, torch.SymInt) and index not in read else value
        for index, value in enumerate(known)
    ]
    evaluator = _SymbolicEvaluator(plan, known)
    for example, extents in zip(kernel.outputs(**examples), plan.output_shapes, strict=True):
        shape = list(example.shape)
        for axis, extent in enumerate(extents):
            try:
                shape[axis] = evaluator.value(extent)
            except _NotSymbolic:
                evaluator.pin_every_size()
        known.append(like.new_empty(shape, dtype=getattr(torch, LONG_NAMES[example.dtype])))
    # The shapes hold wherever this plan serves, so its guards become PyTorch's.
    for guard in plan.guards:
        with contextlib.suppress(_NotSymbolic):
            bool(evaluator.value(guard))
    return tuple(known[len(kernel.parameters) :])


class _NotSymbolic(Exception):
    """An expression reads something other than sizes and integer arguments."""


def _divide(a: Any, b: Any) -> Any:
    if b == 0:
        return 0
    return (-_divide(-a, b)) if a < 0 else (-(a // -b)) if b < 0 else a // b


# A comparison makes PyTorch add a guard, and `int` makes it fix the value.
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "rem": lambda a, b: 0 if b == 0 else a - _divide(a, b) * b,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "equal": lambda a, b: int(bool(a == b)),
    "less": lambda a, b: int(bool(a < b)),
    "bit_and": lambda a, b: int(a) & int(b),
    "bit_or": lambda a, b: int(a) | int(b),
    "bit_xor": lambda a, b: int(a) ^ int(b),
    "shift_left": lambda a, b: a * 2 ** min(int(b), 64),
    "shift_right": lambda a, b: a // 2 ** min(int(b), 63),
}


class _SymbolicEvaluator:
    """Evaluates a plan's expressions on PyTorch's symbolic sizes."""

    def __init__(self, plan: Plan, arguments: list[Any]) -> None:
        self.plan = plan
        self.arguments = arguments
        self.values: dict[int, Any] = {}

    def value(self, index: int) -> Any:
        if index not in self.values:
            self.values[index] = self.compute(Expression(*self.plan.expressions[index]))
        return self.values[index]

    def compute(self, e: Expression) -> Any:
        if e.op == "constant":
            return e.value
        if e.op == "extent":
            return self.arguments[e.a].shape[e.b]
        if e.op == "scalar" and isinstance(self.arguments[e.a], int | torch.SymInt):
            return self.arguments[e.a]
        if e.op == "select":
            return self.value(e.b if self.value(e.a) else e.c)
        if e.op not in _OPERATIONS:
            raise _NotSymbolic
        result = _OPERATIONS[e.op](self.value(e.a), self.value(e.b))
        if not -(2**63) <= _example(result) < 2**63:
            raise _NotSymbolic  # The plan's arithmetic wraps.
        return result

    def pin_every_size(self) -> None:
        for argument in self.arguments:
            for size in argument.shape if isinstance(argument, torch.Tensor) else [argument]:
                if isinstance(size, torch.SymInt):
                    int(size)


# Defined now, since a graph from PyTorch's disk cache calls them without having been traced.
torch.library.custom_op(
    "kiln_gradients::refuse",
    _autograd.refuse_gradient,
    mutates_args=(),
    schema="(str name, Tensor grad, SymInt[] shape, ScalarType dtype) -> Tensor",
).register_fake(lambda name, grad, shape, dtype: grad.new_empty(shape, dtype=dtype))
_backward_operators = {
    name: custom_op(library[name], outputs=outputs, name=f"kiln_gradients::{name}")
    for name, outputs in _gradients.OUTPUTS.items()
    if name in library
}
