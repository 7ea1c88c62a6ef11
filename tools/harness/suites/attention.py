"""The cases of `tools/bench attention`: Kiln's call, its peers, and the result in float64."""

import functools
import importlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from harness.measure import DEVICE
from harness.peers import cute_dsl
from harness.suite import Setup, Suite, library

# The simulator gets a rehearsal at a small scale.
TOKENS, HIDDEN = (16384, 2048) if DEVICE == "cuda" else (256, 128)
ROWS_AT_ONCE = 1024


def normal(*shape: int) -> Any:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def exact_parts(q: Any, k: Any, v: Any, causal: int) -> Iterator[Any]:
    """The result, a few rows at a time to save memory. The last query is at the last key."""
    for first in range(0, q.shape[-2], ROWS_AT_ONCE):
        rows = q[..., first : first + ROWS_AT_ONCE, :]
        scores = rows.double() @ k.double().mT * q.shape[-1] ** -0.5
        if causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=DEVICE)
            scores = scores.masked_fill(~seen.tril(first + k.shape[-2] - q.shape[-2]), -torch.inf)
        yield scores.softmax(-1) @ v.double()


def exact(q: Any, k: Any, v: Any, causal: int) -> Any:
    return torch.cat(list(exact_parts(q, k, v, causal)), -2)


def cudnn(q: Any, k: Any, v: Any, causal: int) -> Any:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if DEVICE == "cuda" else SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, is_causal=bool(causal))


def forward(size: int, length: int, causal: int = 0) -> Setup:
    q, k, v = (normal(TOKENS // length, HIDDEN // size, length, size) for _ in range(3))
    return Setup(
        "attention",
        [q, k, v],
        {"causal": bool(causal)},
        4 * q.numel() * length / (2 if causal else 1),
        {"cudnn": lambda: cudnn(q, k, v, causal)} | cute_dsl.flash_attention(q, k, v, bool(causal)),
        lambda out: out[-1, -1],
        lambda: exact(q[-1, -1], k[-1, -1], v[-1, -1], causal),
    )


def plain(size: int, length: int, causal: int = 0) -> Setup:
    setup = forward(size, length, causal)
    setup.kernel = "attention_plain"
    if DEVICE == "cuda":
        triton = importlib.import_module("harness.peers.triton_attention").attention
        setup.peers = {"triton": functools.partial(triton, *setup.inputs, bool(causal))}
    return setup


def fp8(size: int, length: int, causal: int = 0, mean: int = 0) -> Setup:
    """Values with a `mean` make sums that keep growing, which the tensor cores round down."""
    setup = forward(size, length, causal)
    setup.inputs[2] += mean
    setup.peers = {"bf16": functools.partial(library("attention"), *setup.inputs, **setup.settings)}
    narrow = [x.to(torch.float8_e4m3fn) for x in setup.inputs]
    for wide, rounded in zip(setup.inputs, narrow, strict=True):
        wide.copy_(rounded)
    setup.inputs, setup.tolerance = narrow, 0.05
    return setup


def packed(size: int, causal: int = 0) -> Setup:
    """Random lengths from 1/32 to 1/2 of the tokens, against equal ones of a quarter."""
    equal = forward(size, TOKENS // 4, causal)
    chance = random.Random(1)
    lengths: list[int] = []
    while sum(lengths) < TOKENS:
        lengths.append(chance.randint(TOKENS // 32, TOKENS // 2))
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    q, k, v = (normal(sum(lengths), HIDDEN // size, size) for _ in range(3))
    flops = 4 * HIDDEN * sum(n * n for n in lengths) / (2 if causal else 1)
    last = slice(-lengths[-1], None)
    return Setup(
        "attention",
        [q, k, v],
        {"causal": bool(causal), "query_starts": starts},
        flops,
        {"equal": functools.partial(library("attention"), *equal.inputs, **equal.settings)},
        lambda out: out[last, 0],
        lambda: exact(q[last, 0], k[last, 0], v[last, 0], causal),
        scales={"equal": equal.flops / flops},
    )


def backward(size: int, length: int, causal: int = 0, deterministic: int = 0) -> Setup:
    setup = forward(size, length, causal)
    q, k, v = setup.inputs
    grad = normal(*q.shape)
    leaves = [x.detach().requires_grad_() for x in setup.inputs]
    theirs = cudnn(leaves[0], leaves[1], leaves[2], causal)

    def truth() -> Any:
        own = [x[-1, -1].double().requires_grad_() for x in (q, k, v)]
        parts = exact_parts(own[0], own[1], own[2], causal)
        for part, given in zip(parts, grad[-1, -1].double().split(ROWS_AT_ONCE), strict=True):
            part.backward(given)
        return torch.stack([x.grad for x in own])

    return Setup(
        "attention_backward",
        [grad, q, k, v, *library("attention")(q, k, v, **setup.settings, lse=True)],
        {"causal": bool(causal), "deterministic": bool(deterministic)},
        2.5 * setup.flops,
        {"cudnn": lambda: torch.autograd.grad(theirs, leaves, grad, retain_graph=True)},
        lambda gradients: torch.stack([x[-1, -1] for x in gradients]),
        truth,
    )


def paged(kernel: str, q: Any, caches: list[Any], length: int, value_size: int) -> Setup:
    """Pages in random order, against a kernel that copies as many bytes."""
    batch, heads, tokens, size = q.shape
    table = torch.randperm(len(caches[0]), device=DEVICE, dtype=torch.int32).view(batch, -1)
    lengths = torch.full([batch], length, device=DEVICE, dtype=torch.int32)
    moved = sum(x.nbytes for x in caches) + q.nbytes * (size + value_size) // size
    source = torch.randn(moved // 8, device=DEVICE)
    destination = torch.empty_like(source)

    def truth() -> Any:
        own = [x[table[-1]].view(table.shape[1], -1, *x.shape[-2:]) for x in caches]
        k, v = (x.transpose(0, 1).flatten(1, 2)[:, None] for x in (own[0], own[-1]))
        out = exact(q[-1].unflatten(0, (len(k), -1)), k, v[..., :value_size], causal=True)
        return out.flatten(0, 1)

    return Setup(
        kernel,
        [q, *caches, table, lengths],
        {},
        2 * batch * heads * tokens * length * (size + value_size),
        {"copy": lambda: torch.neg(source, out=destination)},
        lambda out: out[-1],
        truth,
        moved,
    )


def decode(batch: int, length: int, page: int = 64) -> Setup:
    caches = [normal(batch * length // page, 8, page, 128) for _ in range(2)]
    return paged("attention_decode", normal(batch, 32, 1, 128), caches, length, 128)


def mla(batch: int, length: int, heads: int, tokens: int) -> Setup:
    cache = normal(batch * length // 64, 64, 576)
    return paged("mla_decode", normal(batch, heads, tokens, 576), [cache], length, 512)


def standard_cases(kind: str) -> list[str]:
    def both(cases: list[str]) -> list[str]:
        return [case + causal for case in cases for causal in ("", " causal=1")]

    def grid(sizes: list[int], lengths: list[int]) -> list[str]:
        return both([f"size={size} length={length}" for size in sizes for length in lengths])

    every = grid([64, 128, 256], [1024, 4096, 16384])
    cases = {
        "forward": every,
        "backward": every,
        "fp8": [*grid([128, 256], [16384]), "size=128 length=16384 mean=1"],
        "packed": both(["size=128"]),
        "plain": grid([128], [1024, 4096, 16384]),
        "decode": [f"batch=64 length=8192 page={page}" for page in (16, 64)],
        "mla": [
            f"batch=128 length={length} {queries}"
            for length in (4096, 8192)
            for queries in ("heads=128 tokens=2", "heads=16 tokens=1")
        ],
    }
    return [f"{kind} {case}" for case in cases[kind]]


SUITE = Suite(
    {kind.__name__: kind for kind in (forward, fp8, packed, backward, plain, decode, mla)},
    standard_cases,
)
