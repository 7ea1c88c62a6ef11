"""Attention for PyTorch, with gradients. `torch.compile` traces it with no graph break."""

from typing import Any

import kiln
from kiln.torch import custom_op

__all__ = ["attention"]

_forward = custom_op(kiln.library.attention, outputs=2)


def attention(q: Any, k: Any, v: Any, *, lse: bool = False, **options: Any) -> Any:
    """Takes the options of the kernel `attention`. Gradients reach q, k, v and `sinks`.

    Under `torch.use_deterministic_algorithms`, they are the same on every run.
    """
    out, log_sums = _forward(q, k, v, lse=True, **options)
    return (out, log_sums) if lse else out
