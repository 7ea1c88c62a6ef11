"""Attention for PyTorch, with gradients. `torch.compile` traces it with no graph break."""

from typing import Any

import torch

import kiln
from kiln.torch import custom_op

__all__ = ["attention"]

_forward = custom_op(kiln.library.attention, outputs=2)
_backward = custom_op(kiln.library.attention_backward, outputs=3)
_NAMES = [parameter.name for parameter in kiln.library.attention.parameters]


def attention(q: Any, k: Any, v: Any, *, lse: bool = False, **options: Any) -> Any:
    """Takes the options of the kernel `attention`. Gradients reach q, k, v and `sinks`.

    Under `torch.use_deterministic_algorithms`, they are the same on every run.
    """
    out, log_sums = _forward(q, k, v, lse=True, **options)
    return (out, log_sums) if lse else out


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    given = dict(zip(_NAMES, inputs, strict=True)) | {"out": output[0], "lse": output[1]}
    tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    ctx.numbers = {name: value for name, value in given.items() if name not in tensors}
    ctx.tensor_names = list(tensors)
    ctx.save_for_backward(*tensors.values())
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Any, _: Any) -> tuple[Any, ...]:
    saved = ctx.numbers | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
    sinks = saved.pop("sinks")
    deterministic = torch.are_deterministic_algorithms_enabled()
    # The gradient of a sum comes with strides of 0, which TMA cannot follow.
    grad = grad if grad.stride(-1) == 1 and all(grad.stride()) else grad.contiguous()
    found = dict(zip("qkv", _backward(grad, **saved, deterministic=deterministic), strict=True))
    if sinks is not None:
        # Heads are the second axis, packed or not.
        mean = (grad.float() * saved["out"].float()).sum(-1).movedim(1, -1)
        weight = (sinks.float() - saved["lse"].movedim(1, -1)).exp().nan_to_num()
        found["sinks"] = -(weight * mean).flatten(0, -2).sum(0).to(sinks.dtype)
    return tuple(found.get(name) for name in _NAMES[: len(ctx.needs_input_grad)])


_forward.register_autograd(_gradients, setup_context=_save)
