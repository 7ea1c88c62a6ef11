"""The recurrences and their gradients, beside plain loops over the tokens in f64."""

import itertools
import math

import pytest

import kiln
from kiln import library

torch = pytest.importorskip("torch")
from torch.nn import functional as F  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
# Of the largest error, beside a typical element.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 0.008, torch.bfloat16: 0.06}


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def delta_step(state, q, k, v, g, beta, normalize=True):
    if normalize:
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(len(v) // len(x), 0)[:, :, None] for x in (q, k))
    state = state * g.exp()[:, None, None]
    state = state + k * (beta[:, None] * (v - (state * k).sum(1)))[:, None]
    return (state * q).sum(1) / math.sqrt(q.shape[1]), state


def ssd_step(state, x, dt, b, c, a, d, bias):
    b, c = (t.repeat_interleave(len(x) // len(t), 0)[:, None] for t in (b, c))
    step = torch.logaddexp(dt + bias, torch.zeros(()))[:, None, None]
    state = state * (step * a[:, None, None]).exp() + step * x[:, :, None] * b
    return (state * c).sum(-1) + d[:, None] * x, state


def conv_step(state, x, weight, bias):
    window = torch.cat([state, x[:, None]], 1)
    return F.silu((window * weight).sum(1) + bias), window[:, 1:]


def loop(step, states, tokens, shared, starts):
    """The outputs and the last states. Without `starts`, each batch is a sequence."""
    batch, length = tokens[0].shape[:2]
    rows = [x.flatten(0, 1) for x in tokens]
    outputs, finals = [], []
    spans = itertools.pairwise(starts or range(0, batch * length + 1, length))
    for state, (first, end) in zip(states, spans, strict=True):
        for t in range(first, end):
            output, state = step(state, *(x[t] for x in rows), *shared)
            outputs.append(output)
        finals.append(state)
    return torch.stack(outputs).unflatten(0, (batch, length)), torch.stack(finals)


def assert_near(found, expected, dtype, least=1e-12):
    for number, (a, b) in enumerate(zip(found, expected, strict=True)):
        typical = max(float(b.detach().square().mean().sqrt()) if b.numel() else 0, least)
        tolerance = TOLERANCES[dtype]
        torch.testing.assert_close(
            a.double(),
            b,
            rtol=tolerance,
            atol=tolerance * typical,
            msg=lambda m, n=number: f"{n}: {m}",
        )


def assert_agree(ours, step, states, tokens, shared=(), starts=None, **named):
    """`ours` takes the tensors in that order."""
    inputs = [x.requires_grad_() for x in (states, *tokens, *shared)]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found = ours(*inputs, starts=starts and torch.tensor(starts), final_state=True)
    expected = loop(step, exact[0], exact[1 : len(tokens) + 1], exact[len(tokens) + 1 :], starts)
    grads = [torch.randn_like(y) for y in found]
    found += torch.autograd.grad(found, inputs, grads)
    expected += torch.autograd.grad(expected, exact, [grad.double() for grad in grads])
    assert_near(found, expected, tokens[0].dtype, **named)


def delta_rule(state, *tokens, normalize=True, **named):
    return library.gated_delta_rule(*tokens, initial_state=state, normalize=normalize, **named)


def ssd(state, x, dt, b, c, a, d, bias, **named):
    named |= {"d": d, "dt_bias": bias, "softplus": True}
    return library.ssd(x, dt, a, b, c, initial_state=state, **named)


def conv(state, x, weight, bias, **named):
    return library.causal_conv1d(x, weight, bias=bias, silu=True, initial_state=state, **named)


def delta_inputs(dtype, tokens, sequences, keys, values):
    exact = torch.promote_types(dtype, torch.float32)
    q, k = torch.randn(2, *tokens, 2, keys, dtype=dtype)
    g, beta = torch.rand(2, *tokens, 4, dtype=exact)
    state = torch.randn(sequences, 4, keys, values, dtype=exact)
    return state, [q, k, torch.randn(*tokens, 4, values, dtype=dtype), -g / 10, beta], []


def ssd_inputs(dtype, tokens, sequences, keys, values):
    state, (c, b, x, dt, _), _ = delta_inputs(dtype, tokens, sequences, keys, values)
    a, d, bias = torch.randn(3, 4, dtype=state.dtype)
    return state.mT, [x, 30 * dt, b, c], [-a.exp() / 4, d, bias]


def conv_inputs(dtype, tokens, sequences, width, channels):
    shapes = [(sequences, channels, width - 1), (*tokens, channels), (channels, width), (channels,)]
    state, x, *shared = (torch.randn(shape, dtype=dtype) for shape in shapes)
    return state, [x], shared


MODELS = {"delta": (delta_rule, delta_step, delta_inputs), "ssd": (ssd, ssd_step, ssd_inputs)}
# Empty sequences come first, last and between; one fills its chunks, and one has a single token.
STARTS = [0, 0, 70, 70, 71, 135, 135]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("dtype", "tokens", "starts", "sizes"),
    [
        (torch.float64, (2, 37), None, (9, 21)),
        (torch.bfloat16, (1, 150), None, (128, 72)),
        (torch.float16, (1, 135), STARTS, (32, 64)),
    ],
    ids=["f64", "bf16", "f16 packed"],
)
def test_chunks_give_what_a_loop_does(model, dtype, tokens, starts, sizes):
    ours, step, inputs = MODELS[model]
    sequences = len(starts) - 1 if starts else tokens[0]
    assert_agree(ours, step, *inputs(dtype, tokens, sequences, *sizes), starts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("case", ["no decay", "total decay", "one key"])
def test_extreme_decays_and_repeated_keys(dtype, case):
    state, (q, k, v, g, beta), _ = delta_inputs(dtype, (1, 200), 1, 16, 16)
    g = torch.zeros_like(g)
    if case == "total decay":
        g[:, :20], g[:, 70], g[:, 140], g[:, 150:170] = -200, -1e30, -math.inf, -3
    if case == "one key":
        k, beta = k[:, :1].expand_as(k).clone(), 1 - beta / 10
    # With one key, some gradients are small differences of far larger terms.
    least = 3 if case == "one key" else 1e-12
    assert_agree(delta_rule, delta_step, state, [q, k, v, g, beta], least=least)


@pytest.mark.parametrize(
    ("dtype", "tokens", "starts", "width", "channels"),
    [
        (torch.float64, (2, 133), None, 3, 5),
        (torch.bfloat16, (1, 300), [0, 0, 2, 258, 258, 300], 4, 1032),
        (torch.float32, (3, 2), None, 8, 7),
        (torch.float32, (1, 9), None, 1, 7),
    ],
)
def test_a_causal_convolution_gives_what_a_loop_does(dtype, tokens, starts, width, channels):
    sequences = len(starts) - 1 if starts else tokens[0]
    assert_agree(conv, conv_step, *conv_inputs(dtype, tokens, sequences, width, channels), starts)


def test_ssds_last_state_is_more_precise_than_its_inputs_type():
    state, tokens, shared = ssd_inputs(torch.bfloat16, (1, 150), 1, 16, 16)
    exact = [[x.double() for x in group] for group in (tokens, shared)]
    _, expected = loop(ssd_step, state.double(), *exact, None)
    _, found = ssd(state, *tokens, *shared, final_state=True)
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_what_is_left_out_has_its_default():
    state, tokens, _ = delta_inputs(torch.float64, (1, 20), 1, 8, 8)
    tokens[1] = tokens[1] / 4
    expected, _ = loop(lambda *x: delta_step(*x, normalize=False), 0 * state, tokens, [], None)
    found = [library.gated_delta_rule(*tokens), library.gated_delta_rule(*tokens, scale=8**0.5) / 8]
    assert_near(found, [expected] * 2, torch.float64)
    state, (x, dt, b, c), (a, d, _) = ssd_inputs(torch.float64, (1, 20), 1, 8, 8)
    expected, _ = loop(ssd_step, 0 * state, [x, dt, b, c], [a, 0 * d, 0 * d], None)
    assert_near([library.ssd(x, F.softplus(dt), a, b, c)], [expected], torch.float64)
    _, (x,), (weight, _) = conv_inputs(torch.float64, (2, 20), 2, 4, 6)
    expected = F.conv1d(x.mT, weight[:, None], padding=3, groups=6)[..., :20].mT
    assert_near([library.causal_conv1d(x.mT.contiguous().mT, weight)], [expected], torch.float64)


STEPS = {
    "delta": lambda state, *x, **named: library.gated_delta_rule_step(
        *x, state, normalize=True, **named
    ),
    "ssd": lambda state, x, dt, b, c, a, d, bias, **named: library.ssd_step(
        x, dt, a, b, c, state, d=d, dt_bias=bias, softplus=True, **named
    ),
    "conv": lambda state, x, weight, bias, **named: library.causal_conv1d_step(
        x, weight, state, bias=bias, silu=True, **named
    ),
}


@pytest.mark.parametrize("model", STEPS)
def test_a_step_updates_the_states_that_it_names(model):
    _, step, inputs = (MODELS | {"conv": (conv, conv_step, conv_inputs)})[model]
    states, tokens, shared = inputs(torch.float32, (3, 1), 3, 5, 150)
    exact = [[x.double() for x in group] for group in (tokens, shared)]
    outputs, finals = loop(step, states.double(), *exact, None)
    given = [*(x[:, 0] for x in tokens), *shared]
    own = states.clone()
    assert_near([STEPS[model](own, *given), own], [outputs[:, 0], finals], torch.float32)

    cache = states[[2, 1, 1, 0]]
    found = STEPS[model](cache, *given, indices=torch.tensor([3, -1, 0]))
    outputs[1] = 0
    after = torch.stack([finals[2], states[1], states[1], finals[0]])
    assert_near([found, cache], [outputs[:, 0], after], torch.float32)
    if not cache.is_cuda:  # On a GPU it would cost the context.
        with pytest.raises(kiln.Error, match=r"indices\[1\] is 4, but there are 4 states"):
            STEPS[model](cache, *given, indices=torch.tensor([3, 4, 0]))


@pytest.mark.parametrize("model", ["delta", "ssd", "conv"])
def test_no_tokens_pass_the_state_on(model):
    ours, _, inputs = (MODELS | {"conv": (conv, conv_step, conv_inputs)})[model]
    state, tokens, shared = inputs(torch.float16, (2, 0), 2, 4, 8)
    leaves = [x.requires_grad_() for x in (state, *shared)]
    _, final = ours(state, *tokens, *shared, final_state=True)
    gradients = torch.autograd.grad(final, leaves, state)
    torch.testing.assert_close([final, gradients[0]], [state, state])
    assert not any(gradient.any() for gradient in gradients[1:])


def test_bad_input_is_named(device):
    state, (q, k, v, g, beta), _ = delta_inputs(torch.float32, (1, 9), 1, 8, 4)
    for arguments, cause in [
        ((state, q, k, v[:, :, :3], g, beta), "multiple of q's"),
        ((state, q, k, v, g[:, 1:], beta), "an element for each token and head"),
        ((state.mT, q, k, v, g, beta), "a state must be"),
        ((None, *torch.zeros(2, 1, 9, 2, 257), v, g, beta), "1 to 256 elements"),
    ]:
        with pytest.raises(kiln.InputError, match=cause):
            delta_rule(*arguments)
    for starts in ([0, 5, 4, 9], [1, 9], [0, 8], [0, 2**32 + 9]) if device == "cpu" else ():
        with pytest.raises(kiln.Error, match="starts must rise from 0 to 9"):
            library.causal_conv1d(g, torch.ones(4, 2), starts=torch.tensor(starts))
