"""Runs a Llama of the `transformers` package on Kiln's kernels, for inference and training."""

from types import MethodType
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama as llama

from kiln._autograd import Attention, Linear, RmsNorm, Rope, RowLosses, Swiglu
from kiln._errors import InputError

__all__ = ["accelerate"]


def accelerate(model: Any) -> Any:
    """Swaps the norms, RoPE, MLP, attention and loss of `model`, and returns it.

    Its parameters and their names stay as they are. Attention with padding or dropout is still
    PyTorch's.
    """
    if not isinstance(model, llama.LlamaPreTrainedModel):
        raise InputError(f"a {type(model).__name__} is not a Llama model")
    if model.config.hidden_act != "silu":
        raise InputError(f"the activation is {model.config.hidden_act}; only silu is supported")
    # For this implementation, the model makes a mask only if causality does not say it all.
    model.set_attn_implementation("sdpa")
    forwards: dict[type, Any] = {
        llama.LlamaRMSNorm: _norm,
        llama.LlamaMLP: _mlp,
        llama.LlamaAttention: _attention,
    }
    for module in model.modules():
        if type(module) in forwards:
            module.forward = MethodType(forwards[type(module)], module)
    if isinstance(model, llama.LlamaForCausalLM):
        model.loss_function = _loss
    return model


def _norm(self: Any, hidden_states: Any) -> Any:
    return RmsNorm.apply(hidden_states, self.weight, self.variance_epsilon)


def _project(layer: Any, x: Any) -> Any:
    """An adapter, a quantised layer, a hook or autocast needs the layer's own code."""
    is_plain = type(layer) is torch.nn.Linear and layer.bias is None
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
    if is_plain and not has_hooks and not torch.is_autocast_enabled(x.device.type):
        return Linear.apply(x, layer.weight)
    return layer(x)


def _mlp(self: Any, x: Any) -> Any:
    gated = Swiglu.apply(_project(self.gate_proj, x), _project(self.up_proj, x))
    return _project(self.down_proj, gated)


def _attention(
    self: Any,
    hidden_states: Any,
    position_embeddings: Any,
    attention_mask: Any = None,
    past_key_values: Any = None,
    **_: Any,
) -> tuple[Any, None]:
    q, k, v = (
        layer(hidden_states).unflatten(-1, (-1, self.head_dim))
        for layer in (self.q_proj, self.k_proj, self.v_proj)
    )
    cos, sin = (table[:, :, None, : self.head_dim // 2] for table in position_embeddings)
    q, k, v = (x.transpose(1, 2) for x in (Rope.apply(q, cos, sin), Rope.apply(k, cos, sin), v))
    if past_key_values is not None:
        k, v = past_key_values.update(k, v, self.layer_idx)
    dropout = self.attention_dropout if self.training else 0.0
    if attention_mask is None and not dropout:
        # With no mask, one query sees every key, and several are the first of their sequence.
        attended = Attention.apply(q, k, v, q.shape[2] > 1, self.scaling).transpose(1, 2)
    else:
        attended = sdpa_attention_forward(self, q, k, v, attention_mask, dropout, self.scaling)[0]
    return self.o_proj(attended.flatten(2)), None


def _loss(
    logits: Any,
    labels: Any,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_: Any,
) -> Any:
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.flatten().to(logits.device)
    total = RowLosses.apply(logits.flatten(0, -2), target, ignore_index).sum()
    count = (target != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(count, device=total.device)
