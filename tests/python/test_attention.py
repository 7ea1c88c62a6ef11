import pytest

torch = pytest.importorskip("torch")
attention = pytest.importorskip("kiln.attention").attention
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def by_definition(q, k, v, sinks):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    sink_column = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sink_column], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_agree_with_pytorchs(device, compiled):
    torch.manual_seed(0)
    # As a model has them: with the heads inside the tokens.
    q, k, v = (torch.randn(2, 70, heads, 64).transpose(1, 2) for heads in (4, 2, 2))
    inputs = [x.bfloat16().to(device).requires_grad_() for x in (q, k, v, torch.randn(4))]
    exact = [x.detach().double().requires_grad_() for x in inputs]

    def ours(q, k, v, sinks):
        return attention(q, k, v, causal=True, sinks=sinks)

    out = (torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours)(*inputs)
    expected = by_definition(*exact)
    grad = torch.randn_like(out)
    found = [out, *torch.autograd.grad(out, inputs, grad)]
    wanted = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for actual, truth in zip(found, wanted, strict=True):
        assert (actual - truth).norm() < 0.01 * truth.norm()
