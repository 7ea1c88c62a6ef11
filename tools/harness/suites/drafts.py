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


def retention(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(3)]
    decays = -(0.002 + 0.05 * torch.rand(heads, device=DEVICE))
    q, k, v = map(first_head, inputs)
    places = torch.arange(length, device=DEVICE)
    fading = ((places[:, None] - places).double() * decays[0]).exp2().tril()
    flops = 4 * heads * length * size * (64 + size)
    return beside_triton(
        "retention", [*inputs, decays], flops, lambda: (q @ k.T * fading) @ v, first_head
    )


def attention_of(inputs: list[Any], mask: Any) -> Any:
    return F.scaled_dot_product_attention(*(x[:1].double() for x in inputs), mask)[0]


def local_attention(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(3)]
    block = torch.arange(length, device=DEVICE) // 128
    seen = ((block[:, None] - block < 8) | (block == 0)).tril()
    flops = 4 * heads * size * int(seen.sum())
    return beside_triton(
        "local_attention", inputs, flops, lambda: attention_of(inputs, seen), first_head
    )


def biased_attention(heads: int, length: int, size: int) -> Setup:
    inputs, bias = [normal(heads, length, size) for _ in range(3)], normal(length, length)
    return beside_triton(
        "biased_attention",
        [*inputs, bias],
        4 * heads * size * length**2,
        lambda: attention_of(inputs, bias.double()),
        first_head,
    )


def query_gradient(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(4)]
    q, k, v, grad = map(first_head, inputs)
    logits = q.requires_grad_() @ k.T / math.sqrt(size)
    out = logits.softmax(1) @ v
    # Only the first head is checked, so the others may have its statistics.
    statistics = logits.logsumexp(1) / math.log(2), (out * grad).sum(1)
    return beside_triton(
        "query_gradient",
        inputs + [x.detach().float().repeat(heads, 1) for x in statistics],
        6 * heads * size * length**2,
        lambda: torch.autograd.grad(out, q, grad)[0],
        first_head,
    )


def adapters(m: int, n: int, k: int, rank: int) -> Setup:
    inputs = [normal(m, k), normal(n, k), normal(m, rank), normal(8, n, rank, scale=4)]
    choices = torch.randint(8, (m // 128,), device=DEVICE, dtype=torch.int32)

    def truth() -> Any:
        x, w, low, ups = (each.double() for each in inputs)
        added = low.unflatten(0, (-1, 128)) @ ups[choices].mT
        return x[SAMPLED] @ w.T + added.flatten(0, 1)[SAMPLED]

    return beside_triton("adapters", [*inputs, choices], 2 * m * n * (k + rank), truth)


def int8_groups(m: int, n: int, k: int) -> Setup:
    numbers = [normal(rows, k, scale=30).clamp(-127, 127).to(torch.int8) for rows in (m, n)]
    scales = [torch.rand(k // 128, rows, device=DEVICE) for rows in (m, n)]
    x, w = (
        a.double() * b.T.repeat_interleave(128, 1) for a, b in zip(numbers, scales, strict=True)
    )
    return beside_triton("int8_groups", numbers + scales, 2 * m * n * k, lambda: x[SAMPLED] @ w.T)


def logit_gradient(m: int, n: int, k: int) -> Setup:
    x, w = normal(m, k), normal(n, k, scale=4 * k**-0.5)
    targets = torch.randint(n, (m,), device=DEVICE, dtype=torch.int32)
    return beside_triton(
        "logit_gradient",
        [x, w, (x.float() @ w.float().T).logsumexp(1), targets],
        2 * m * n * k,
        lambda: (
            (x[SAMPLED].double() @ w.double().T).softmax(1) - F.one_hot(targets[SAMPLED].long(), n)
        ),
    )


def fused_layers(rows: int, width: int, hidden: int) -> Setup:
    inputs = [normal(rows, width), normal(hidden, width), normal(width, hidden)]
    x, up, down = (each.double() for each in inputs)
    flops = 4 * rows * width * hidden
    return beside_triton(
        "fused_layers", inputs, flops, lambda: (x[SAMPLED] @ up.T).relu().square() @ down.T
    )


CASES: dict[Callable[..., Setup], str] = {
    retention: "heads=128 length=4096 size=128",
    local_attention: "heads=48 length=8192 size=64",
    biased_attention: "heads=96 length=2048 size=64",
    query_gradient: "heads=40 length=3072 size=128",
    adapters: "m=6144 n=5120 k=2560 rank=32",
    int8_groups: "m=4096 n=6144 k=4096",
    logit_gradient: "m=4096 n=32768 k=1024",
    fused_layers: "rows=131072 width=256 hidden=1024",
}
KINDS = {kind.__name__: kind for kind in CASES}
SUITE = Suite(KINDS, lambda name: [f"{name} {CASES[KINDS[name]]}"], lambda name: kernels()[name])
