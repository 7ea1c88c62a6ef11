"""Attention for PyTorch, with gradients. `torch.compile` traces it with no graph break."""

import math
from typing import Any

import torch

import kiln
from kiln.torch import custom_op

__all__ = ["attention", "blocks_of", "multi_token_attention"]

_forward = custom_op(kiln.library.attention, outputs=2)
_SIDE = 128
_HIDDEN, _WHOLE, _PARTIAL = range(3)


def attention(
    q: Any, k: Any, v: Any, *, lse: bool = False, block_mask: Any = None, **options: Any
) -> Any:
    """Takes the options of the kernel `attention`. Gradients reach q, k, v and `sinks`.

    Under `torch.use_deterministic_algorithms`, they are the same on every run. `block_mask` is
    FlexAttention's; to use one many times, pass what `blocks_of` makes of it instead.
    """
    if block_mask is not None:
        is_packed = options.get("query_starts") is not None
        if not is_packed and tuple(block_mask.seq_lengths) != (q.shape[-2], k.shape[-2]):
            raise kiln.InputError(f"the block mask is for the lengths {block_mask.seq_lengths}")
        options |= blocks_of(block_mask)
    out, log_sums = _forward(q, k, v, lse=True, **options)
    return (out, log_sums) if lse else out


@torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
def blocks_of(block_mask: Any) -> dict[str, Any]:
    """The options `blocks` and `patterns` that mean the same as FlexAttention's `BlockMask`.

    It runs `mask_mod` on the partial blocks, and waits for the device.
    """
    lengths, sides = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    theirs = _kinds_in(block_mask)
    device = theirs.device

    # Each of our blocks takes the least and the greatest kind of those that it overlaps.
    least = most = theirs
    for axis, (length, side) in enumerate(zip(lengths, sides, strict=True), 2):
        places = torch.arange(0, -(-length // _SIDE) * _SIDE, math.gcd(side, _SIDE), device=device)
        own = places.clamp(max=length - 1) // side
        parts = [x.index_select(axis, own) for x in (least, most)]
        parts = [x.unflatten(axis, (-(-length // _SIDE), -1)) for x in parts]
        least, most = parts[0].amin(axis + 1), parts[1].amax(axis + 1)
    blocks = torch.where(least == most, most, _PARTIAL).int()

    def is_seen(batch: Any, head: Any, query: Any, key: Any) -> Any:
        kind = theirs[batch, head, query // sides[0], key // sides[1]]
        return (kind == _WHOLE) | (
            (kind == _PARTIAL) & block_mask.mask_mod(batch, head, query, key)
        )

    partial = (blocks == _PARTIAL).nonzero(as_tuple=True)
    if len(partial[0]) == 0:
        return {"blocks": blocks}
    queries, keys = (
        (numbers[:, None] * _SIDE + torch.arange(_SIDE, device=device)).clamp(max=length - 1)
        for numbers, length in zip(partial[2:], lengths, strict=True)
    )
    for_block = torch.vmap(torch.vmap(is_seen, (None, None, None, 0)), (None, None, 0, None))
    found = torch.vmap(for_block, chunk_size=1024)(*partial[:2], queries, keys)
    words = found.flatten(1).contiguous().view(torch.int64)
    patterns, numbers = words.unique(dim=0, return_inverse=True)
    blocks[partial] += numbers.int()
    return {"blocks": blocks, "patterns": patterns.view(torch.bool).view(-1, _SIDE, _SIDE)}


def _kinds_in(mask: Any) -> Any:
    """The kind of each of a `BlockMask`'s own blocks."""
    columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])
    kinds = mask.kv_indices.new_zeros(*mask.kv_num_blocks.shape, columns + 1)
    for kind, counts, indices in (
        (_PARTIAL, mask.kv_num_blocks, mask.kv_indices),
        (_WHOLE, mask.full_kv_num_blocks, mask.full_kv_indices),
    ):
        if counts is not None:
            is_used = torch.arange(indices.shape[-1], device=kinds.device) < counts[..., None]
            kinds.scatter_(-1, torch.where(is_used, indices, columns).long(), kind)
    return kinds[..., :columns]


def multi_token_attention(
    scores: Any, weight: Any, bias: Any = None, *, sparse: bool = False, **options: int
) -> Any:
    """Liger's: the causal softmax or sparsemax of scores[batch, heads, length, length], convolved
    over its last two axes, and masked again. `options` are the kernel `conv`'s.
    """
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
    normalize = kiln.library.sparsemax if sparse else kiln.library.softmax
    weights = normalize(scores.masked_fill(future, -torch.inf))
    return kiln.library["conv"](weights, weight, bias=bias, **options).tril()
