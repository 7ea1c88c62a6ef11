"""Zeros, infinities, NaN, subnormals and extremes, alone and in pairs, beside NumPy and PyTorch."""

import math
from pathlib import Path

import numpy as np
import pytest

import kiln

torch = pytest.importorskip("torch")

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]

# By PyTorch's names, in the order of special_values.cpp.
UNARY = """neg abs floor ceil round isnan isinf sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan
sinh cosh tanh sigmoid erf"""
BINARY = """add sub mul div fmod floor_divide remainder eq ne lt ge logical_and minimum maximum fmin
fmax clamp pow atan2"""
INTEGER = """negative abs add subtract multiply fmod floor_divide remainder left_shift right_shift
less minimum"""
INEXACT = {*UNARY.split()[8:], "pow", "atan2"}
# Neither library says which of -0.0 and 0.0 these give.
EITHER_ZERO = {"minimum", "maximum", "fmin", "fmax", "clamp"}
IN_NUMPY = {
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf)(x).astype(x.dtype),
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "ge": np.greater_equal,
    "clamp": lambda x, low: np.clip(x, low, 2),
    "pow": np.power,
    "atan2": np.arctan2,
}


@pytest.fixture(scope="module")
def functions():
    return kiln.load(Path(__file__).with_name("special_values.cpp"))


def special_values(dtype):
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, info.bits - 1, info.bits, info.max - 1, info.max]
        numbers += [-1, -2, -7, info.min + 1, info.min] if info.min else [info.max // 2 + 1]
        return torch.tensor(numbers, dtype=dtype)
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny / 2, info.tiny, info.eps, 0.1, 0.5, 1, 1 + info.eps]
    sizes += [1.5, 2, 2.5, 3, 7, 100, 448, info.max / 2, info.max, np.inf]
    numbers = [sign * size for size in sizes for sign in (1, -1)]
    return torch.tensor([*numbers, np.nan], dtype=torch.float64).to(dtype)


def pairs(dtype):
    values = special_values(dtype)
    return values.repeat(len(values)), torch.cat([v.repeat(len(values)) for v in values])


def faults(name, got, want, operands, slack=0.0):
    """The operands for which `got` is not `want`, to within `slack` units in the last place."""
    info = torch.finfo(got.dtype)
    got, want = got.double(), want.to(got.dtype).double()
    right = (got == want) & ((got.signbit() == want.signbit()) | (name in EITHER_ZERO))
    step = torch.clamp(want.abs(), min=info.tiny) * info.eps
    right |= want.isfinite() & (got != want) & ((got - want).abs() <= slack * step)
    right |= got.isnan() & want.isnan()
    return [
        (name, *(x[i].item() for x in operands), got[i].item(), want[i].item())
        for i in (~right).nonzero().flatten()[:4]
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("kernel", ["unary", "binary"])
def test_functions_of_floats(functions, kernel, dtype, device):
    names = (UNARY if kernel == "unary" else BINARY).split()
    x, y = pairs(dtype) if kernel == "binary" else [special_values(dtype)] * 2
    results = getattr(functions, kernel)(x.to(device), y.to(device), len(names), dtype).cpu()
    # Narrow floats are computed in f32, and rounded once.
    wide = torch.promote_types(dtype, torch.float32)
    operands = [x.to(wide), y.to(wide)][: 1 + (kernel == "binary")]
    found = []
    for name, got in zip(names, results, strict=True):
        slack = (4 if dtype == wide else 1) * (name in INEXACT)
        with np.errstate(all="ignore"):
            by_numpy = IN_NUMPY.get(name) or getattr(np, name)
            want = torch.from_numpy(by_numpy(*(v.numpy() for v in operands)))
        found += faults(name, got, want, operands, slack)
        if name in ("fmod", "remainder", "floor_divide", "erf", "sqrt"):
            continue  # PyTorch's vectorised forms overflow, lose subnormals or round twice.
        more = [torch.tensor(2, dtype=wide)] * (name == "clamp")
        found += faults(name, got, getattr(torch, name)(*operands, *more), operands, slack)
    assert not found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", INTEGERS + UNSIGNED, ids=str)
def test_functions_of_integers(functions, dtype, device):
    x, y = pairs(dtype)
    results = functions.integer(x.to(device), y.to(device), len(INTEGER.split()), dtype).cpu()
    for name, got in zip(INTEGER.split(), results.numpy(), strict=True):
        function = getattr(np, name)
        with np.errstate(all="ignore"):
            want = function(*[x.numpy(), y.numpy()][: function.nin])
        np.testing.assert_array_equal(got, want, name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", [*FLOATS, *FP8, *INTEGERS, *UNSIGNED], ids=str)
def test_casts(functions, source, device):
    x = special_values(source)
    if source.is_floating_point:
        limits = [463, 464, 465, 57344, 61439, 61440, 65519, 65520, 1e5, 2**31, 2**32, 2**63, 2**64]
        others = torch.tensor([sign * float(v) for v in limits for sign in (1, -1)])
        x = torch.cat([x.double(), others, *(special_values(t).double() for t in FLOATS + FP8)])
        x = x.to(source)
    found = []
    for to in [*FLOATS, *FP8, torch.int8, torch.uint16, torch.int32, torch.int64, torch.bool]:
        (got,) = functions.same(x.to(device), x.to(device), 1, to).cpu()
        if to.is_floating_point:
            want = x.to(to)
            # It has no infinity, and newer PyTorchs saturate instead.
            if to == torch.float8_e4m3fn:
                want = torch.where(x.double().abs() > 464, np.nan, want.double())
            found += faults(str(to), got, want, [x.double()])
        elif to == torch.bool or not source.is_floating_point:
            assert got.tolist() == (x.double() if source in FP8 else x).to(to).tolist(), to
        else:
            # Out of range both libraries leave the result open, and Kiln saturates.
            low, high = torch.iinfo(to).min, torch.iinfo(to).max
            want = [int(min(max(v, low), high)) if v == v else 0 for v in x.double().tolist()]
            assert got.tolist() == want, to
    assert not found
