"""Kernels in CuTe DSL. Each function gives no peer unless its package is installed."""

import importlib
import importlib.util
from typing import Any

from harness.measure import Run


def flash_attention(q: Any, k: Any, v: Any, causal: bool) -> dict[str, Run]:
    """The tensors are [batch, heads, length, size], as is the result."""
    if not (importlib.util.find_spec("cutlass") and importlib.util.find_spec("flash_attn")):
        return {}

    def run() -> Any:
        function = importlib.import_module("flash_attn.cute").flash_attn_func
        return function(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal)[0].transpose(1, 2)

    return {"FlashAttention-4": run}


def quack(kernel: str, inputs: list[Any], settings: dict[str, Any]) -> dict[str, Run]:
    calls: dict[str, tuple[str, dict[str, Any]]] = {
        "softmax": ("softmax", {}),
        "rms_norm": ("rmsnorm", {"eps": 2.0**-23}),
        "cross_entropy": ("cross_entropy", {"reduction": "mean"}),
    }
    if kernel not in calls or settings or not importlib.util.find_spec("quack"):
        return {}
    name, options = calls[kernel]
    return {"quack": lambda: getattr(importlib.import_module("quack"), name)(*inputs, **options)}
