"""Runs language models of the `transformers` package on Kiln's kernels, in inference and training.

Each module becomes a subclass of the same name, so copies and pickles of it work as before. What a
kernel would replace may have been hooked or patched, even after `accelerate`, so each call checks,
and runs the model's own code unless the kernel computes the same.
"""

# transformers is optional, so its classes have no types here.
# mypy: disable-error-code="misc"

import functools
import importlib
import inspect
import itertools
import re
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
from transformers.modeling_outputs import CausalLMOutputWithPast

from kiln import _mixers, library
from kiln._autograd import is_capturing
from kiln._errors import InputError
from kiln._layers import GatedMlp, NormBesideResidual, Rotation
from kiln.losses import CHUNK_BYTES, linear_cross_entropy

__all__ = ["accelerate"]

_LOSS = loss_utils.ForCausalLMLoss
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Each is what its classes' names begin with.
_FAMILIES = ["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi3"]
_FAMILIES += ["Olmo", "Olmo2", "Olmo3", "Qwen3_5", "DeepseekV3"]
# These return more than a loss and logits, or name their parts otherwise.
_OTHER_HEADS = ["Qwen3Moe", "Qwen3_5Moe", "Mamba2"]
_FAMILIES += _OTHER_HEADS
# These have Llama's layers, with one norm before attention and one before the MLP.
_PRE_NORM_FAMILIES = {"Llama", "Mistral", "Qwen2", "Qwen3", "Gemma"}
_GATED = {torch.nn.SiLU: "swiglu", type(ACT2FN["silu"]): "swiglu"}
_GATED[type(ACT2FN["gelu_pytorch_tanh"])] = "geglu"
# transformers wraps its functions with Hugging Face's package `kernels`, if that is installed.
_HAS_HUB_KERNELS = hasattr(sys.modules.get("kernels"), "kernelize")
_PACKAGES = {"torch", "transformers", *(["kernels"] if _HAS_HUB_KERNELS else [])}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What models pass to attention, and sdpa ignores. Any other argument may change the result.
_IGNORED_BY_SDPA = {"position_ids", "cache_position", "use_cache", "num_items_in_batch"}
_IGNORED_BY_SDPA |= {"output_attentions", "output_hidden_states", "shift_labels", "ignore_index"}
_IGNORED_BY_SDPA |= {"output_router_logits"}
_IGNORED_BY_SDPA |= {"sliding_window", "softcap"}  # A window that matters comes as a mask.


def accelerate(model: Any, *, logits: bool = True) -> Any:
    """Swaps the norms, RoPE, MLP or experts, token mixers and loss of `model`, and returns it.

    With `logits=False`, a training step that is given labels returns no logits, and never holds
    them all.
    """
    homes = {base.__module__ for base in type(model).__mro__}
    family = next((name for name in _FAMILIES if _home_of(name) in homes), None)
    if family is None:
        raise InputError(f"a {type(model).__name__} is not a model of {', '.join(_FAMILIES)}")
    home = sys.modules[_home_of(family)]
    skipped = {"DecoderLayer": family not in _PRE_NORM_FAMILIES}
    skipped["ForCausalLM"] = logits or family in _OTHER_HEADS
    names = {_name_of(family, part): part for part in _PARTS if not skipped.get(part)}
    part_of = {getattr(home, name): part for name, part in names.items() if hasattr(home, name)}
    for module in model.modules():
        base = type(module)
        if base not in part_of:
            continue
        module.__class__ = _subclass(family, part_of[base])
        # The hooks of `device_map` wrap the method that the module had when they were added.
        if getattr(vars(module).get("_old_forward"), "__func__", None) is base.forward:
            module._old_forward = type(module).forward.__get__(module)
    if isinstance(model, getattr(home, f"{family}ForCausalLM")) and model.loss_function is _LOSS:
        model.loss_function = _loss
    return model


def _home_of(family: str) -> str:
    name = re.sub("(Moe|V3)$", r"_\1", family).lower()
    return f"transformers.models.{name}.modeling_{name}"


def _name_of(family: str, part: str) -> str:
    return (family + part).replace("Mamba2RMSNormGated", "MambaRMSNormGated")


@functools.cache
def _subclass(family: str, part: str) -> Any:
    base = getattr(importlib.import_module(_home_of(family)), _name_of(family, part))
    function = _PARTS[part]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It cannot trace a method that is bound by hand.
            return base.forward(self, *args, **kwargs)
        own = base.forward.__get__(self)
        if not (_suits_kernels() and _is_original(own)):
            return own(*args, **kwargs)
        return function(self, own, *args, **kwargs)

    # `generate` and `Trainer` read the signature.
    vars(forward)["__signature__"] = inspect.signature(base.forward)
    return type(base.__name__, (base,), {"forward": forward, "__module__": __name__})


def __getattr__(name: str) -> Any:
    """Finds a subclass for `pickle`."""
    for family, part in itertools.product(_FAMILIES, _PARTS):
        if name == _name_of(family, part):
            return _subclass(family, part)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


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


def _is_watched(module: Any) -> bool:
    """Whether calling the module runs more than the `forward` of its class."""
    everywhere = torch.nn.modules.module
    hooks = (getattr(module, name) or getattr(everywhere, f"_global{name}") for name in _HOOKS)
    return any(hooks) or "forward" in vars(module)


def _is_untouched(module: Any) -> bool:
    return not _is_watched(module) and _is_original(type(module).forward)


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


# Each part's function takes its module, that module's own `forward`, and the call's arguments.


def _norm_settings(module: Any, x: Any) -> dict[str, float] | None:
    """Those of the kernels that compute the same, if they do."""
    if not _suits_kernels(x, module.weight):
        return None
    if not hasattr(module, "_norm"):
        return {"eps": module.variance_epsilon}
    return {"eps": module.eps, "offset": 1.0} if _is_original(module._norm) else None  # Gemma's.


def _norm(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not (settings := _norm_settings(module, *args)):
        return own(*args, **kwargs)
    return library.rms_norm(*args, module.weight, **settings)


def _gated_norm(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Qwen's gates its norm, and Mamba's norms its gated input."""
    is_plain = not kwargs and len(args) == 2 and getattr(module, "activation", "silu") == "silu"
    if not (is_plain and _suits_kernels(*args, module.weight) and _is_original(functional.silu)):
        return own(*args, **kwargs)
    is_mambas, eps = type(module).__name__.startswith("Mamba"), module.variance_epsilon
    return library.gated_rms_norm(*args, module.weight, eps=eps, gate_first=is_mambas)


def _gating(module: Any) -> Any:
    """The kernel that applies an MLP's activation to its gate, and multiplies; if there is one."""
    activation = module.activation_fn if hasattr(module, "gate_up_proj") else module.act_fn
    is_plain = _is_untouched(activation) and _is_original(functional.silu, functional.gelu)
    name = _GATED.get(type(activation)) if is_plain else None
    return name and getattr(library, name)


def _whole_mlp(module: Any, x: Any, residual: Any = None) -> Any:
    """The result plus any `residual`, or None unless all three layers are plain and unbiased."""
    layers: list[Any] = [getattr(module, f"{name}_proj", None) for name in ("gate", "up", "down")]
    if not all(_is_plain_linear(layer, x) and layer.bias is None for layer in layers):
        return None
    gate, up, down = (layer.weight for layer in layers)
    fits = gate.shape == up.shape and (residual is None or len(down) == residual.shape[-1])
    kernel = _gating(module) if fits else None
    return kernel and GatedMlp.apply(x, gate, up, down, residual, kernel)


def _mlp(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not _suits_kernels(*args) or not (kernel := _gating(module)):
        return own(*args, **kwargs)
    if (result := _whole_mlp(module, *args)) is not None:
        return result
    if is_joined := hasattr(module, "gate_up_proj"):
        gate, up = _project(module.gate_up_proj, *args).chunk(2, dim=-1)
    else:
        gate, up = _project(module.gate_proj, *args), _project(module.up_proj, *args)
    if not _suits_kernels(gate, up):
        activation = module.activation_fn if is_joined else module.act_fn
        return _project(module.down_proj, activation(gate) * up)
    return _project(module.down_proj, kernel(gate, up))


def _router(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    fits = len(module.weight) <= 1024 and module.top_k <= 32 and _is_original(functional.linear)
    if kwargs or len(args) != 1 or not (fits and _suits_kernels(*args, module.weight)):
        return own(*args, **kwargs)
    x = args[0].reshape(-1, module.hidden_dim)
    settings = {"k": module.top_k, "normalize": bool(getattr(module, "norm_topk_prob", True))}
    if not hasattr(module, "e_score_correction_bias"):
        logits = functional.linear(x, module.weight)
        weights, experts = library.route_experts(logits, **settings)
        return logits, weights.to(logits.dtype), experts
    logits = functional.linear(x.float(), module.weight.float())
    settings |= {"groups": module.num_group, "top_groups": module.topk_group, "sigmoid": True}
    settings |= {"bias": module.e_score_correction_bias.detach()}
    return logits, *library.route_experts(logits, scale=module.routed_scaling_factor, **settings)


def _experts(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    both, down = module.gate_up_proj, module.down_proj
    is_swiglu = _GATED.get(type(module.act_fn)) == "swiglu" and _is_untouched(module.act_fn)
    if kwargs or len(args) != 3 or not (is_swiglu and _suits_kernels(args[0], both, down)):
        return own(*args, **kwargs)
    x, experts, weights = args
    if x.dtype == torch.float32 or len(down) > 1024 or torch.is_autocast_enabled(x.device.type):
        return own(*args, **kwargs)
    # One past the last stands for an expert of another rank.
    experts = experts.masked_fill(experts == len(down), -1)
    save = torch.is_grad_enabled() and any(t.requires_grad for t in (x, both, down, weights))
    gate, up = both.mT.chunk(2, 2)
    result = library.moe(x, gate, up, down.mT, experts, weights, save=save)
    return result[0] if save else result


def _may_bypass(module: Any) -> bool:
    """Whether a module is one of ours, and nothing would notice if it were not called."""
    kind: Any = type(module)
    is_ours = kind.__module__ == __name__ and kind.forward.__globals__ is globals()
    return is_ours and not _is_watched(module) and _is_original(kind.__base__.forward)


def _layer(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer that norms before each half. Its residual sums join the kernels beside them."""
    norms = (module.input_layernorm, module.post_attention_layernorm)
    is_plain = len(args) == 1 and "attention_mask" in kwargs and all(map(_may_bypass, norms))
    settings: list[Any] = [is_plain and _norm_settings(norm, *args) for norm in norms]
    if not all(settings):
        return own(*args, **kwargs)
    normed, x = NormBesideResidual.apply(*args, norms[0].weight, settings[0])
    attended = module.self_attn(hidden_states=normed, **kwargs)[0]
    if _suits_kernels(attended, x) and attended.shape == x.shape:
        normed, x = library.add_rms_norm(attended, x, norms[1].weight, **settings[1])
    else:
        x = x + attended
        normed = norms[1](x)
    result = _whole_mlp(module.mlp, normed, x) if _may_bypass(module.mlp) else None
    return x + module.mlp(normed) if result is None else result


def _is_plain_linear(layer: Any, x: Any) -> bool:
    """An adapter, a quantised layer, a hook or autocast needs the layer's own code."""
    if type(layer) is not torch.nn.Linear or not _is_untouched(layer):
        return False
    weights = [layer.weight] if layer.bias is None else [layer.weight, layer.bias]
    is_plain = _suits_kernels(x, *weights) and _is_original(functional.linear)
    return is_plain and not torch.is_autocast_enabled(x.device.type)


def _project(layer: Any, x: Any) -> Any:
    if not _is_plain_linear(layer, x):
        return layer(x)
    return library.linear(x.contiguous(), layer.weight, bias=layer.bias)


class _RepeatedTables(tuple[Any, ...]):
    """A cosine and a sine whose second halves repeat their first, as `rope` assumes."""


def _tables(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    tables = own(*args, **kwargs)
    return tables if module._forward_hooks else _RepeatedTables(tables)


def _rebound(own: Any, names: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Runs transformers' own code, which changes with each release, with some names rebound."""
    inner = inspect.unwrap(own.__func__)
    # The wrappers that this skips accept the cache under its former name.
    caches = (n for n, value in kwargs.items() if isinstance(value, transformers.Cache))
    if any(name not in inner.__code__.co_varnames for name in caches):
        return own(*args, **kwargs)
    names = inner.__globals__ | names
    rebound = FunctionType(inner.__code__, names, None, inner.__defaults__, inner.__closure__)
    return rebound(own.__self__, *args, **kwargs)


def _attention(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    names: dict[str, Any] = {}
    if isinstance(kwargs.get("position_embeddings"), _RepeatedTables):
        home = inspect.unwrap(own.__func__).__globals__
        names["apply_rotary_pos_emb"] = functools.partial(_rotate, home)
    if module.config._attn_implementation == "sdpa":
        names["ALL_ATTENTION_FUNCTIONS"] = _ATTENTION_FUNCTIONS
    return _rebound(own, names, *args, **kwargs)


def _mixer(module: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """A recurrent layer. Its wrapper runs the hooks of its convolution, if there are any."""
    if _is_watched(module.conv1d):
        return own(*args, **kwargs)
    home = inspect.unwrap(own.__func__).__globals__
    names = {
        name: functools.partial(_mix, ours, home[name])
        for name, ours in _mixers.FUNCTIONS.items()
        if name in home and _is_original(home[name])
    }
    return _rebound(own, names, *args, **kwargs)


def _mix(ours: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    floats = [x for x in (*args, *kwargs.values()) if torch.is_tensor(x) and x.is_floating_point()]
    result = ours(*args, **kwargs) if all(map(_suits_kernels, floats)) else NotImplemented
    return own(*args, **kwargs) if result is NotImplemented else result


def _rotate(home: dict[str, Any], q: Any, k: Any, cos: Any, sin: Any) -> Any:
    own, width = home["apply_rotary_pos_emb"], cos.shape[-1]
    is_whole = width == q.shape[-1]
    # Of these families, only OLMo keeps the type of q where that of the tables is wider, and only
    # Phi rotates part of a head.
    is_typed = q.dtype == cos.dtype or "modeling_olmo" in home["__name__"]
    if not (
        _is_original(own, home["rotate_half"])
        and (_suits_kernels(q, k) and _suits_kernels(cos, sin) and q.device == cos.device)
        and (is_typed and (is_whole or home["__name__"] == _home_of("Phi3")))
        and not cos.requires_grad
    ):
        return own(q, k, cos, sin)
    return Rotation.apply(q, k, cos, sin)


def _attend(
    module: Any, q: Any, k: Any, v: Any, mask: Any, dropout: Any, scaling: float, **kwargs: Any
) -> Any:
    """`sdpa_attention_forward`, on Kiln's kernel where causality is the only mask."""
    sdpa = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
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
    out = q.new_empty(len(q), q.shape[2], q.shape[1], v.shape[-1]).transpose(1, 2)
    return library.attention(q, k, v, causal=causal, scale=scaling, out=out).transpose(1, 2), None


_ATTENTION_FUNCTIONS = transformers.AttentionInterface()
_ATTENTION_FUNCTIONS["sdpa"] = _attend


def _shifted(labels: Any, shift_labels: Any, ignore_index: int) -> Any:
    """Each token's target, or None if transformers' own loss must run."""
    given = labels if shift_labels is None else shift_labels
    steps = (_LOSS, loss_utils.fixed_cross_entropy, functional.cross_entropy)
    if given.dtype != torch.int64 or not _is_original(*steps):
        return None
    if shift_labels is None:
        shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    return shift_labels.flatten()


def _loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Any:
    target = _shifted(labels, shift_labels, ignore_index) if _suits_kernels(logits) else None
    if target is None:
        return _LOSS(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
        )
    target = target.to(logits.device)
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduce": num_items_in_batch is None}
    loss = library.cross_entropy(logits.reshape(-1, vocab_size), target, upcast=True, **options)
    if num_items_in_batch is None:
        return loss
    return loss.sum() / torch.as_tensor(num_items_in_batch, device=loss.device)


def _causal_lm(model: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Finds a training step's loss from the hidden states."""
    head, rest = model.lm_head, dict(kwargs)
    labels, ignore_index = rest.pop("labels", None), kwargs.get("ignore_index", -100)
    is_plain = (
        (model.training and labels is not None and len(args) <= 1)
        and ("logits_to_keep" not in rest and rest.get("return_dict") is not False)
        and (model.config.return_dict and model.loss_function is _loss)
        and (type(head) is torch.nn.Linear and head.bias is None)
        and _is_plain_linear(head, head.weight)
    )
    target = _shifted(labels, rest.get("shift_labels"), ignore_index) if is_plain else None
    if target is None:
        return own(*args, **kwargs)
    is_capped = type(model).__name__.startswith(("Gemma2", "Gemma3"))
    outputs = model.model(*args, **rest)
    loss = linear_cross_entropy(
        outputs.last_hidden_state.flatten(0, -2).to(head.weight.device),
        head.weight,
        target.to(head.weight.device),
        ignore_index=ignore_index,
        # Each chunk reads and writes the weight's gradient, so fewer are faster.
        chunk_bytes=max(CHUNK_BYTES, head.weight.nbytes),
        divisor=rest.get("num_items_in_batch"),
        softcap=model.config.final_logit_softcapping if is_capped else None,
    )
    kept = ("past_key_values", "hidden_states", "attentions")
    return CausalLMOutputWithPast(loss=loss, **{name: getattr(outputs, name) for name in kept})


_PARTS: dict[str, Any] = {"RMSNorm": _norm, "MLP": _mlp, "RotaryEmbedding": _tables}
_PARTS |= {"Attention": _attention, "DecoderLayer": _layer, "ForCausalLM": _causal_lm}
_PARTS |= {"GatedDeltaNet": _mixer, "Mixer": _mixer, "RMSNormGated": _gated_norm}
_PARTS |= {"Experts": _experts, "TopKRouter": _router, "TopkRouter": _router}
