"""The cases of `tools/bench shapes`: Kiln's call, PyTorch's back ends, and the result in f32."""

import argparse
import functools
import importlib
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.measure import DEVICE, Run
from harness.peers.pytorch import FUNCTIONS
from harness.suite import Setup, Suite, run, with_options
from harness.suites import draws, products
from harness.suites.products import STRIDE, normal

ATTENTION_BACK_ENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def rotated(setup: Setup, tuning_peers: bool = False) -> Setup:
    """Takes enough sets of inputs to fill L2 three times."""
    size = sum(x.nbytes for x in setup.inputs)
    setup.rotation = min(160_000_000 // size + 1, 96) if DEVICE == "cuda" else 1
    setup.tuning_peers = tuning_peers
    return setup


def blas_back_ends(run: Run) -> dict[str, Run]:
    def with_library(name: str) -> Any:
        torch.backends.cuda.preferred_blas_library(name)
        return run()

    names = ("cublas", "cublaslt") if DEVICE == "cuda" else ("default",)
    return {name: functools.partial(with_library, name) for name in names}


def some_rows(x: Any) -> Any:
    return x[..., ::STRIDE, :].float()


def linear(tokens: int, n: int, k: int) -> Setup:
    x, w = normal(tokens, k), normal(n, k)
    peers = blas_back_ends(lambda: F.linear(x, w))

    def truth() -> Any:
        return some_rows(x) @ w.float().T

    return rotated(Setup("linear", [x, w], {}, 2 * tokens * n * k, peers, some_rows, truth))


def product(m: int, n: int, k: int, batch: int = 0, order: str = "nt") -> Setup:
    """`order` has a `t` for each operand that is stored transposed."""
    lead = [batch] if batch else []
    a = normal(*lead, k, m).mT if order[0] == "t" else normal(*lead, m, k)
    b = normal(*lead, n, k).mT if order[1] == "t" else normal(*lead, k, n)
    flops, peers = 2 * a.numel() * n, blas_back_ends(lambda: a @ b)
    return rotated(
        Setup("matmul", [a, b], {}, flops, peers, some_rows, lambda: some_rows(a) @ b.float())
    )


def int4(tokens: int, n: int, k: int) -> Setup:
    return rotated(products.int4(tokens, n, k), tuning_peers=True)


def attend(back_end: Any, q: Any, k: Any, v: Any, causal: bool) -> Any:
    with sdpa_kernel(back_end):
        return FUNCTIONS["attention"](q, k, v, causal)


def attention(
    batch: int, heads: int, kv_heads: int, size: int, queries: int, keys: int, causal: int = 0
) -> Setup:
    q = normal(batch, heads, queries, size)
    k, v = (normal(batch, kv_heads, keys, size) for _ in range(2))
    inputs = [q, k, v]
    peers: dict[str, Run] = {
        name: functools.partial(attend, back_end, q, k, v, bool(causal))
        for name, back_end in ATTENTION_BACK_ENDS.items()
    }

    def last_head(x: Any) -> Any:
        return x[-1:, -1:].float()

    def truth() -> Any:
        return FUNCTIONS["attention"](*map(last_head, inputs), bool(causal))

    flops = 4 * q.numel() * keys / (2 if causal else 1)
    settings = {"causal": bool(causal)}
    return rotated(Setup("attention", inputs, settings, flops, peers, last_head, truth))


def training(**sizes: int) -> Setup:
    """Attention's forward and backward passes, through autograd."""
    setup = attention(**sizes)
    q, k, v = setup.inputs
    grad, group = normal(*q.shape), q.shape[1] // k.shape[1]

    def gradients(forward: Callable[..., Any], *inputs: Any, **settings: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = forward(*leaves, **settings)
        return torch.autograd.grad(out, leaves, grad[-len(out) :, -out.shape[1] :].to(out.dtype))

    def last_group(tensors: Any) -> list[Any]:
        return [x[-1:, -n:].float() for x, n in zip(tensors, (group, 1, 1), strict=True)]

    def truth() -> Any:
        def repeated(q: Any, k: Any, v: Any, causal: bool) -> Any:
            return FUNCTIONS["attention"](q, k.expand_as(q), v.expand_as(q), causal)

        return torch.cat(gradients(repeated, *last_group(setup.inputs), **setup.settings), 1)

    ours = importlib.import_module("kiln.attention").attention
    setup.through = functools.partial(gradients, ours)
    setup.peers = {
        name: functools.partial(
            gradients, functools.partial(attend, end), q, k, v, **setup.settings
        )
        for name, end in ATTENTION_BACK_ENDS.items()
    }
    setup.sample, setup.truth = lambda found: torch.cat(last_group(found), 1), truth
    setup.flops *= 3.5
    return setup


def rows(op: str, count: int, length: int, **settings: int) -> Setup:
    weights = [normal(length) for _ in range({"rms_norm": 1, "layer_norm": 2}.get(op, 0))]
    x = normal(count, length)

    def sample(result: Any) -> Any:
        # Equal elements may be found in any order, so what the indices point to is compared.
        if op in ("top_k", "argmax"):
            indices = result[1] if op == "top_k" else result[:, None]
            result = x[::STRIDE].gather(1, indices[::STRIDE])
            return result.float()
        return some_rows(result)

    def truth() -> Any:
        return sample(FUNCTIONS[op](x.float(), *(w.float() for w in weights), **settings))

    peers = {"eager": lambda: FUNCTIONS[op](x, *weights, **settings)}
    return rotated(Setup(op, [x, *weights], dict(settings), 0, peers, sample, truth, x.nbytes))


def conv(
    batch: int, side: int, channels: int, filters: int, window: int, stride: int, groups: int
) -> Setup:
    """Channels come last. Patches have no padding, and other windows are centred."""
    x, w = normal(batch, side, side, channels), normal(filters, window, window, channels // groups)
    settings = {"stride": stride, "groups": groups, "padding": window // 2 * (stride < window)}

    def peer(x: Any, w: Any) -> Any:
        torch.backends.cudnn.benchmark = x.dtype == torch.bfloat16
        return F.conv2d(x.movedim(3, 1), w.movedim(3, 1), **settings).movedim(1, 3)

    setup = Setup(
        "conv",
        [x, w],
        settings | {"channels_last": True},
        2 * batch * (side // stride) ** 2 * w.numel(),
        {"cudnn": lambda: peer(x, w)},
        lambda y: y[-1:].float(),
        lambda: peer(x[-1:].float(), w.float()),
    )
    return rotated(setup, tuning_peers=True)


KINDS: dict[str, Callable[..., Setup]] = {
    kind.__name__: kind for kind in (linear, product, int4, attention, training, rows, conv)
}


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    def cases(kind: str) -> list[str]:
        return draws.cases(kind, request.seed, request.count)

    suite = Suite(KINDS, cases, in_graphs=True)
    with_options(parser, suite)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--count", type=int, default=24, help="cases of each kind")
    request = parser.parse_args(words)
    if request.kinds != ["-"]:
        print(f"seed {request.seed}", file=sys.stderr)
    return run(suite, request)
