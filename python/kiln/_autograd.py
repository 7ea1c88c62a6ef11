"""Direct calls that PyTorch must record: each joins autograd, or raises if a gradient is asked."""

# PyTorch is optional, so its classes have no types here.
# mypy: disable-error-code="misc"

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from kiln import _gradients, library
from kiln._core import Kernel, LibraryKernel
from kiln._errors import InputError
from kiln._frameworks import Torch, is_tensor

_NUMBERS = {int, float, bool, type(None)}


def is_capturing() -> bool:
    """Whether PyTorch is making a graph of operators, which a direct call would be missing from."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return bool(torch.jit.is_tracing() or proxy or fake)


def call(kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any], adapter: Torch) -> Any:
    """A call with a tensor that needs a gradient, or while PyTorch watches; see pytorch.h."""
    if is_capturing():
        raise InputError(f"{kernel.name}: to trace a kernel, wrap it in kiln.torch.custom_op")
    if torch._C._are_functorch_transforms_active():
        raise InputError(f"{kernel.name} cannot be called under the transforms of torch.func")
    tensors, has_foreign_tensor = _tensors_among((*args, *kwargs.values()))
    is_dual = (forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)
    if forward_ad._current_level >= 0 and any(is_dual):
        raise InputError(f"{kernel.name} has no forward-mode derivative")
    if not needs_gradient(tensors):
        return kernel._launch(*args, **kwargs)
    if _gradients.has_gradient(kernel) and not has_foreign_tensor:
        arguments, out = _by_name(kernel, args, kwargs)
        if arguments.get("seed", 0) is None and ("seed", "int", False) in kernel.parameters:
            arguments["seed"] = adapter.seed(tensors[0], kernel.name)
        # A backward kernel knows nothing of writes to an input.
        if isinstance(kernel, LibraryKernel) or not kernel._written(**arguments):
            return _with_gradient(kernel, arguments, out)
    written = kernel._written(*args, **kwargs)
    return without_gradient(kernel.name, lambda: kernel._launch(*args, **kwargs), tensors, written)


def _tensors_among(values: Sequence[Any]) -> tuple[list[Any], bool]:
    """PyTorch's, and whether there is any of another framework."""
    tensors, has_foreign = [], False
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list)):
            inner = _tensors_among(value)
            tensors, has_foreign = tensors + inner[0], has_foreign or inner[1]
        elif type(value) not in _NUMBERS:
            has_foreign = has_foreign or is_tensor(value)
    return tensors, has_foreign


def needs_gradient(tensors: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def without_gradient(
    name: str, launch: Callable[[], Any], tensors: Sequence[Any], written: Sequence[Any]
) -> Any:
    """Launches, and gives all that was written or made a history that raises in backward."""
    _check_writes(name, written)
    with torch.no_grad():
        results = launch()
    changed = {id(tensor): tensor for tensor in (*written, *_as_tuple(results))}
    _check_writes(name, list(changed.values()))
    for tensor in changed.values():
        if tensor.is_floating_point():
            NoBackward.apply(tensor, name, *(other for other in tensors if other is not tensor))
    return results


class NoBackward(torch.autograd.Function):
    """One for each tensor, since a function that changes a view may have just one result."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, name: str, *others: Any) -> Any:
        ctx.kernel_name = name
        ctx.types = [(tensor.shape, tensor.dtype), None, *((x.shape, x.dtype) for x in others)]
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        # `torch.compile` traces a backward pass that may never run, so the error must be in it.
        refuse = torch.ops.kiln_gradients.refuse if is_capturing() else refuse_gradient
        asked = zip(ctx.types, ctx.needs_input_grad, strict=True)
        return tuple(refuse(ctx.kernel_name, grad, *kind) if on else None for kind, on in asked)


def refuse_gradient(name: str, grad: Any, shape: Sequence[int], dtype: Any) -> Any:
    raise InputError(
        f"{name} has no backward pass; call it under torch.no_grad(), "
        "or give it one with define_backward"
    )


class KernelCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Any:
        kernel, arguments, out = inputs[-1]  # The other inputs are for autograd to see.
        results = _as_tuple(kernel._launch(**(arguments | {"out": out} if out else arguments)))
        _gradients.save(ctx, kernel, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        # These are direct calls too, so a second derivative is right or raises.
        return _gradients.differentiate(ctx, library, ctx.kernel.backward, grads)


def _with_gradient(kernel: Kernel, arguments: dict[str, Any], out: Any) -> Any:
    targets = _as_tuple(out)
    _check_writes(kernel.name, targets)
    # A tensor with no history of its own takes the call's. Any other is left to `copy_`.
    places = [t if _is_blank(t, arguments) else torch.empty_like(t) for t in targets]
    hides_lse = not kernel.backward and kernel.name == "attention" and not arguments["lse"]
    if hides_lse:  # The backward pass needs it.
        arguments["lse"] = True
        places += [place.new_empty(place.shape[:-1], dtype=torch.float32) for place in places[:1]]
    results = KernelCall.apply(*arguments.values(), (kernel, arguments, places or None))
    for target, place, result in zip(targets, places, results, strict=False):
        if place is not target:
            target.copy_(result)
    if out is not None:
        return out
    return results[0] if hides_lse or len(results) == 1 else results


def _is_blank(target: Any, arguments: dict[str, Any]) -> bool:
    inputs = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    is_input = any(torch._C._is_alias_of(target, tensor) for tensor in inputs)
    return not (target.requires_grad or target._is_view() or is_input)


def _check_writes(name: str, written: Sequence[Any]) -> None:
    for tensor in written:
        if not isinstance(tensor, torch.Tensor):
            raise InputError(
                f"{name}: a {type(tensor).__name__} cannot carry a gradient; detach the inputs"
            )
        base = tensor._base if tensor._is_view() else tensor
        if any(t.is_leaf and t.requires_grad for t in (tensor, base)):
            raise InputError(f"{name} would write a leaf that requires grad; use torch.no_grad()")


def _by_name(
    kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], Any]:
    """Every parameter's argument, with None for a default; and the outputs that were passed."""
    unnamed = [name for name in kernel._required if name not in kwargs]
    arguments = dict.fromkeys(kernel._names)
    arguments.update(zip(unnamed, args, strict=False), **kwargs)
    out = None if "out" in kernel._names else arguments.pop("out", None)
    if len(args) != len(unnamed) or len(arguments) != len(kernel._names):
        kernel.outputs(*args, **kwargs)  # It names the mistake, unless only the seed is missing.
    return arguments, out


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, (tuple, list)) else (value,)
