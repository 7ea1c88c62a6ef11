"""`sample`, beside the distribution that sorting gives."""

import math

import pytest

import kiln
from kiln import library

torch = pytest.importorskip("torch")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture(autouse=True, params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


def distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    p = (logits.double() / temperature).softmax(-1)
    if 0 < top_k < len(p):
        p = p * (p >= p.topk(top_k).values[-1])
    ordered = p.sort().values
    before = ordered.cumsum(0)[torch.searchsorted(ordered, p, right=True) - 1]
    p = p * ((1 - before / p.sum() < top_p) | (p == p.max())) * (p >= min_p * p.max())
    return p / p.sum()


def draw(logits, seed=1, **settings):
    return library.sample(logits, seed, **{n: torch.tensor(v) for n, v in settings.items()})


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 2.0, "top_k": 5},
        {"top_p": 0.7},
        {"temperature": 0.8, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=",".join,
)
def test_draws_pass_a_chi_square_test(settings):
    logits, draws = torch.randn(24) - 1, 4000
    logits[[3, 17]], logits[[5, 6]] = -math.inf, 0.25
    expected = draws * distribution(logits, **settings)
    counts = draw(logits.repeat(draws, 1), **settings).bincount(minlength=24)
    kept = expected > 0
    assert not counts[~kept].any()
    statistic, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert freedom > 2
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-3


@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.bfloat16, 8301), (torch.float16, 301), (torch.float32, 1500)]
)
def test_each_row_has_its_own_settings(dtype, length):
    """A row's noise does not depend on its filters, so masking by hand must draw the same token."""
    rows = [(1.0, 1, 1.0, 0.0), (3.0, 40, 1.0, 0.0), (2.0, 0, 0.1, 0.0), (1.0, length, 1.0, 0.3)]
    rows += [
        (5.0, length - 9, 0.02, 0.0),
        (1.0, -1, 0.0, 0.0),
        (4.0, 7, 0.5, 0.2),
        (9.0, 2, 1.0, 0.0),
    ]
    logits = (torch.randn(len(rows), length) - 3).to(dtype)
    logits[1, 10:], logits[7] = -math.inf, logits[7].clamp(max=-1).round() + 1
    names = ("temperature", "top_k", "top_p", "min_p")
    settings = dict(zip(names, zip(*rows, strict=True), strict=True))
    kept = torch.stack([distribution(x, *row) > 0 for x, row in zip(logits, rows, strict=True)])
    masked = logits.masked_fill(~kept, -math.inf)
    draws = [draw(logits, seed, **settings) for seed in (1, 2)]
    for seed, tokens in zip((1, 2), draws, strict=True):
        assert torch.equal(tokens, draw(masked, seed, temperature=settings["temperature"]))
        assert kept.gather(1, tokens[:, None]).all()
    assert not torch.equal(*draws)


def test_a_temperature_of_zero_takes_the_first_of_the_greatest():
    logits = torch.randn(2, 3, 50).round() * 1e30
    assert torch.equal(draw(logits, temperature=0.0, top_p=0.5, min_p=0.5), logits.argmax(-1))


def test_bad_input_is_named(device):
    logits = torch.zeros(3, 2000)
    with pytest.raises(kiln.InputError, match="an element for each row"):
        draw(logits, top_p=[0.5, 0.5])
    if device == "cuda":  # The rest would cost the context.
        return
    for value in (math.nan, math.inf, -math.inf):
        with pytest.raises(kiln.Error, match="row 1 has a NaN"):
            draw(logits.index_fill(0, torch.tensor(1), value))
    with pytest.raises(kiln.Error, match="row 2: temperature must be"):
        draw(logits, temperature=[1.0, 1.0, -1.0])
