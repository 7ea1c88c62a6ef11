"""Losses of a linear layer's logits, for PyTorch, that never hold all of the logits.

The tokens go through in chunks. While a chunk's logits are at hand, they become their own gradient
and are multiplied into those of the hidden states and the weight. So there are three products, as
without chunks, and the backward pass only scales what the forward pass found.
"""

# PyTorch is optional, so its classes have no types here.
# mypy: disable-error-code="misc"

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kiln import library
from kiln._errors import InputError

__all__ = ["linear_cross_entropy", "linear_jsd"]

CHUNK_BYTES = 480_000_000
_TILE_ROWS = 128  # Chunks are whole tiles of a product.
_F16_SCALE = 1024.0  # It lifts small probabilities out of f16's subnormal numbers.


def linear_cross_entropy(
    hidden: Any,
    weight: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    divisor: Any = None,
    chunk_bytes: int = CHUNK_BYTES,
    **options: float | None,
) -> Any:
    """The mean cross entropy of `hidden @ weight.T`, in f32 or f64.

    The sum is divided by `divisor`, or else by the number of targets that are not ignored.
    `options` are the kernel `cross_entropy`'s: `label_smoothing`, `softcap` and `z_loss`.
    """
    _check("linear_cross_entropy", hidden, weight, target)
    labels = target.reshape(-1)
    settings: dict[str, Any] = {"ignore_index": ignore_index, **options}

    def losses(logits: Any, rows: slice, grad: Any) -> Any:
        given = (logits, labels[rows])
        found, lse = library.cross_entropy_lse(*given, **settings)
        if grad is not None:
            library.cross_entropy_lse_backward(grad, *given, out1=lse, out=logits, **settings)
        return found

    count = (labels != ignore_index).sum() if divisor is None else divisor
    return _Chunks(losses, count, chunk_bytes).apply(hidden, weight)


def linear_jsd(
    hidden: Any,
    weight: Any,
    teacher_hidden: Any,
    teacher_weight: Any,
    labels: Any = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    ignore_index: int = -100,
    chunk_bytes: int = 2 * CHUNK_BYTES,
) -> Any:
    """The kernel `jsd` of a student's logits and a teacher's, which is a constant."""
    _check("linear_jsd", hidden, weight, labels)
    _check("linear_jsd", teacher_hidden, teacher_weight, labels)
    if (teacher_hidden.shape[:-1], len(teacher_weight)) != (hidden.shape[:-1], len(weight)):
        raise InputError("linear_jsd: the teacher must have the student's tokens and vocabulary")
    if torch.is_grad_enabled() and (teacher_hidden.requires_grad or teacher_weight.requires_grad):
        raise InputError("linear_jsd: the teacher gets no gradient; detach it")
    teacher = teacher_hidden.reshape(hidden.shape[:-1].numel(), teacher_hidden.shape[-1])
    settings: dict[str, Any] = {
        "beta": beta,
        "temperature": temperature,
        "ignore_index": ignore_index,
    }

    def losses(logits: Any, rows: slice, grad: Any) -> Any:
        taught = library.matmul(teacher[rows], teacher_weight.T)
        named = settings.copy()
        named["labels"] = None if labels is None else labels.reshape(-1)[rows]
        if grad is None:
            return library.jsd(logits, taught, reduce=False, **named)
        found = grad.new_empty(len(logits))
        out = (logits, logits.new_empty(0, dtype=torch.float32), found)
        named |= {"reduce": False, "want_log_p": False, "with_outputs": True}
        library.jsd_backward(grad, logits, taught, out=out, **named)
        return found

    count = max(len(teacher), 1) if labels is None else (labels != ignore_index).sum().clamp(min=1)
    return _Chunks(losses, count, chunk_bytes // 2).apply(hidden, weight)


def _check(name: str, hidden: Any, weight: Any, labels: Any) -> None:
    if hidden.dim() == 0 or weight.dim() != 2 or hidden.shape[-1] != weight.shape[1]:
        raise InputError(f"{name}: hidden must be [..., width], and weight [vocabulary, width]")
    if labels is not None and labels.shape != hidden.shape[:-1]:
        raise InputError(f"{name}: there must be one label for each token")


@dataclass
class _Chunks:
    # Gives the losses of some rows. Given their gradient, it overwrites the logits with theirs.
    losses: Callable[[Any, slice, Any], Any]
    divisor: Any
    chunk_bytes: int

    def apply(self, hidden: Any, weight: Any) -> Any:
        wanted = [torch.is_grad_enabled() and x.requires_grad for x in (hidden, weight)]
        return _ChunkedLoss.apply(hidden, weight, self, wanted)

    def run(self, hidden: Any, weight: Any, wanted: list[bool]) -> tuple[Any, Any, list[Any]]:
        """The loss; and the gradients that are wanted, with a factor that they still lack."""
        tokens, vocabulary = hidden.shape[:-1].numel(), len(weight)
        flat = hidden.reshape(tokens, hidden.shape[-1])
        exact = torch.promote_types(hidden.dtype, torch.float32)
        divisor = torch.as_tensor(self.divisor, device=hidden.device).to(exact).reshape(())
        share = torch.where(divisor == 0, 0, 1 / divisor)
        # f16 has too little range for a mean's gradient before a loss scaler has seen it.
        is_f16 = hidden.dtype == torch.float16
        seed = torch.full_like(share, _F16_SCALE) if is_f16 else share
        of_hidden = flat.new_empty(flat.shape) if wanted[0] else None
        of_weight = None

        pitch = -(-vocabulary // 8) * 8  # Products need aligned rows.
        most = max(self.chunk_bytes // max(pitch * flat.itemsize, 1) // _TILE_ROWS, 1)
        tiles = -(-tokens // _TILE_ROWS)
        size = -(-tiles // max(-(-tiles // most), 1)) * _TILE_ROWS
        buffer = flat.new_empty(min(size, tokens), pitch)[:, :vocabulary]
        parts = [share.new_zeros(1)]
        for first in range(0, tokens, max(size, 1)):
            rows = slice(first, first + size)
            own = flat[rows]
            logits = library.matmul(own, weight.T, out=buffer[: len(own)])
            parts.append(self.losses(logits, rows, seed.expand(len(own)) if any(wanted) else None))
            if of_hidden is not None:
                library.matmul(logits, weight, out=of_hidden[rows])
            if wanted[1] and of_weight is None and not is_f16:
                of_weight = library.matmul(logits.T, own)
            elif wanted[1]:
                if of_weight is None:
                    of_weight = weight.new_zeros(weight.shape, dtype=exact)
                library.add_matmul(of_weight, logits.T, own)
        if wanted[1] and of_weight is None:
            of_weight = torch.zeros_like(weight)
        factor = share / _F16_SCALE if is_f16 else torch.ones_like(share)
        of_hidden = None if of_hidden is None else of_hidden.view(hidden.shape)
        return torch.cat(parts).sum() / divisor, factor, [of_hidden, of_weight]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, chunks: _Chunks, wanted: list[bool]) -> Any:
        loss, *ctx.found = chunks.run(hidden, weight, wanted)
        ctx.chunks, ctx.wanted = chunks, wanted
        ctx.save_for_backward(hidden, weight)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if torch.is_grad_enabled():
            raise InputError("a chunked loss has no second derivative")
        hidden, weight = ctx.saved_tensors
        # The gradients are scaled in place, so a second backward pass finds them again.
        found, ctx.found = ctx.found, None
        factor, gradients = found or ctx.chunks.run(hidden, weight, ctx.wanted)[1:]
        for gradient in gradients:
            if gradient is not None:
                library.rescale(gradient, grad * factor)
        return *gradients, None, None
