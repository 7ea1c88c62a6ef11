"""Parts of a transformer's layer, each as one node of autograd.

Beside separate calls they move less memory, and take less of the host's time.
"""

# PyTorch is optional, so its classes have no types here.
# mypy: disable-error-code="misc"

from typing import Any

import torch

from kiln import library


def _rows(tensor: Any) -> Any:
    return tensor[None].flatten(0, -2)


class NormBesideResidual(torch.autograd.Function):
    """The RMS norm of x, and x itself. One kernel then gives the sum of their two gradients."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, settings: dict[str, float]) -> Any:
        ctx.settings = settings
        ctx.save_for_backward(x, weight)
        return library.rms_norm(x, weight, **settings), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Any, of_residual: Any) -> Any:
        x, weight = ctx.saved_tensors
        named = {"want_residual": False, "want_weight": ctx.needs_input_grad[1], **ctx.settings}
        nothing = x.new_zeros(()).expand(x.shape)
        of_x, _, of_weight = library.add_rms_norm_backward(
            grad, x, nothing, weight, grad1=of_residual, out1=x, **named
        )
        return of_x, of_weight if ctx.needs_input_grad[1] else None, None


class Rotation(torch.autograd.Function):
    """RoPE of q and k, as [batch, heads, tokens, size], by tables whose halves are equal."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
        ctx.save_for_backward(cos, sin)
        return _rotated(library.rope, (q, k), cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *_rotated(library.rope.backward, grads, *ctx.saved_tensors), None, None


def _rotated(kernel: Any, tensors: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
    width = cos.shape[-1]
    tables = [table[:, :, None, : width // 2] for table in (cos, sin)]
    part = None if width == tensors[0].shape[-1] else width
    # The heads of a token stay side by side in memory.
    return tuple(kernel(x.transpose(1, 2), *tables, width=part).transpose(1, 2) for x in tensors)


class GatedMlp(torch.autograd.Function):
    """`kernel(x gate', x up') down'`, plus any residual.

    It keeps the two projections, and gets their gated product again from the backward kernel.
    """

    @staticmethod
    def forward(ctx: Any, x: Any, gate: Any, up: Any, down: Any, residual: Any, kernel: Any) -> Any:
        ctx.kernel = kernel
        projections = (library.linear(x, gate), library.linear(x, up))
        ctx.save_for_backward(x, gate, up, down, *projections)
        return library.linear(kernel(*projections), down, residual=residual)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        x, gate, up, down, *projections = ctx.saved_tensors
        if torch.is_grad_enabled():  # The saved ones have no history, for a second derivative.
            projections = [library.linear(x, gate), library.linear(x, up)]
        wanted, rows = ctx.needs_input_grad, _rows(grad)
        of_gate, of_up, gated = ctx.kernel.backward(
            library.matmul(rows, down), *map(_rows, projections), with_outputs=True
        )
        of_down = library.matmul(rows.T, gated) if wanted[3] else None
        del gated
        of_x = None
        if wanted[0]:
            of_x = library.linear(of_up, up.T, residual=library.matmul(of_gate, gate)).view(x.shape)
        of_weights = [
            library.matmul(of_output.T, _rows(x)) if is_wanted else None
            for of_output, is_wanted in zip((of_gate, of_up), wanted[1:3], strict=True)
        ]
        return of_x, *of_weights, of_down, grad if wanted[4] else None, None
