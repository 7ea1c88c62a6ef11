"""What stands in for the functions that transformers' recurrent layers call, under their names.

Each gives `NotImplemented` for a call that the kernels cannot serve.
"""

import math
from typing import Any

import torch

from kiln import library

_SILU = {None: False, "silu": True, "swish": True}
# With these, the models' own functions may keep packed sequences apart.
_PACKING = ("cu_seqlens", "seq_idx")


def _is_packed(options: dict[str, Any]) -> bool:
    return any(options.get(name) is not None for name in _PACKING)


def _needs_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def causal_conv1d_fn(x: Any, weight: Any, bias: Any, activation: Any, **others: Any) -> Any:
    if activation not in _SILU or weight.shape[-1] > 8 or _is_packed(others):
        return NotImplemented
    return library.causal_conv1d(x.mT, weight, bias=bias, silu=_SILU[activation]).mT


def causal_conv1d_update(x: Any, state: Any, weight: Any, bias: Any, activation: Any) -> Any:
    width = weight.shape[-1]
    fits = x.shape[-1] == 1 and state.shape[-1] == width and 1 < width <= 8
    if not fits or activation not in _SILU or _needs_gradient(x, state, weight, bias):
        return NotImplemented
    state[..., 0] = state[..., 1]  # It has one input more than a step needs.
    silu = _SILU[activation]
    return library.causal_conv1d_step(x[..., 0], weight, state[..., 1:], bias=bias, silu=silu)[
        ..., None
    ]


def torch_chunk_gated_delta_rule(q: Any, k: Any, v: Any, g: Any, beta: Any, **options: Any) -> Any:
    if _is_packed(options) or q.shape[-1] > 256 or not q.dtype == k.dtype == v.dtype:
        return NotImplemented
    state, normalize = options["initial_state"], options["use_qk_l2norm_in_kernel"]
    if q.shape[1] == 1 and state is not None and not _needs_gradient(q, k, v, g, beta, state):
        state = state.to(torch.float32, copy=True)
        q, k, v, g, beta = (x[:, 0] for x in (q, k, v, g, beta))
        return library.gated_delta_rule_step(q, k, v, g, beta, state, normalize=normalize)[
            :, None
        ], state
    final = options["output_final_state"]
    result = library.gated_delta_rule(
        q, k, v, g, beta, initial_state=state, normalize=normalize, final_state=final
    )
    return result if final else (result, None)


def mamba2_chunk_scan(x: Any, dt: Any, a: Any, b: Any, c: Any, **options: Any) -> Any:
    is_plain = options["z"] is None and options["dt_softplus"] and not _is_packed(options)
    if not is_plain or b.shape[-1] > 256 or not x.dtype == b.dtype == c.dtype:
        return NotImplemented
    low, high = options["dt_limit"]
    settings = {"dt_bias": options["dt_bias"], "softplus": True}
    if low > 0 or high < math.inf:
        dt = torch.nn.functional.softplus(dt.float() + settings["dt_bias"]).clamp(low, high)
        settings = {}
    settings |= {"initial_state": options["initial_states"], "d": options["D"]}
    return library.ssd(x, dt, a, b, c, final_state=options["return_final_states"], **settings)


def mamba2_selective_state_update(
    state: Any, x: Any, dt: Any, a: Any, b: Any, c: Any, d: Any, **options: Any
) -> Any:
    bias = options["dt_bias"]
    # The layer repeats each head's numbers along the head.
    repeats = all(t.stride(-1) == 0 for t in (dt, a, d, bias)) and a.stride(1) == 0
    is_plain = repeats and options["z"] is None and x.dtype == b.dtype == c.dtype
    if not is_plain or b.shape[-1] > 256 or _needs_gradient(state, x, dt, a, b, c, d, bias):
        return NotImplemented
    settings = {"d": d[:, 0], "dt_bias": bias[:, 0], "softplus": options["dt_softplus"]}
    return library.ssd_step(x, dt[..., 0], a[:, 0, 0], b, c, state, **settings)


_ALL: list[Any] = [causal_conv1d_fn, causal_conv1d_update, torch_chunk_gated_delta_rule]
_ALL += [mamba2_chunk_scan, mamba2_selective_state_update]
FUNCTIONS: dict[str, Any] = {function.__name__: function for function in _ALL}
FUNCTIONS["torch_recurrent_gated_delta_rule"] = torch_chunk_gated_delta_rule
