"""The cases of `tools/bench drafts`, whose kernels are in drafts.cpp."""

import functools
import importlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from harness.measure import DEVICE
from harness.suite import Setup, Suite

SAMPLED = slice(None, None, 61)


@functools.cache
def kernels() -> Any:
    return importlib.import_module("kiln").load(Path(__file__).with_suffix(".cpp"))


def normal(*shape: int, scale: float = 1) -> Any:
    return (torch.randn(shape, device=DEVICE) * scale).bfloat16()


def beside_triton(
    name: str,
    inputs: list[Any],
    flops: int,
    truth: Callable[[], Any],
    sample: Callable[[Any], Any] = lambda y: y[SAMPLED].double(),
) -> Setup:
    twins = importlib.import_module("harness.peers.triton_drafts")
    peers: dict[str, Any] = {
        "Triton " + ",".join(map(str, c)): functools.partial(getattr(twins, name), c, *inputs)
        for c in twins.CHOICES[name]
    }
    return Setup(name, inputs, {}, flops, peers, sample, truth, tuning_peers=False)


def first_head(x: Any) -> Any:
    return x[0].double()


def linear_attention(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(3)]
    q, k, v = map(first_head, inputs)
    flops = 4 * heads * length * size * (64 + size)
    return beside_triton(
        "linear_attention", inputs, flops, lambda: (q @ k.T).tril() @ v, first_head
    )


def sparse_attention(heads: int, length: int, size: int) -> Setup:
    """Each tile of queries sees from one to a third of the tiles of keys."""
    inputs, tiles = [normal(heads, length, size) for _ in range(3)], length // 128
    lists = torch.rand(tiles, tiles, device=DEVICE).argsort(1)
    counts = torch.randint(1, tiles // 3 + 2, (tiles,), device=DEVICE)
    seen = (lists.argsort(1) < counts[:, None]).repeat_interleave(128, 0).repeat_interleave(128, 1)
    return beside_triton(
        "sparse_attention",
        [*inputs, lists.int(), counts.int()],
        4 * heads * size * int(seen.sum()),
        lambda: F.scaled_dot_product_attention(*(x[:1].double() for x in inputs), seen)[0],
        first_head,
    )


def key_gradients(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(4)]
    q, k, v = (first_head(x).requires_grad_() for x in inputs[:3])
    logits, grad = q @ k.T / math.sqrt(size), first_head(inputs[3])
    out = logits.softmax(1) @ v
    # Only the first head is checked, so the others may have its statistics.
    statistics = logits.logsumexp(1) / math.log(2), (out * grad).sum(1)
    return beside_triton(
        "key_gradients",
        inputs + [x.detach().float().repeat(heads, 1) for x in statistics],
        8 * heads * size * length**2,
        lambda: torch.cat(torch.autograd.grad(out, (k, v), grad)),
        lambda gradients: torch.cat([first_head(x) for x in gradients]),
    )


def lora(m: int, n: int, k: int, rank: int) -> Setup:
    inputs = [normal(m, k), normal(n, k), normal(rank, k), normal(n, rank, scale=0.3)]
    x, w, down, up = (each.double() for each in inputs)
    flops = 2 * m * (n * k + rank * (n + k))
    return beside_triton("lora", inputs, flops, lambda: x[SAMPLED] @ (w + up @ down).T)


def int8_linear(m: int, n: int, k: int) -> Setup:
    x, w = (normal(rows, k, scale=30).clamp(-127, 127).to(torch.int8) for rows in (m, n))
    left, right = torch.rand(m, device=DEVICE), torch.rand(n, device=DEVICE)
    return beside_triton(
        "int8_linear",
        [x, w, left, right],
        2 * m * n * k,
        lambda: x[SAMPLED].double() @ w.double().T * left[SAMPLED, None] * right,
    )


def fp8_linear(m: int, n: int, k: int) -> Setup:
    x, w = (normal(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    left = torch.rand(k // 128, m, device=DEVICE)
    right = torch.rand(n // 128, k // 128, device=DEVICE)

    def truth() -> Any:
        weights = w.double() * right.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (x.double() * left.T.repeat_interleave(128, 1))[SAMPLED] @ weights.T

    return beside_triton("fp8_linear", [x, w, left, right], 2 * m * n * k, truth)


def gated_linear(m: int, n: int, k: int) -> Setup:
    inputs = [normal(m, k), normal(n, k, scale=k**-0.5), normal(n, k)]
    x, gate, up = (each.double() for each in inputs)
    return beside_triton(
        "gated_linear",
        inputs,
        4 * m * n * k,
        lambda: F.silu(x[SAMPLED] @ gate.T) * (x[SAMPLED] @ up.T),
    )


def partial_losses(m: int, n: int, k: int) -> Setup:
    x, w = normal(m, k), normal(n, k, scale=k**-0.5)
    setup = beside_triton(
        "partial_losses",
        [x, w],
        2 * m * n * k,
        lambda: (x[SAMPLED].double() @ w.double().T).unflatten(1, (-1, 1024)).logsumexp(2),
        lambda y: y.T[SAMPLED].double(),
    )
    setup.tolerance = 1e-4
    return setup


CASES: dict[Callable[..., Setup], str] = {
    linear_attention: "heads=256 length=2048 size=128",
    sparse_attention: "heads=32 length=8192 size=128",
    key_gradients: "heads=64 length=2048 size=128",
    lora: "m=8192 n=4096 k=4096 rank=16",
    int8_linear: "m=4096 n=8192 k=4096",
    fp8_linear: "m=4096 n=7168 k=4096",
    gated_linear: "m=4096 n=5632 k=2048",
    partial_losses: "m=4096 n=32768 k=2048",
}
KINDS = {kind.__name__: kind for kind in CASES}
SUITE = Suite(KINDS, lambda name: [f"{name} {CASES[KINDS[name]]}"], lambda name: kernels()[name])
