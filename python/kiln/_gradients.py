"""Backward passes, for PyTorch.

A kernel that is paired with a backward kernel needs nothing here. The library's others have a rule:
a function with the kernel's name, which gives gradients by parameter name, for autograd to sum over
broadcast axes and cast. Its own parameters name what it needs, and only that is saved:

    kernels   the library, as direct calls or as custom operators
    grad      the gradient of the first output, and `second_grad` that of the second, or None
    result    the first output, and `second_result` the second, or None
    wanted    the names of the parameters whose gradients are asked for
    (others)  the call's arguments, or None where it took the default
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln._core import Kernel, LibraryKernel
from kiln._errors import InputError

Gradients = dict[str, Any]
Rule = Callable[..., Gradients]

# The kernels that rules call, and how many outputs each then has.
OUTPUTS = dict.fromkeys(["dropout", "linear_activation_gradient", "matmul", "transpose"], 1)
OUTPUTS |= {"attention": 2, "attention_backward": 3}

_rules: dict[str, Rule] = {}


def has_gradient(kernel: Kernel) -> bool:
    return bool(kernel.backward) or (isinstance(kernel, LibraryKernel) and kernel.name in _rules)


def save(ctx: Any, kernel: Kernel, arguments: dict[str, Any], results: Sequence[Any]) -> None:
    """`arguments` has every parameter, in the order of the autograd function's inputs."""
    if kernel._pairing:
        kept = kernel._pairing.kept(arguments, results)
        ctx.result_types = [(result.shape, result.dtype, result.device) for result in results]
    else:
        known = arguments | dict(zip(("result", "second_result"), (*results, None), strict=False))
        kept = {name: known[name] for name in _needs(_rules[kernel.name]) if name in known}
    # Asking about None is slow, and most arguments are.
    names = [
        n for n, value in kept.items() if value is not None and isinstance(value, torch.Tensor)
    ]
    ctx.save_for_backward(*map(kept.pop, names))
    ctx.kernel, ctx.parameters, ctx.tensor_names, ctx.numbers = kernel, list(arguments), names, kept
    ctx.set_materialize_grads(False)


def differentiate(ctx: Any, kernels: Any, backward: Any, grads: Sequence[Any]) -> tuple[Any, ...]:
    """The gradient of each of the autograd function's inputs, from what `save` kept.

    `kernels` is the library, and `backward` the paired kernel, as direct calls or as operators.
    """
    if all(grad is None for grad in grads):
        return (None,) * len(ctx.needs_input_grad)
    asked = dict(zip(ctx.parameters, ctx.needs_input_grad, strict=False))
    wanted = {name for name, is_asked in asked.items() if is_asked}
    known = ctx.numbers | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
    if pairing := ctx.kernel._pairing:

        def zeros(number: int) -> Any:
            shape, dtype, device = ctx.result_types[number]
            return torch.zeros(shape, dtype=dtype, device=device)

        if pairing.is_bundled:
            grads = [grad if grad is None else grad.contiguous() for grad in grads]
        found = pairing.call(backward, known, grads, zeros, wanted)
    else:
        rule = _rules[ctx.kernel.name]
        known |= dict(zip(("grad", "second_grad"), (*grads, None), strict=False))
        known |= {"kernels": kernels, "wanted": wanted}
        found = rule(**{name: known[name] for name in _needs(rule)})
    if missing := wanted - set(found):
        raise InputError(f"{ctx.kernel.name} has no gradient for '{min(missing)}' in this call")
    gradients = [found[name] if name in wanted else None for name in asked]
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


@functools.cache
def _needs(rule: Rule) -> tuple[str, ...]:
    return tuple(inspect.signature(rule).parameters)


def _rule(function: Rule) -> Rule:
    _rules[function.__name__] = function
    return function


@_rule
def add(grad: Any) -> Gradients:
    return {"x": grad, "y": grad}


@_rule
def copy(grad: Any) -> Gradients:
    return {"x": grad}


@_rule
def cast(grad: Any) -> Gradients:
    return {"x": grad}


@_rule
def transpose(kernels: Any, grad: Any, axis0: Any, axis1: Any) -> Gradients:
    return {"x": kernels.transpose(grad, axis0=axis0, axis1=axis1)}


@_rule
def dropout(kernels: Any, grad: Any, p: Any, seed: Any) -> Gradients:
    return {"x": kernels.dropout(grad, p=p, seed=seed)}


def _rows(tensor: Any) -> Any:
    return tensor[None].flatten(0, -2)


@_rule
def matmul(kernels: Any, grad: Any, wanted: set[str], a: Any, b: Any, tf32: Any) -> Gradients:
    # A vector is a column on the right, and a row on the left.
    right, grad = (b[:, None], grad[..., None]) if b.dim() == 1 else (b, grad)
    left, grad = (a[None], grad[..., None, :]) if a.dim() == 1 else (a, grad)
    found = {}
    if "a" in wanted:
        found["a"] = kernels.matmul(grad, right.mT, tf32=tf32)
    if "b" in wanted:
        if right.dim() == 2:  # One product then sums over the batch too.
            left, grad = _rows(left), _rows(grad)
        of_right = kernels.matmul(left.mT, grad, tf32=tf32)
        found["b"] = of_right[..., 0] if b.dim() == 1 else of_right
    return found


@_rule
def matmul_plain(kernels: Any, grad: Any, wanted: set[str], a: Any, b: Any) -> Gradients:
    return matmul(kernels, grad, wanted, a, b, None)


@_rule
def linear(
    kernels: Any,
    grad: Any,
    wanted: set[str],
    x: Any,
    weight: Any,
    bias: Any,
    relu: Any,
    gelu: Any,
    swiglu: Any,
) -> Gradients:
    found = {"residual": grad}
    if (relu or gelu or swiglu) and wanted != {"residual"}:
        options = {"bias": bias, "relu": relu, "gelu": gelu, "swiglu": swiglu}
        grad = kernels.linear_activation_gradient(grad, x, weight, **options)
    if "x" in wanted:
        found["x"] = kernels.matmul(_rows(grad), weight).view(x.shape)
    if "weight" in wanted:
        found["weight"] = kernels.matmul(_rows(grad).T, _rows(x))
    return found | {"bias": grad}


@_rule
def attention(
    kernels: Any,
    grad: Any,
    second_grad: Any,
    result: Any,
    second_result: Any,
    q: Any,
    k: Any,
    v: Any,
    causal: Any,
    align_end: Any,
    scale: Any,
    window: Any,
    softcap: Any,
    alibi: Any,
    sinks: Any,
    query_starts: Any,
    key_starts: Any,
    reach_left: Any,
    reach_right: Any,
    blocks: Any,
    patterns: Any,
) -> Gradients:
    options = {"causal": causal, "align_end": align_end, "scale": scale, "window": window}
    options |= {"softcap": softcap, "alibi": alibi, "blocks": blocks, "patterns": patterns}
    options |= {"reach_left": reach_left, "reach_right": reach_right}
    options |= {"query_starts": query_starts, "key_starts": key_starts}
    lse = second_result
    if lse is None:
        lse = kernels.attention(q, k, v, sinks=sinks, lse=True, **options)[1]
    options["deterministic"] = torch.are_deterministic_algorithms_enabled()

    def backward(grad: Any, v: Any, out: Any) -> Any:
        # Laid out as their inputs, heads that lie side by side stay so without a copy.
        layouts = [torch.empty_like(x) for x in (q, k, v)]
        return kernels.attention_backward(grad, q, k, v, out, lse, out=layouts, **options)

    grad = torch.zeros_like(result) if grad is None else grad
    # The gradient of a sum comes with strides of 0, which TMA cannot follow.
    grad = grad if grad.stride(-1) == 1 and all(grad.stride()) else grad.contiguous()
    found = dict(zip("qkv", backward(grad, v, result), strict=True))
    if second_grad is not None:
        # A score's gradient is its weight times (grad . v - grad . out). With these operands that
        # is its weight times the gradient of lse, which is the part still missing.
        first_column, out = torch.zeros_like(result), torch.zeros_like(result)
        first_column[..., 0], out[..., 0] = 1, -second_grad
        of_q, of_k, _ = backward(first_column, torch.zeros_like(v), out)
        found |= {"q": found["q"] + of_q, "k": found["k"] + of_k}
    if sinks is not None:
        pull = -(grad.float() * result.float()).sum(-1)
        pull = pull if second_grad is None else pull + second_grad
        # Heads are the second axis, packed or not.
        weight = (sinks.float() - lse.movedim(1, -1)).exp().nan_to_num()
        found["sinks"] = weight * pull.movedim(1, -1)
    return found
