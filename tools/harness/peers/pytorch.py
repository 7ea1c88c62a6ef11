"""Each of the library's kernels as a PyTorch user would write it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness.measure import Run


def rope(x: Any, cos: Any, sin: Any, interleaved: bool = False) -> Any:
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = [a * cos - b * sin, b * cos + a * sin]
    return (torch.stack(pair, -1).flatten(-2) if interleaved else torch.cat(pair, -1)).to(x.dtype)


def cross_entropy(logits: Any, target: Any, ignore_index: int = -100, reduce: bool = True) -> Any:
    reduction = "mean" if reduce else "none"
    return F.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def attention(q: Any, k: Any, v: Any, causal: bool = False) -> Any:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def pool(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, kernel_size=2, stride=0, padding=0: function(
        x, kernel_size, stride or kernel_size, padding
    )


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: x + y,
    "argmax": lambda x, axis=-1, keepdim=False: x.argmax(axis, keepdim),
    "attention": attention,
    "attention_plain": attention,
    "avg_pool2d": pool(F.avg_pool2d),
    "cast": lambda x, to=torch.float32: x.to(to, copy=True),
    "copy": lambda x: x.clone(),
    "cross_entropy": cross_entropy,
    "cumsum": lambda x, axis=-1: x.cumsum(axis),
    "dropout": lambda x, p=0.5, seed=0: F.dropout(x, p),
    "embedding": lambda indices, weight: F.embedding(indices, weight),
    "gelu": lambda x, approximate=False: F.gelu(x, approximate="tanh" if approximate else "none"),
    "gemv": lambda a, x: torch.mv(a, x),
    "group_norm": lambda x, weight, bias, groups=1, eps=1e-5: F.group_norm(
        x, groups, weight, bias, eps
    ),
    "layer_norm": lambda x, weight, bias, eps=1e-5: F.layer_norm(
        x, weight.shape, weight, bias, eps
    ),
    "matmul": lambda a, b: a @ b,
    "matmul_plain": lambda a, b: a @ b,
    "max": lambda x, axis=-1, keepdim=False: x.amax(axis, keepdim),
    "max_pool2d": pool(F.max_pool2d),
    "rms_norm": lambda x, weight, eps=2.0**-23: F.rms_norm(x, weight.shape, weight, eps),
    "rope": rope,
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "softmax_backward": lambda grad, y, axis=-1: torch.ops.aten._softmax_backward_data(
        grad, y, axis, y.dtype
    ),
    "sum": lambda x, axis=-1, keepdim=False: x.sum(axis, keepdim),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "top_k": lambda x, k=1: tuple(x.topk(k)),
    "transpose": lambda x, axis0=-2, axis1=-1: x.transpose(axis0, axis1).contiguous(),
}


def prepare(kernel: str, inputs: list[Any], settings: dict[str, Any], compiled: bool) -> Run:
    """A gradient is timed through autograd, with all that the forward pass saved for it."""
    name = kernel if kernel in FUNCTIONS else kernel.removesuffix("_backward")
    function = FUNCTIONS[name]
    if compiled:
        torch._functorch.config.donated_buffer = False  # The graph is run again and again.
        function = torch.compile(function, dynamic=False, fullgraph=True)
    if name == kernel:
        return lambda: function(*inputs, **settings)
    grad, *arguments = inputs
    if name == "layer_norm":
        arguments.append(torch.zeros_like(arguments[1]))
    arguments = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in arguments]
    result = function(*arguments, **settings)
    leaves = [tensor for tensor in arguments if tensor.requires_grad]
    return lambda: torch.autograd.grad(result, leaves, grad, retain_graph=True)
