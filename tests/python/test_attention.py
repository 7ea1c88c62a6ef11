import pytest

torch = pytest.importorskip("torch")
from kiln import library  # noqa: E402
from kiln.attention import attention  # noqa: E402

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
