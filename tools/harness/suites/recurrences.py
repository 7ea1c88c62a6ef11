"""The cases of `tools/bench recurrences`. All are in bf16."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from harness.measure import DEVICE, Run, as_tuple
from harness.suite import Setup, Suite

Function = Callable[..., Any]
CHECKED = 600  # Tokens. The first need none after them, and the gradients of the last none before.


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def uniform(*shape: int) -> Any:
    return torch.rand(shape, device=DEVICE)


def loop(q: Any, k: Any, v: Any, g: Any, beta: Any, *, erases: bool) -> Any:
    q, k = (x[..., None].repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = torch.zeros_like(k[:, 0]), []
    for t in range(v.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - (state * k[:, t]).sum(-2) if erases else v[:, t]
        state = state + k[:, t] * (beta[:, t, :, None] * error)[:, :, None]
        outputs.append((state * q[:, t]).sum(-2))
    return torch.stack(outputs, 1)


def setup(
    name: str, inputs: list[Any], values: int, plain: Function, peer: Function | None
) -> Setup:
    """A backward pass is checked by the gradient of input number `values`."""

    def exact(tokens: slice) -> list[Any]:
        return [(x[:1, tokens] if x.dim() > 2 else x).double() for x in inputs]

    if not name.endswith("_backward"):
        peers: dict[str, Run] = {"Triton": functools.partial(peer, *inputs)} if peer else {}
        first = slice(CHECKED)
        return Setup(
            name, inputs, {}, 0, peers, lambda y: y[:1, first], lambda: plain(*exact(first))
        )

    grad = torch.randn_like(inputs[values])

    def checked(gradients: Any) -> Any:
        return as_tuple(gradients)[values][:1, 8 - CHECKED :]

    def truth() -> Any:
        last = [x.requires_grad_() for x in exact(slice(-CHECKED, None))]
        return checked(torch.autograd.grad(plain(*last), last, grad[:1, -CHECKED:].double()))

    leaves = [x.detach().requires_grad_() for x in inputs]
    forward = functools.cache(lambda: peer and peer(*leaves))
    peers = {"Triton": lambda: torch.autograd.grad(forward(), leaves, grad, retain_graph=True)}
    return Setup(name, [grad, *inputs], {}, 0, peers if peer else {}, checked, truth)


def delta_rule(name: str, length: int, key_heads: int, heads: int, size: int = 128) -> Setup:
    q, k = (F.normalize(normal(1, length, key_heads, size), dim=-1) for _ in range(2))
    g, beta = -uniform(1, length, heads) / 16, uniform(1, length, heads)

    def plain(*given: Any) -> Any:
        return loop(*given, erases=True) * size**-0.5

    def peer(*given: Any) -> Any:
        return importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(*given)[0]

    return setup(name, [q, k, normal(1, length, heads, size), g, beta], 2, plain, peer)


def ssd(name: str, batch: int, length: int, heads: int, size: int = 64, state: int = 128) -> Setup:
    dt, a = uniform(batch, length, heads) / 8, -uniform(heads)
    b, c = (normal(batch, length, 1, state) for _ in range(2))

    def plain(x: Any, dt: Any, a: Any, b: Any, c: Any) -> Any:
        return loop(c, b, x, dt * a, dt, erases=False)

    def peer(*given: Any) -> Any:
        module = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
        return module.mamba_chunk_scan_combined(*given, chunk_size=256)

    return setup(name, [normal(batch, length, heads, size), dt, a, b, c], 0, plain, peer)


def causal_conv1d(name: str, batch: int, length: int, channels: int, width: int = 4) -> Setup:
    def plain(x: Any, weight: Any) -> Any:
        padded = F.pad(x, (0, 0, width - 1, 0))
        return F.silu((padded.unfold(1, width, 1) * weight).sum(-1))

    x = normal(batch, length, channels)
    case = setup(name, [x, normal(channels, width)], 0, plain, None)
    case.settings, case.bytes = {"silu": True}, x.nbytes * len(case.inputs)
    source, target = (normal(case.bytes // 4) for _ in range(2))
    case.peers = {"copy": lambda: target.copy_(source)}
    return case


def sample(rows: int, vocabulary: int, top_k: int, percent: int) -> Setup:
    logits, k, p = normal(rows, vocabulary) * 3, top_k or vocabulary, percent / 100
    settings = {"top_k": torch.full((rows,), top_k, device=DEVICE) if top_k else None, "seed": 1}
    settings["top_p"] = torch.full((rows,), p, device=DEVICE) if p < 1 else None

    def kept(values: Any) -> Any:
        weights = values.float().softmax(-1)
        return weights * (weights.cumsum(-1) - weights < p)

    def peer() -> Any:
        values, tokens = logits.topk(k) if top_k else logits.sort(descending=True)
        weights = kept(values)
        return tokens.gather(
            1, (weights / torch.empty_like(weights).exponential_()).argmax(-1, True)
        )

    def is_kept(tokens: Any) -> Any:
        # Equal logits stay together, and the count allows one more for the sum's rounding.
        values = logits.sort(descending=True)[0]
        count = (kept(values.masked_fill(values < values[:, k - 1 : k], -torch.inf)) > 0).sum(
            -1, True
        )
        least = values.gather(1, count.clamp(max=vocabulary - 1))
        return (logits.gather(1, tokens.view(-1, 1)) >= least).float()

    def flashinfer() -> Any:
        sampling = importlib.import_module("flashinfer.sampling")
        if top_k:
            return sampling.top_k_top_p_sampling_from_logits(logits.float(), k, p).long()
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits.float()), p).long()

    truth, peers = torch.ones(rows, 1, device=DEVICE), {"PyTorch": peer, "FlashInfer": flashinfer}
    return Setup("sample", [logits], settings, 0, peers, is_kept, lambda: truth)


SIZES = {
    "gated_delta_rule": ["length=32768 key_heads=16 heads=64"],
    "gated_delta_rule_backward": [f"length=32768 key_heads=16 heads={n}" for n in (32, 64)],
    "ssd": ["batch=4 length=8192 heads=80"],
    "causal_conv1d": ["batch=4 length=8192 channels=8192"],
    "sample": [f"rows=64 vocabulary=128256 top_k={k} percent={p}" for k, p in [(0, 90), (50, 90)]],
}
MODELS: dict[str, Function] = {"gated_delta_rule": delta_rule, "ssd": ssd}
MODELS["causal_conv1d"] = causal_conv1d
KINDS: dict[str, Callable[..., Setup]] = {
    stem + suffix: functools.partial(model, stem + suffix)
    for stem, model in MODELS.items()
    for suffix in ("", "_backward")
}


def standard_cases(kind: str) -> list[str]:
    return [f"{kind} {sizes}" for sizes in SIZES.get(kind) or SIZES[kind.removesuffix("_backward")]]


SUITE = Suite(
    KINDS | {"sample": sample},
    standard_cases,
    host_cycles=3_000_000,  # Autograd and the peers are slow to enqueue.
)
