"""Calls on JAX arrays, as XLA custom calls."""

import functools
import hashlib
import threading
from pathlib import Path
from typing import Any

import jax
import numpy
from jax.custom_derivatives import SymbolicZero

from kiln import _core
from kiln._core import Kernel, Spec
from kiln._errors import InputError
from kiln._frameworks import HOST, Masked, Numpy, dtype_name, no_seed, numpy_dtype
from kiln._plans import Plan

lock = threading.Lock()
kernel_of_token: dict[int, Kernel] = {}


@functools.cache
def register_handlers() -> None:
    source = str(Path(__file__).with_name("xla_handler.cpp"))
    cpu, cuda = _core.build_xla_handlers(source, jax.ffi.include_dir())
    jax.ffi.register_ffi_target("kiln", cpu, platform="cpu")
    jax.ffi.register_ffi_target("kiln", cuda, platform="CUDA")


def token_for(kernel: Kernel, arguments: dict[str, Any]) -> int:
    """The same from run to run, so that JAX's compilation cache hits."""
    text = f"{kernel.name}{arguments}".encode()
    token = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")
    while kernel_of_token.setdefault(token, kernel) is not kernel:
        token += 1
    return token


@functools.cache
def trace(kernel: Kernel, device: int, described: tuple[tuple[str, Any, str], ...]) -> Any:
    arguments = {
        name: Spec(value[0], value[1], device=device) if isinstance(value, tuple) else value
        for name, value, _ in described
    }
    if written := Plan(*kernel._plan(**arguments)).written:
        raise InputError(f"{kernel.name} writes '{written[0]}', but JAX's arrays are immutable")
    outputs = kernel.outputs(**arguments)
    results = [jax.ShapeDtypeStruct(out.shape, numpy_dtype(out.dtype)) for out in outputs]
    for result in results:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise InputError(f"{kernel.name} gives {result.dtype}, which needs jax_enable_x64")
    with lock:
        register_handlers()
        token = token_for(kernel, arguments)
    workspace = _core.remember_xla_call(kernel, token, **arguments)
    results.append(jax.ShapeDtypeStruct((workspace,), "uint8"))
    custom_call = jax.ffi.ffi_call("kiln", results, vmap_method="sequential")
    launch = jax.jit(functools.partial(custom_call, token=numpy_dtype("i64").type(token)))

    def function(*arrays: Any) -> tuple[Any, ...]:
        return tuple(launch(*arrays)[:-1])

    return with_gradient(function, kernel, arguments) if kernel.backward else function


def with_gradient(function: Any, kernel: Kernel, arguments: dict[str, Any]) -> Any:
    """`function` takes an array for each `Spec` among the arguments."""
    pairing, backward_kernel = kernel._pairing, kernel.backward
    assert pairing and backward_kernel
    specs = {name: value for name, value in arguments.items() if isinstance(value, Spec)}

    def forward(*primals: Any) -> Any:
        arrays = {name: primal.value for name, primal in zip(specs, primals, strict=True)}
        results = function(*arrays.values())
        kept = pairing.kept(arrays, results)
        # What is wanted must stay known while tracing, as a dictionary's keys do.
        wanted = {name: () for name, p in zip(specs, primals, strict=True) if p.perturbed}
        return results, ({name: a for name, a in kept.items() if a is not None}, wanted)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        arrays, wanted = saved
        floats = {
            name for name in wanted if specs[name].dtype[0] in "fe" or specs[name].dtype == "bf16"
        }
        if missing := floats - set(pairing.gradients):
            raise InputError(f"{kernel.name} has no gradient for '{min(missing)}'")
        outputs = kernel.outputs(**arguments)
        is_zero = [isinstance(c, SymbolicZero) or c.dtype == jax.dtypes.float0 for c in cotangents]
        found = pairing.call(
            lambda **named: call(backward_kernel, (), named),
            pairing.kept(arguments, ()) | arrays,
            [None if zero else c for c, zero in zip(cotangents, is_zero, strict=True)],
            lambda k: jax.numpy.zeros(outputs[k].shape, numpy_dtype(outputs[k].dtype)),
            floats,
        )
        return tuple(
            found[name].astype(numpy_dtype(spec.dtype)) if name in found else None
            for name, spec in specs.items()
        )

    differentiable = jax.custom_vjp(function)
    differentiable.defvjp(forward, backward, symbolic_zeros=True)
    return differentiable


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    positional, unused = iter(args), dict(kwargs)
    described: list[tuple[str, Any, str]] = []
    arrays = []
    # The order of the buffers: those without a default come first.
    for name, kind, has_default in sorted(kernel.parameters, key=lambda p: p.has_default):
        value = unused.pop(name, None) if has_default or name in unused else next(positional, None)
        if name == "seed" and value is None and not has_default:
            raise no_seed(kernel.name, "JAX has no global generator to draw one from")
        if kind == "tensor" and hasattr(value, "shape"):
            if isinstance(value, numpy.ma.MaskedArray):
                Masked().export(value, 0)  # It refuses one that hides an element.
            arrays.append(Numpy().stand_in(jax.numpy.asarray(value), kernel.name, name))
            value = (dtype_name(arrays[-1].dtype), arrays[-1].shape)
        elif isinstance(value, jax.Array):
            raise InputError(f"{kernel.name}: '{name}' must be a Python number under JAX")
        # With its text, since 0.0 == -0.0.
        described.append((name, value, repr(value)))
    if unused.pop("out", None) is not None:
        raise InputError(f"{kernel.name}: JAX's arrays are immutable, so there is no out=")
    described += [(name, None, "") for name in unused]  # For the runtime to refuse.

    device = 0 if jax.default_backend() == "gpu" else HOST
    outputs = trace(kernel, device, tuple(described))(*arrays)
    return outputs[0] if len(outputs) == 1 else outputs
