"""Runs a Llama of the `transformers` package on Kiln's kernels, for inference and training.

Each module becomes a subclass of the same name, so copies and pickles of it work as before. What a
kernel would replace may have been hooked or patched, even after `accelerate`, so each call checks,
and runs the model's own code unless the kernel computes the same.
"""

# transformers is optional, so its classes have no types here.
# mypy: disable-error-code="misc"

import inspect
import sys
from types import FunctionType
from typing import Any

import torch
import transformers
from torch.autograd import forward_ad
from torch.nn import functional
from transformers.activations import ACT2FN
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama

from kiln import library
from kiln._autograd import is_capturing
from kiln._errors import InputError

__all__ = ["accelerate"]

_LOSS = loss_utils.ForCausalLMLoss
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_SILUS = (torch.nn.SiLU, type(ACT2FN["silu"]))
# transformers wraps its functions with Hugging Face's package `kernels`, if that is installed.
_HAS_HUB_KERNELS = hasattr(sys.modules.get("kernels"), "kernelize")
_PACKAGES = {"torch", "transformers", *(["kernels"] if _HAS_HUB_KERNELS else [])}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What models pass to attention, and sdpa ignores. Any other argument may change the result.
_IGNORED_BY_SDPA = {"position_ids", "cache_position", "use_cache", "num_items_in_batch"}
_IGNORED_BY_SDPA |= {"output_attentions", "output_hidden_states", "shift_labels", "ignore_index"}


def accelerate(model: Any) -> Any:
    """Swaps the norms, RoPE, MLP, attention and loss of `model` where it can, and returns it."""
    if not isinstance(model, llama.LlamaPreTrainedModel):
        raise InputError(f"a {type(model).__name__} is not a Llama model")
    ours = (LlamaRMSNorm, LlamaRotaryEmbedding, LlamaMLP, LlamaAttention)
    subclass_of: dict[Any, Any] = {subclass.__base__: subclass for subclass in ours}
    for module in model.modules():
        base = type(module)
        if base not in subclass_of:
            continue
        module.__class__ = subclass_of[base]
        # The hooks of `device_map` wrap the method that the module had when they were added.
        if getattr(vars(module).get("_old_forward"), "__func__", None) is base.forward:
            module._old_forward = type(module).forward.__get__(module)
    if isinstance(model, llama.LlamaForCausalLM) and model.loss_function is _LOSS:
        model.loss_function = _loss
    return model


def _is_original(*functions: Any) -> bool:
    """False if another package has replaced or wrapped one of the functions."""

    def is_original(function: Any) -> bool:
        if inspect.isbuiltin(function):
            return True
        # A wrapper copies `__module__`, so ask where the code itself is from.
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        inner = getattr(function, "__wrapped__", None)
        return home.partition(".")[0] in _PACKAGES and (inner is None or is_original(inner))

    return all(map(is_original, functions))


def _is_untouched(module: Any) -> bool:
    """Whether calling the module runs just the original `forward` of its class."""
    everywhere = torch.nn.modules.module
    hooks = (getattr(module, name) or getattr(everywhere, f"_global{name}") for name in _HOOKS)
    return not any(hooks) and "forward" not in vars(module) and _is_original(type(module).forward)


def _suits_kernels(*tensors: Any) -> bool:
    """Whether the tensors are plain floats of one type and device, in ordinary eager mode."""
    if torch.compiler.is_compiling() or is_capturing():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return all(
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and (tensor.dtype, tensor.device) == (tensors[0].dtype, tensors[0].device)
        and tensor.dtype in _FLOATS
        and tensor.device.type in ("cuda", "cpu")
        for tensor in tensors
    )


class LlamaRMSNorm(llama.LlamaRMSNorm):
    def forward(self, hidden_states: Any) -> Any:
        if _suits_kernels(hidden_states, self.weight) and _is_original(super().forward):
            return library.rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)
        return super().forward(hidden_states)


class LlamaMLP(llama.LlamaMLP):
    def forward(self, x: Any) -> Any:
        if not (_suits_kernels(x) and _is_original(super().forward)):
            return super().forward(x)
        gate = _project(self.gate_proj, x)
        if type(self.act_fn) not in _SILUS or not _is_untouched(self.act_fn):
            return _project(self.down_proj, self.act_fn(gate) * _project(self.up_proj, x))
        up = _project(self.up_proj, x)
        gated = library.swiglu(gate, up) if _suits_kernels(gate, up) else self.act_fn(gate) * up
        return _project(self.down_proj, gated)


def _project(layer: Any, x: Any) -> Any:
    """An adapter, a quantised layer, a hook or autocast needs the layer's own code."""
    if type(layer) is not torch.nn.Linear or not _is_untouched(layer):
        return layer(x)
    weights = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    is_plain = _suits_kernels(x, *weights) and _is_original(functional.linear)
    if not is_plain or torch.is_autocast_enabled(x.device.type):
        return layer(x)
    return library.linear(x.contiguous(), layer.weight, bias=layer.bias)


class _RepeatedTables(tuple[Any, ...]):
    """A cosine and a sine whose second halves repeat their first, as `rope` assumes."""


class LlamaRotaryEmbedding(llama.LlamaRotaryEmbedding):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tables = super().forward(*args, **kwargs)
        if torch.compiler.is_compiling() or self._forward_hooks:
            return tables
        return _RepeatedTables(tables) if _is_original(super().forward) else tables


class LlamaAttention(llama.LlamaAttention):
    """Runs transformers' own code, which changes with each release, with two names rebound."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        if not (_suits_kernels() and _is_original(forward)):
            return forward(*args, **kwargs)
        own = inspect.unwrap(forward.__func__)
        names = dict(own.__globals__)
        # The wrappers that this skips accept the cache under its former name.
        caches = (n for n, value in kwargs.items() if isinstance(value, transformers.Cache))
        if any(name not in own.__code__.co_varnames for name in caches):
            return forward(*args, **kwargs)
        if isinstance(kwargs.get("position_embeddings"), _RepeatedTables):
            names["apply_rotary_pos_emb"] = _rotate
        if self.config._attn_implementation == "sdpa":
            names["ALL_ATTENTION_FUNCTIONS"] = _ATTENTION_FUNCTIONS
        rebound = FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
        return rebound(self, *args, **kwargs)


def _rotate(q: Any, k: Any, cos: Any, sin: Any) -> Any:
    if not (
        _is_original(llama.apply_rotary_pos_emb, llama.rotate_half)
        and _suits_kernels(q, k, cos, sin)
        and cos.shape[-1] == q.shape[-1]
        and not cos.requires_grad
    ):
        return llama.apply_rotary_pos_emb(q, k, cos, sin)
    cos, sin = (table[:, :, None, : q.shape[-1] // 2] for table in (cos, sin))
    # The heads of a token stay side by side in memory.
    return [library.rope(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k)]


def _attend(
    module: Any, q: Any, k: Any, v: Any, mask: Any, dropout: Any, scaling: float, **kwargs: Any
) -> Any:
    """`sdpa_attention_forward`, on Kiln's kernel where causality is the only mask."""
    sdpa = llama.ALL_ATTENTION_FUNCTIONS["sdpa"]
    given = {name for name, value in kwargs.items() if value is not None}
    is_plain = (
        sdpa is sdpa_attention_forward
        and _is_original(sdpa, functional.scaled_dot_product_attention)
        and (mask is None and not dropout and q.shape[-1] <= 256)
        and given <= _IGNORED_BY_SDPA | {"is_causal"}
    )
    if is_plain and torch.is_autocast_enabled(q.device.type) and q.dtype in _FLOATS:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    if not (is_plain and _suits_kernels(q, k, v)):
        return sdpa(module, q, k, v, mask, dropout=dropout, scaling=scaling, **kwargs)
    is_causal = kwargs["is_causal"] if "is_causal" in given else module.is_causal
    # With no mask, one query sees every key, and several are the first of their sequence.
    causal = bool(is_causal) and q.shape[2] > 1
    out = library.attention(q, k, v, causal=causal, scale=scaling, out=torch.empty_like(q))
    return out.transpose(1, 2), None


_ATTENTION_FUNCTIONS = transformers.AttentionInterface()
_ATTENTION_FUNCTIONS["sdpa"] = _attend


def _loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Any:
    given = labels if shift_labels is None else shift_labels
    steps = (_LOSS, loss_utils.fixed_cross_entropy, functional.cross_entropy)
    if not (_suits_kernels(logits) and given.dtype == torch.int64 and _is_original(*steps)):
        return _LOSS(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
    if shift_labels is None:
        shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    target = shift_labels.flatten().to(logits.device)
    options = {"ignore_index": ignore_index, "reduce": num_items_in_batch is None, "upcast": True}
    loss = library.cross_entropy(logits.reshape(-1, vocab_size), target, **options)
    if num_items_in_batch is None:
        return loss
    return loss.sum() / torch.as_tensor(num_items_in_batch, device=loss.device)
