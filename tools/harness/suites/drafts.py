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


def uniform(*shape: int) -> Any:
    return torch.rand(shape, device=DEVICE)


def linear_attention(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(3)]
    q, k, v = map(first_head, (inputs[0].relu_(), inputs[1].relu_(), inputs[2]))
    weights = F.normalize((q @ k.T).tril(), p=1)
    flops = 4 * heads * length * size * (64 + size)
    return beside_triton("linear_attention", inputs, flops, lambda: weights @ v, first_head)


def attention_of(inputs: list[Any], mask: Any) -> Any:
    return F.scaled_dot_product_attention(*(x[:1].double() for x in inputs), mask)[0]


def chosen_blocks(heads: int, length: int, size: int, count: int) -> Setup:
    inputs, blocks = [normal(heads, length, size) for _ in range(3)], length // 128
    chosen = uniform(heads, blocks, blocks).topk(count).indices
    seen = F.one_hot(chosen[0], blocks).any(1).repeat_interleave(128, 0).repeat_interleave(128, 1)
    return beside_triton(
        "chosen_blocks",
        [*inputs, chosen.int()],
        4 * heads * size * length * count * 128,
        lambda: attention_of(inputs, seen),
        first_head,
    )


def distances(length: int) -> Any:
    """Of each key behind each query; infinite for a later key."""
    places = torch.arange(length, device=DEVICE, dtype=torch.float64)
    return (places[:, None] - places).where(places[:, None] >= places, math.inf)


def sloped_attention(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(3)]
    slopes = torch.linspace(-8, -1, heads, device=DEVICE).exp2()
    return beside_triton(
        "sloped_attention",
        [*inputs, slopes],
        2 * heads * size * length**2,
        lambda: attention_of(inputs, -slopes[0] * distances(length)),
        first_head,
    )


def key_gradients(heads: int, length: int, size: int) -> Setup:
    inputs = [normal(heads, length, size) for _ in range(4)]
    q, k, v, grad = map(first_head, inputs)
    logits = q @ k.requires_grad_().T / math.sqrt(size)
    logits = logits.masked_fill(distances(length).isinf(), -math.inf)
    out = logits.softmax(1) @ v.requires_grad_()
    # Only the first head is checked, so the others may have its statistics.
    statistics = logits.logsumexp(1) / math.log(2), (out * grad).sum(1)
    return beside_triton(
        "key_gradients",
        inputs + [x.detach().float().repeat(heads, 1) for x in statistics],
        4 * heads * size * length**2,
        lambda: torch.cat(torch.autograd.grad(out, [k, v], grad)),
        lambda both: torch.cat([first_head(x) for x in both]),
    )


def product_of(x: Any, w: Any) -> Any:
    return x[SAMPLED].double() @ w.double().T


def adapted_layer(m: int, n: int, k: int, rank: int) -> Setup:
    x, w, down, up = normal(m, k), normal(n, k), normal(rank, k), normal(n, rank, scale=0.2)
    magnitudes = uniform(n)
    return beside_triton(
        "adapted_layer",
        [x, w, down, up, magnitudes],
        2 * m * (n * k + rank * (n + k)),
        lambda: (product_of(x, w) + product_of(x, down) @ up.double().T) * magnitudes,
    )


def int8_layer(m: int, n: int, k: int) -> Setup:
    x, w = (normal(rows, k, scale=30).clamp(-127, 127).to(torch.int8) for rows in (m, n))
    of_x, of_w, bias = uniform(m), uniform(n) * 0.2 / math.sqrt(k), uniform(n) * 20
    return beside_triton(
        "int8_layer",
        [x, w, of_x, of_w, bias],
        2 * m * n * k,
        lambda: (product_of(x, w) * of_x[SAMPLED, None] * of_w + bias).clamp(0, 127).round(),
    )


def contrastive_loss(rows: int, width: int) -> Setup:
    x, y = normal(rows, width), normal(rows, width, scale=4 / math.sqrt(width))
    own = torch.arange(rows, device=DEVICE)[SAMPLED]
    return beside_triton(
        "contrastive_loss",
        [x, y],
        2 * rows**2 * width,
        lambda: F.cross_entropy(product_of(x, y), own, reduction="none"),
    )


def gated_update(m: int, n: int, k: int) -> Setup:
    x, w, gate, stream = normal(m, k), normal(n, k, scale=k**-0.5), normal(m, n), normal(m, n)
    return beside_triton(
        "gated_update",
        [x, w, gate, stream],
        2 * m * n * k,
        lambda: stream[SAMPLED] + gate[SAMPLED].double().sigmoid() * product_of(x, w),
    )


CASES: dict[Callable[..., Setup], str] = {
    linear_attention: "heads=256 length=4096 size=64",
    chosen_blocks: "heads=24 length=8192 size=128 count=12",
    sloped_attention: "heads=40 length=4096 size=128",
    key_gradients: "heads=64 length=4096 size=64",
    adapted_layer: "m=8192 n=3072 k=3072 rank=16",
    int8_layer: "m=8192 n=5120 k=2560",
    contrastive_loss: "rows=32768 width=128",
    gated_update: "m=12288 n=3072 k=2048",
}
KINDS = {kind.__name__: kind for kind in CASES}
SUITE = Suite(KINDS, lambda name: [f"{name} {CASES[KINDS[name]]}"], lambda name: kernels()[name])
