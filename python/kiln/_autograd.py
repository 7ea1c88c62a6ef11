"""The library's kernels with their gradients, for PyTorch."""

# PyTorch is optional, so its classes have no types here.
# mypy: disable-error-code="misc,untyped-decorator"

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from kiln import library


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, eps: float) -> Any:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return library.rms_norm(x, weight, eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        return *library.rms_norm_backward(grad, *ctx.saved_tensors, eps=ctx.eps), None


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, cos: Any, sin: Any) -> Any:
        ctx.save_for_backward(cos, sin)
        return library.rope(x, cos, sin, out=torch.empty_like(x))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        cos, sin = ctx.saved_tensors
        return library.rope(grad, cos, -sin, out=torch.empty_like(grad)), None, None


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any) -> Any:
        ctx.save_for_backward(x, weight)
        return library.matmul(x.flatten(0, -2), weight.T).unflatten(0, x.shape[:-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        x, weight = ctx.saved_tensors
        rows, (for_x, for_weight) = grad.flatten(0, -2), ctx.needs_input_grad
        return (
            library.matmul(rows, weight).view(x.shape) if for_x else None,
            library.matmul(rows.T, x.flatten(0, -2)) if for_weight else None,
        )


class Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Any, up: Any) -> Any:
        ctx.save_for_backward(gate, up)
        return library.swiglu(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        return library.swiglu_backward(grad, *ctx.saved_tensors)


class Attention(torch.autograd.Function):
    """Results are laid out as their inputs are, so heads side by side stay so without a copy."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        ctx.options = {"causal": causal, "scale": scale}
        library.attention(q, k, v, lse=True, out=(out, lse), **ctx.options)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        q, k, v, out, lse = ctx.saved_tensors
        gradients = [torch.empty_like(x) for x in (q, k, v)]
        library.attention_backward(grad, q, k, v, out, lse, out=gradients, **ctx.options)
        return *gradients, None, None


class RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Any, target: Any, ignore_index: int) -> Any:
        ctx.save_for_backward(logits, target)
        ctx.options = {"ignore_index": ignore_index, "reduce": False}
        return library.cross_entropy(logits, target, **ctx.options).float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        return library.cross_entropy_backward(grad, *ctx.saved_tensors, **ctx.options), None, None
