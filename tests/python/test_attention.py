import pytest

torch = pytest.importorskip("torch")
from torch.nn.attention.flex_attention import create_block_mask, create_mask  # noqa: E402

from kiln import library  # noqa: E402
from kiln.attention import attention, multi_token_attention  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def by_definition(q, k, v, sinks):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    sink_column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    scores = torch.cat([scores, sink_column], -1)
    return scores.softmax(-1)[..., :-1] @ v, scores.logsumexp(-1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize("way", ["direct", "operator", "compiled"])
def test_gradients_agree_with_pytorchs(device, way, lse):
    torch.manual_seed(0)
    # As a model has them: with the heads inside the tokens.
    q, k, v = (torch.randn(2, 70, heads, 64).transpose(1, 2) for heads in (4, 2, 2))
    inputs = [x.bfloat16().to(device).requires_grad_() for x in (q, k, v, torch.randn(4))]
    exact = [x.detach().double().requires_grad_() for x in inputs]

    def ours(q, k, v, sinks):
        function = library.attention if way == "direct" else attention
        return function(q, k, v, causal=True, sinks=sinks, lse=lse)

    if way == "compiled":
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    out, expected = ours(*inputs), by_definition(*exact)
    out, expected = (out, expected) if lse else ([out], expected[:1])
    grads = [torch.randn_like(x) for x in out]
    found = [*out, *torch.autograd.grad(out, inputs, grads)]
    wanted = [*expected, *torch.autograd.grad(expected, exact, [x.double() for x in grads])]
    for actual, truth in zip(found, wanted, strict=True):
        assert (actual - truth).norm() < 0.01 * truth.norm()


@pytest.mark.parametrize("function", [library.attention, attention])
def test_alibis_slopes_raise_for_want_of_a_gradient(function):
    q, slopes = torch.ones(1, 1, 3, 64).bfloat16(), torch.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient for 'alibi'"):
        function(q, q, q, alibi=slopes).sum().backward()


def check_masked(function, seen, shape, keys, device, gain=1):
    """Both passes. A great `gain` makes the backward pass find its statistics again."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(*shape[:2], n, shape[3]) for n in (shape[2], keys, keys))
    inputs = [x.bfloat16().to(device).requires_grad_() for x in (q * gain, k, v)]
    q, k, v = exact = [x.detach().double().requires_grad_() for x in inputs]
    scores = (q @ k.mT / shape[3] ** 0.5).masked_fill(~seen, -1e30)
    out, expected = function(*inputs), scores.softmax(-1) * seen @ v
    grad = torch.randn_like(out)
    found = [out, *torch.autograd.grad(out, inputs, grad)]
    wanted = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for actual, truth in zip(found, wanted, strict=True):
        assert (actual - truth).norm() < (0.01 if gain == 1 else 0.1) * truth.norm()


def documents(batch, head, query, key):
    return (query // (140 + 130 * head) == key // (140 + 130 * head)) & (query != 5)


def diagonal_blocks(batch, head, query, key):
    return query // 128 == key // 128 + batch


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("mask", "shape", "side", "gain"),
    [
        (documents, (1, 2, 300, 128), 128, 1),
        (documents, (1, 2, 270, 64), (48, 80), 1),
        (documents, (1, 1, 150, 32), 256, 1000),
        (diagonal_blocks, (2, 1, 256, 64), 128, 1),
    ],
)
def test_a_block_mask_means_what_it_does_to_flex_attention(device, mask, shape, side, gain):
    sizes = (*shape[:3], 290, device)
    blocks = create_block_mask(mask, *sizes, BLOCK_SIZE=side)
    seen = create_mask(mask, *sizes)
    check_masked(lambda *x: attention(*x, block_mask=blocks), seen, shape, 290, device, gain)


def stripes(sequence, head, query, key):
    return ((query // 128 + key // 128 + sequence + head) % 3 > 0) & (key <= query + 140)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("masks", "size"), [(4, 128), (1, 32)])
def test_each_packed_sequence_has_blocks_from_its_own_start(device, masks, size):
    queries, keys = [0, 0, 135, 140, 400], [0, 7, 290, 290, 430]
    blocks = create_block_mask(stripes, masks, 2, 260, 283, device)
    each = create_mask(stripes, masks, 2, 260, 283, device).expand(4, 2, -1, -1)
    seen = torch.zeros(2, 400, 430, dtype=torch.bool, device=device)
    for i, own in enumerate(each):
        place = seen[:, queries[i] : queries[i + 1], keys[i] : keys[i + 1]]
        place[:] = own[:, : place.shape[1], : place.shape[2]]
    starts = {"query_starts": queries, "key_starts": keys}
    starts = {name: torch.tensor(x, device=device) for name, x in starts.items()}

    def packed(*inputs):
        tokens = (x[0].transpose(0, 1) for x in inputs)
        return attention(*tokens, block_mask=blocks, **starts).transpose(0, 1)[None]

    check_masked(packed, seen, (1, 2, 400, size), 430, device)


@pytest.mark.parametrize("blocks", [(1, 2), (2, 1), (0, 0)])
def test_too_few_blocks_for_a_packed_sequence_are_refused(blocks):
    q, starts = torch.ones(129, 1, 64).bfloat16(), torch.tensor([0, 0, 129])
    with pytest.raises(RuntimeError, match="too few for sequence 1, of 129 queries and 129 keys"):
        library.attention(q, q, q, query_starts=starts, blocks=torch.ones(1, 1, *blocks).int())


def test_a_block_with_no_pattern_is_refused():
    q = torch.ones(1, 1, 3, 64).bfloat16()
    with pytest.raises(RuntimeError, match="blocks holds 2, but its patterns allow 0 to 1"):
        library.attention(q, q, q, blocks=torch.full((1, 1, 1, 1), 2))


def neighbours(extent, window, dilation):
    seen = torch.zeros(extent, extent, dtype=torch.bool)
    for query in range(extent):
        kin = range(query % dilation, extent, dilation)
        first = min(max(kin.index(query) - window // 2, 0), len(kin) - window)
        seen[query, list(kin[first : first + window])] = True
    return seen


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ([(401, 9)], {"window": 9, "dilation": 3}),
        (
            [(7, 2), (5, 3), (11, 5)],
            {"window": 5, "width": 11, "height": 5, "window_h": 3, "window_d": 2},
        ),
    ],
)
def test_neighborhoods_keep_their_size_at_the_edges(device, axes, options):
    seen = torch.ones(1, 1, dtype=torch.bool)
    for extent, window in axes:
        seen = torch.kron(seen, neighbours(extent, window, options.get("dilation", 1)))

    def ours(*given):
        return library.neighborhood_attention(*given, **options)[0]

    check_masked(ours, seen.to(device), (1, 1, len(seen), 64), len(seen), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("extents", "width", "window", "dilation"),
    [([0, 263, 27, 0, 140], 1, 9, 3), ([31, 4], 9, 2, 2)],
)
def test_packed_sequences_have_neighborhoods_of_their_own(device, extents, width, window, dilation):
    inner = neighbours(width, window if width > 1 else 1, dilation)
    seen = torch.block_diag(*(torch.kron(neighbours(n, window, dilation), inner) for n in extents))
    starts = torch.tensor([0, *extents], device=device).cumsum(0) * width
    options = {"window": window, "dilation": dilation, "width": width if width > 1 else None}

    def packed(*inputs):
        tokens = (x[0].transpose(0, 1) for x in inputs)
        out, _ = library.neighborhood_attention(*tokens, starts=starts, **options)
        return out.transpose(0, 1)[None]

    check_masked(packed, seen.to(device), (1, 2, len(seen), 64), len(seen), device)


@pytest.mark.parametrize("length", [8, 13])
def test_a_packed_sequence_that_fills_no_grid_is_refused(length):
    q, starts = torch.ones(40, 1, 64).bfloat16(), torch.tensor([0, 12, 12 + length])
    with pytest.raises(RuntimeError, match=f"sequence 1 has {length} tokens"):
        library.neighborhood_attention(q, q, q, window=3, width=4, starts=starts)


def test_multi_token_attention_convolves_the_weights():
    scores, weight, bias = torch.randn(1, 4, 9, 9), torch.randn(4, 4, 3, 3), torch.randn(4)
    weights = (scores - 1e9 * torch.ones(9, 9).triu(1)).softmax(-1)
    expected = torch.nn.functional.conv2d(weights, weight, bias, padding=1).tril()
    torch.testing.assert_close(multi_token_attention(scores, weight, bias, padding=1), expected)
