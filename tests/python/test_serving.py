"""Paged and sparse attention, against their definitions in f64."""

import itertools

import pytest

import kiln

torch = pytest.importorskip("torch")
from kiln import library  # noqa: E402

pytestmark = pytest.mark.usefixtures("default_device")
FP8 = torch.float8_e4m3fn


def normal(*shape):
    return torch.randn(shape).bfloat16()


def assert_rows_close(ours, truth, tolerance=0.012):
    error, size = ((x.double()).norm(dim=-1) for x in (ours - truth, truth))
    assert (error <= tolerance * (size + size.mean())).all()


def attend(q, k, v, seen, sinks=None):
    """For [tokens, heads, size]. Gives zeros for a row that sees nothing."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * q.shape[-1] ** -0.5
    scores = scores.masked_fill(~seen, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    lse = lse if sinks is None else lse.logaddexp(sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse).exp().nan_to_num(), v), lse[..., 0].T


class Batch:
    """Pages in random order, with NaN in every slot that no key has, and -1 for unused pages."""

    def __init__(self, new, lengths, page, size=64, dtype=torch.bfloat16):
        counts = [-(-length // page) for length in lengths]
        order = torch.randperm(sum(counts) + 2).int()
        self.table = torch.full((len(new), max(counts) + 1), -1, dtype=torch.int32)
        self.starts = torch.tensor([0, *itertools.accumulate(new)])
        self.lengths, self.keys = torch.tensor(lengths), []
        # Heads lie inside the slots, as in FlashInfer's default layout.
        caches = torch.full((2, len(order), page, 2, size), torch.nan)
        for i, (length, pages) in enumerate(zip(lengths, order[2:].split(counts), strict=True)):
            self.table[i, : len(pages)] = pages
            places = torch.arange(length)
            self.keys.append(torch.randn(2, length, 2, size).to(dtype).float())
            caches[:, pages[places // page], places % page] = self.keys[-1]
        self.k, self.v = caches.to(dtype).transpose(2, 3)
        self.q = normal(sum(new) + 3, 6, size)

    def arguments(self):
        return self.q, self.k, self.v, self.table, self.lengths, self.starts

    def truth(self, causal=True, window=None, sinks=None, k_scale=1, v_scale=1):
        out = torch.zeros(self.q.shape, dtype=torch.float64)
        lse = torch.full(self.q.shape[:2], -torch.inf, dtype=torch.float64)
        for (k, v), (begin, end) in zip(self.keys, itertools.pairwise(self.starts), strict=True):
            behind = torch.arange(len(k) - (end - begin), len(k))[:, None] - torch.arange(len(k))
            seen = ((behind >= 0) | (not causal)) & (behind.abs() < (window or 1e9))
            scaled = k * torch.as_tensor(k_scale).reshape(-1, 1), v * v_scale
            out[begin:end], lse[begin:end] = attend(self.q[begin:end], *scaled, seen, sinks)
        return out, lse


MIXED, DECODING = ([1, 70, 0, 3, 1], [900, 205, 17, 3, 1]), ([1, 1, 0, 2], [777, 64, 0, 130])


@pytest.mark.parametrize(
    ("lengths", "page", "options"),
    [
        (MIXED, 1, {}),
        (MIXED, 16, {"causal": False}),
        (MIXED, 5, {"window": 50, "sinks": True}),
        (DECODING, 1, {"sinks": True}),
        (DECODING, 64, {}),
    ],
)
def test_a_mixed_batch_attends_over_pages_of_any_size(lengths, page, options):
    batch = Batch(*lengths, page)
    options = options | ({"sinks": torch.randn(6) + 4} if "sinks" in options else {})
    out, lse = library.attention_paged(*batch.arguments(), lse=True, **options)
    truth, true_lse = batch.truth(**options)
    assert_rows_close(out, truth)
    torch.testing.assert_close(lse.double(), true_lse, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lengths", [[5000, 1], [3300, 0], [1700, 1500]])
def test_a_few_long_sequences_share_their_keys_among_one_wave_of_blocks(lengths, request):
    kiln.simulate(sms=24)
    request.addfinalizer(kiln.simulate)
    batch = Batch([1, min(lengths[1], 1)], lengths, 16)
    out, lse = library.attention_paged(*batch.arguments(), lse=True)
    truth, true_lse = batch.truth()
    assert_rows_close(out, truth)
    torch.testing.assert_close(lse.double(), true_lse, atol=1e-3, rtol=0)


@pytest.mark.parametrize("lengths", [MIXED, DECODING])
def test_a_cache_of_fp8_has_a_scale_for_all_heads_or_for_each(lengths):
    batch = Batch(*lengths, 16, dtype=FP8)
    scales = {"k_scale": torch.tensor([0.5, 1.7]), "v_scale": torch.tensor(3.0)}
    assert_rows_close(
        library.attention_paged(*batch.arguments(), **scales), batch.truth(**scales)[0]
    )


def test_with_batch_invariance_a_sequence_gives_the_same_bits_alone():
    batch, kernel = Batch(*MIXED, 16), library.attention_paged.configured(batch_invariant=1)
    alone = kernel(
        batch.q[:1], batch.k, batch.v, batch.table[:1], batch.lengths[:1], batch.starts[:2]
    )
    assert torch.equal(alone, kernel(*batch.arguments())[:1])


def test_decoding_takes_pages_of_one_key():
    batch = Batch([1, 1], [300, 7], 1)
    out = library.attention_decode(batch.q[:2, :, None], *batch.arguments()[1:5])
    assert_rows_close(out[:, :, 0], batch.truth()[0][:2])


def rotated(x, cos, sin, interleaved):
    width = 2 * cos.shape[-1]
    pairs = x[..., :width].double().unflatten(-1, (-1, 2) if interleaved else (2, -1))
    a, b = pairs.unbind(-1 if interleaved else -2)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)


@pytest.mark.parametrize(
    ("pairs", "interleaved", "dtype"),
    [(32, False, torch.bfloat16), (8, True, FP8), (0, False, torch.bfloat16)],
)
def test_appending_rotates_and_changes_only_the_new_slots(pairs, interleaved, dtype):
    batch = Batch([2, 0, 9], [30, 4, 9], 3, dtype=dtype)
    k, v, angles = normal(14, 2, 64), normal(14, 2, 64), torch.randn(30, pairs)
    options = (
        {"cos": angles.cos(), "sin": angles.sin(), "interleaved": interleaved} if pairs else {}
    )
    scale = torch.tensor([0.25, 2.0])
    expected = [x.double() for x in (batch.q, batch.k, batch.v)]
    for token, (i, at) in enumerate([(0, 28), (0, 29), *((2, n) for n in range(9))]):
        turn = angles[at].cos(), angles[at].sin(), interleaved
        slot = (batch.table[i, at // 3], slice(None), at % 3)
        expected[0][token] = rotated(batch.q[token], *turn) if pairs else batch.q[token]
        expected[1][slot] = (rotated(k[token], *turn) if pairs else k[token]) / scale[:, None]
        expected[2][slot] = v[token]
    q = library.append_to_cache(batch.q, k, v, *batch.arguments()[1:], k_scale=scale, **options)
    for ours, truth in zip((q, batch.k, batch.v), expected, strict=True):
        rounding = torch.finfo(ours.dtype).eps / 2
        torch.testing.assert_close(
            ours.double(),
            truth,
            rtol=rounding,
            atol=2e-3 if ours.dtype == FP8 else 1e-6,
            equal_nan=True,
        )


def packed_for_flash_mla(cache):
    """The 656 bytes of each key, and what they stand for."""
    groups = cache[:, :512].float().view(-1, 4, 128)
    scales = groups.abs().amax(-1, keepdim=True) / 448
    codes = (groups / scales).to(FP8)
    parts = (codes.flatten(1), scales.flatten(1), cache[:, 512:].contiguous())
    wide = torch.cat([(codes.float() * scales).flatten(1).bfloat16(), parts[2]], 1)
    return torch.cat([part.view(torch.uint8) for part in parts], 1), wide


@pytest.mark.parametrize(("keys", "is_packed"), [(200, False), (200, True), (1000, True)])
def test_sparse_mla_skips_holes_and_counts_repeats(keys, is_packed):
    q, cache, indices = normal(3, 20, 576), normal(keys, 576), torch.randint(1, keys, (3, 270))
    indices[0, 5:200:3], indices[1], indices[2, :4] = -1, -1, 7
    cache[0] = torch.nan
    given, cache = packed_for_flash_mla(cache) if is_packed else (cache, cache)
    out, lse = library.sparse_mla(q, given.view(-1, 8, given.shape[1]), indices.int(), lse=True)
    for token, row in enumerate(indices):
        own = cache[row[row >= 0], None]
        truth, true_lse = attend(q[token, None], own, own[..., :512], torch.tensor(True))
        assert_rows_close(out[token], truth[0])
        torch.testing.assert_close(lse[token].double(), true_lse[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("heads", "dtype", "page"), [(64, FP8, 0), (5, torch.bfloat16, 0), (32, FP8, 20)]
)
def test_the_indexer_chooses_the_best_keys_in_range(heads, dtype, page):
    q, k, weights = (
        normal(5, heads, 128).to(dtype),
        normal(300, 128).to(dtype),
        torch.randn(5, heads),
    )
    scale, places = torch.rand(300) + 0.5, torch.arange(300)
    begins, ends = torch.tensor([0, 7, 130, 50, 299]), torch.tensor([300, 30, 290, 50, 300])
    options = {"k_scale": scale, "begins": begins, "ends": ends, "top_k": 40, "scores": True}
    slots, given = places.expand(5, -1), k
    if page:
        options["page_table"] = torch.rand(5, 300 // page).argsort()
        slots = options["page_table"][:, places // page] * page + places % page
        given, options["k_scale"] = k.view(-1, page, 128), scale.view(-1, page)
    indices, scores = library.sparse_mla_indexer(q, given, weights, **options)
    truth = ((q.double() @ k.double().T).relu() * weights[..., None]).sum(1) * scale
    is_inside = (places >= begins[:, None]) & (places < ends[:, None])
    truth = truth.gather(1, slots).masked_fill(~is_inside, -torch.inf)
    torch.testing.assert_close(scores.double(), truth, atol=0.1, rtol=1e-3)
    for token, count in enumerate((ends - begins).clamp(max=40).tolist()):
        best = slots[token, scores[token].topk(count).indices.sort().values]
        assert indices[token].tolist() == best.tolist() + [-1] * (40 - count)


@pytest.mark.parametrize("is_packed", [False, True])
def test_mla_prefill_joins_the_rotary_parts(is_packed):
    q, q_rope, k, v = (
        normal(140, 2, 128),
        normal(140, 2, 64),
        normal(150, 2, 128),
        normal(150, 2, 128),
    )
    k_rope = normal(150, 1, 64)
    whole = torch.cat([q, q_rope], -1), torch.cat([k, k_rope.expand(-1, 2, -1)], -1)
    truth, _ = attend(*whole, v, torch.ones(140, 150, dtype=torch.bool).tril(10))
    parts = (q, q_rope, k, k_rope, v)
    if is_packed:
        starts = {
            "query_starts": torch.tensor([0, 0, 140]),
            "key_starts": torch.tensor([0, 0, 150]),
        }
        out = library.mla_prefill(*parts, **starts)
    else:
        out = library.mla_prefill(*(x.transpose(0, 1)[None] for x in parts))[0].transpose(0, 1)
    assert_rows_close(out, truth)


def test_an_index_out_of_range_is_named(default_device):
    if default_device == "cuda":
        pytest.skip("on a GPU, a failed check ends the context")
    batch = Batch([1, 2], [20, 9], 4)
    batch.table[1, 2] = 99
    with pytest.raises(kiln.Error, match=r"page_table\[1\]\[2\] is 99"):
        library.attention_paged(*batch.arguments())
    before = batch.k.clone()
    with pytest.raises(kiln.Error, match=r"page_table\[1\]\[2\] is 99"):
        library.append_to_cache(batch.q, normal(6, 2, 64), normal(6, 2, 64), *batch.arguments()[1:])
    assert torch.equal(before.nan_to_num(), batch.k.nan_to_num())
    for wrong in (-2, 9):
        with pytest.raises(kiln.Error, match=rf"indices\[0\]\[1\] is {wrong}"):
            library.sparse_mla(normal(1, 4, 576), normal(9, 576), torch.tensor([[0, wrong]]))
