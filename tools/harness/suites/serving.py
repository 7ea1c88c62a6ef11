"""The cases of `tools/bench serving`: paged and sparse attention, in bf16."""

import functools
import importlib
import itertools
import random
from typing import Any

import torch
from torch.nn.attention import flex_attention as flex

from harness.measure import DEVICE, Run
from harness.suite import Setup, Suite, library
from harness.suites.attention import cudnn, exact, normal

HEADS, KEY_HEADS, SIZE = 32, 8, 128
FP8 = torch.float8_e4m3fn


def integers(values: Any) -> Any:
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def paged(
    decodes: int, length: int, page: int, prompts: int = 0, new: int = 0, fp8: int = 0
) -> Setup:
    """Lengths lie within half of `length` of it. Each prompt has about `new` tokens more."""
    chance = random.Random(1)
    counts = [1] * decodes + [chance.randint(new // 2, new * 3 // 2) for _ in range(prompts)]
    lengths = [count + chance.randint(length // 2, length * 3 // 2) for count in counts]
    pages = [-(-n // page) for n in lengths]
    order = torch.randperm(sum(pages), device=DEVICE, dtype=torch.int32)
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
    q, starts = normal(sum(counts), HEADS, SIZE), integers([0, *itertools.accumulate(counts)])
    k, v = (normal(sum(pages), page, KEY_HEADS, SIZE).to(FP8 if fp8 else q.dtype) for _ in range(2))

    @functools.cache
    def planned(name: str, **options: Any) -> Any:
        space = torch.zeros(512 << 20, dtype=torch.uint8, device=DEVICE)
        wrapper = getattr(importlib.import_module("flashinfer"), name)(space, "NHD", **options)
        last = integers((n - 1) % page + 1 for n in lengths)
        pieces = [integers([0, *itertools.accumulate(pages)]), order, last, HEADS, KEY_HEADS, SIZE]
        types = {"q_data_type": q.dtype, "kv_data_type": k.dtype}
        if "Decode" in name:
            wrapper.plan(*pieces, page, **types)
        else:
            wrapper.plan(starts, *pieces, page, causal=True, **types)
        return wrapper

    def flashinfer(name: str, **options: Any) -> Run:
        return lambda: planned(f"Batch{name}WithPagedKVCacheWrapper", **options).run(q, (k, v))

    peers = {"FlashInfer, fa2": flashinfer("Prefill", backend="fa2")}
    if not fp8:
        peers["FlashInfer, fa3"] = flashinfer("Prefill", backend="fa3")
    if not prompts:
        peers["FlashInfer, decode"] = flashinfer("Decode")

    def truth() -> Any:
        own = (x[table[-1]].flatten(0, 1)[: lengths[-1]].transpose(0, 1)[:, None] for x in (k, v))
        rows = q[-counts[-1] :].transpose(0, 1).unflatten(0, (KEY_HEADS, -1))
        return exact(rows, next(own), next(own), causal=True).flatten(0, 1).transpose(0, 1)

    seen = sum(count * (n - count / 2) for count, n in zip(counts, lengths, strict=True))
    return Setup(
        "attention_paged",
        [q, k.transpose(1, 2), v.transpose(1, 2), table, integers(lengths), starts],
        {},
        4 * seen * HEADS * SIZE,
        peers,
        lambda out: out[-counts[-1] :],
        truth,
        2 * (k.nbytes + q.nbytes),
        rotation=1 + min(100_000_000 // k.nbytes, 3),
    )


def sparse_mla(tokens: int, keys: int, chosen: int = 2048, heads: int = 128) -> Setup:
    q, cache = normal(tokens, heads, 576), normal(keys, 576)
    indices = torch.rand(tokens, keys, device=DEVICE).topk(chosen).indices.int()
    own = cache[indices[-1]]
    flops = 2 * tokens * heads * chosen * (576 + 512)
    truth = functools.partial(exact, q[-1], own, own[:, :512], 0)
    return Setup("sparse_mla", [q, cache, indices], {}, flops, {}, lambda out: out[-1], truth)


def indexer(tokens: int, keys: int, heads: int = 64) -> Setup:
    """The tokens are the last of a sequence."""
    q, k = normal(tokens, heads, SIZE).to(FP8), normal(keys, SIZE).to(FP8)
    weights, scale = normal(tokens, heads).float(), normal(keys).float().abs()
    scores = weights[-1] @ (q[-1].float() @ k.float().T).relu() * scale
    return Setup(
        "sparse_mla_indexer",
        [q, k, weights],
        {"k_scale": scale, "ends": integers(range(keys - tokens + 1, keys + 1))},
        2 * tokens * heads * SIZE * (keys - tokens / 2),
        {},
        lambda chosen: scores[chosen[-1]].sort().values,
        lambda: scores.topk(min(2048, keys)).values.flip(0),
    )


def mla_prefill(length: int, heads: int = 32) -> Setup:
    q, k, v = (normal(16384 // length, heads, length, size) for size in (192, 192, 128))
    k[..., 128:] = k[:, :1, :, 128:].clone()
    parts = [x.contiguous() for x in (q[..., :128], q[..., 128:], k[..., :128], k[:, :1, :, 128:])]
    return Setup(
        "mla_prefill",
        [*parts, v],
        {},
        (q.numel() + v.numel()) * length,
        {"cuDNN, joined": lambda: cudnn(q, k, v, 1)},
        lambda out: out[-1, -1],
        lambda: exact(q[-1, -1], k[-1, -1], v[-1, -1], 1),
    )


def mask_named(name: str, length: int) -> Any:
    draws = torch.rand(length, generator=torch.Generator().manual_seed(1)).to(DEVICE)
    document = (draws < 1 / 2048).cumsum(0)
    blocks = draws[: (length // 128) ** 2].view(length // 128, -1) < 0.25
    return {
        "window": lambda b, h, q, k: (q >= k) & (q - k < 1024),
        "documents": lambda b, h, q, k: (q >= k) & (document[q] == document[k]),
        "random": lambda b, h, q, k: blocks[q // 128, k // 128] | (q // 128 == k // 128),
    }[name]


def blocks(mask: str, length: int = 16384, size: int = SIZE, backward: int = 0) -> Setup:
    q, k, v, grad = (normal(1, 2048 // size, length, size) for _ in range(4))
    given = (mask_named(mask, length), None, None, length, length, DEVICE)
    theirs = flex.create_block_mask(*given)
    options = importlib.import_module("kiln.attention").blocks_of(theirs)
    flops = 4 * q.numel() * length * (1 - theirs.sparsity() / 100)
    peer = torch.compile(flex.flex_attention, dynamic=False)

    def truth() -> Any:
        own = [x[0, -1].float().requires_grad_() for x in (q, k, v)]
        scores = (own[0] @ own[1].T * size**-0.5).masked_fill(~flex.create_mask(*given)[0, 0], -1e9)
        out = scores.softmax(-1) @ own[2]
        return (
            torch.stack(torch.autograd.grad(out, own, grad[0, -1].float()))
            if backward
            else out.detach()
        )

    if not backward:
        peers: dict[str, Run] = {"FlexAttention": lambda: peer(q, k, v, block_mask=theirs)}
        return Setup("attention", [q, k, v], options, flops, peers, lambda out: out[0, -1], truth)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = functools.cache(lambda: peer(*leaves, block_mask=theirs))
    return Setup(
        "attention_backward",
        [grad, q, k, v, *library("attention")(q, k, v, lse=True, **options)],
        options,
        2.5 * flops,
        {"FlexAttention": lambda: torch.autograd.grad(out(), leaves, grad, retain_graph=True)},
        lambda gradients: torch.stack([x[0, -1] for x in gradients]),
        truth,
    )


BATCHES = [
    "decodes=64 length=4096",
    "decodes=4 length=16384",
    "decodes=48 length=2048 prompts=2 new=1024",
]
BATCHES += ["decodes=128 length=4096 prompts=1 new=256", "decodes=0 length=0 prompts=4 new=4096"]
CASES = {
    "paged": [f"{batch} page={page}" for batch in BATCHES for page in (1, 16, 64)]
    + [f"{batch} page=16 fp8=1" for batch in BATCHES[:3:2]]
    + ["decodes=24 length=8192 page=16", "decodes=32 length=2048 prompts=1 new=512 page=16"],
    "sparse_mla": ["tokens=4096 keys=8192", "tokens=4096 keys=32768", "tokens=64 keys=65536"],
    "indexer": ["tokens=4096 keys=8192", "tokens=2048 keys=32768"],
    "mla_prefill": ["length=2048", "length=16384"],
    "blocks": [f"mask={m} backward={b}" for b in (0, 1) for m in ("window", "documents", "random")],
}
SUITE = Suite(
    {kind.__name__: kind for kind in (paged, sparse_mla, indexer, mla_prefill, blocks)},
    lambda kind: [f"{kind} {case}" for case in CASES[kind]],
    host_cycles=1_000_000,  # The peers are slow to enqueue.
)
