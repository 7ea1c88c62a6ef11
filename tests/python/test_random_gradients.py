"""The derived gradients of seeded random functions, beside PyTorch's in f64.

Each function is written twice from one list of steps, in C++ and in Python. KILN_FIRST_SEED and
KILN_FUNCTIONS run others, or more.
"""

import os
import random

import pytest

import kiln

torch = pytest.importorskip("torch")

FIRST = int(os.environ.get("KILN_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("KILN_FUNCTIONS", "24")))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# A step in C++, and in Python where that differs. Each keeps its result near 1.
ELEMENTS = [
    *[(text, text) for text in ["a + b", "a - b", "a * b", "a * a", "-a", "a / (1 + b * b)"]],
    *[(f"{f}(a)", f"a.{f}()") for f in ["abs", "sin", "cos", "tanh", "sigmoid", "erf", "floor"]],
    *[(f"{f}(unit(a))", f"unit(a).{f}()") for f in ["exp", "exp2", "expm1", "tan", "sinh", "cosh"]],
    *[(f"{f}(1 + a * a)", f"(1 + a * a).{f}()") for f in ["log", "log2", "log1p", "sqrt", "rsqrt"]],
    ("fma(a, b, a)", "a * b + a"),
    ("pow(1 + a * a, unit(b))", "(1 + a * a) ** unit(b)"),
    ("atan2(a, 2 + unit(b))", "a.atan2(2 + unit(b))"),
    ("a % (2 + unit(b))", "a.fmod(2 + unit(b))"),
    ("maximum(a, b)", "a.maximum(b)"),
    ("minimum(a, abs(a))", "a.minimum(a.abs())"),
    ("minimum(a, b, Nan::skip)", "a.fmin(b)"),
    ("clamp(a, -0.5, maximum(a, 0.25))", "a.clamp(min=-0.5).clamp(max=a.maximum(0 * a + 0.25))"),
    ("where(a > 0.1, b, a * 2)", "torch.where(a > 0.1, b, a * 2)"),
    # PyTorch needs the second `where`, or it gives NaN.
    ("where(a > 0.1, log(a), b)", "torch.where(a > 0.1, torch.where(a > 0.1, a, 1).log(), b)"),
    ("3 * tanh(a * 0.25)", "3 * (a / 4).tanh()"),
    ("a * stop_gradient(b)", "a * b.detach()"),
]
# With x, which is never a scalar.
ROWS = [
    ("mean(a + x, -1, keep_dims)", "(a + x).mean(-1, True)"),
    ("tanh(sum(a * x, -1, keep_dims) / 40)", "((a * x).sum(-1, True) / 40).tanh()"),
    ("max(a * x, -1, keep_dims)", "(a * x).amax(-1, True)"),
    ("min(floor(x) * a, -1, keep_dims)", "(x.floor() * a).amin(-1, True)"),
    ("logsumexp(a + x)", "(a + x).logsumexp(-1, True)"),
    ("where(b > 0, logsumexp(a * x), b)", "torch.where(b > 0, (a * x).logsumexp(-1, True), b)"),
    ("pick(a + x, argmin(x, -1, keep_dims))", "(a + x).gather(-1, x.argmin(-1, True))"),
    ("where(any(x > 2, -1, keep_dims), a, b)", "torch.where((x > 2).any(-1, True), a, b)"),
    ("pick(a * x, 0)", "(a * x)[..., :1]"),
    ("standardized(a + x) * b", "standardized(a + x) * b"),
    ("a * cast(iota(x.shape(), -1) % 3, f64)", "a * (torch.arange(x.shape[-1]) % 3).to(x)"),
]
TILES = [
    ("transpose(a + x)", "(a + x).T"),
    ("reshape(permute(reshape(a * x, {2, 8, 16}), {1, 2, 0}), {16, 16})",
     "(a * x).reshape(2, 8, 16).permute(1, 2, 0).reshape(16, 16)"),
    ("concatenate({slice(a + x, 0, 3, 13), slice(b * x, 0, 1, 3)}, 0)",
     "torch.cat([(a + x)[3:], (b * x)[1:4]])"),
    ("sum(a * x, 0) / 4", "(a * x).sum(0) / 4"),
    ("sum(a + x) / 256", "(a + x).sum() / 256"),
    ("prod(where(x > 1.5, 0 * x, 1 + unit(a * x) / 4), 0)",
     "torch.where(x > 1.5, 0 * x, 1 + unit(a * x) / 4).prod(0)"),
    ("cumsum(a * x, 1) / 4", "(a * x).cumsum(1) / 4"),
    ("cumsum(a + x, 0, true) / 4", "(a + x).flip(0).cumsum(0).flip(0) / 4"),
    ("mma(a * x, b + x, x) / 4", "((a * x) @ (b + x) + x) / 4"),
]  # fmt: skip

PREAMBLE = """#include <kiln/kernels/fused.h>
using namespace kiln;
Value unit(Value v) { return v / (1 + abs(v)); }
Value standardized(Value v) {
  const Value centred = v - mean(v, -1, keep_dims);
  return centred * rsqrt(mean(centred * centred, -1, keep_dims) + 0.1);
}
using Function = std::array<Value, 2> (*)(Value, Value, Value, PerRow);
// One block, with y as a column, w as a row and s as a scalar.
Values tiles(const std::vector<Tensor>& t) {
  return {load(t[0].tile({16, 16}, {0, 0})), load(t[1].tile({16, 1}, {0, 0})),
          load(t[2].tile({16}, {0})), load(t[3])};
}
Kernel define_on_tiles(const char* name, Function f) {
  const auto function = [=](const Values& v) { return Values{f(v[0], v[1], v[2], {v[3]})[0]}; };
  const auto forward = [=](Tensor x, Tensor y, Tensor w, Tensor s) {
    const Tensor z = output(x.shape(), f64);
    launch({}, [&] { store(z.tile({16, 16}, {0, 0}), function(tiles({x, y, w, s}))[0]); });
  };
  const auto backward = [=](Tensor grad, Tensor x, Tensor y, Tensor w, Tensor s) {
    std::vector<Tensor> d;
    for (const Tensor& t : {x, y, w, s}) d.push_back(output(t.shape(), f64));
    launch({}, [&] {
      const Vjp derived = vjp(function, tiles({x, y, w, s}));
      const Values g = derived.pullback({load(grad.tile({16, 16}, {0, 0}))});
      store(d[0].tile({16, 16}, {0, 0}), g[0]), store(d[1].tile({16, 1}, {0, 0}), g[1]);
      store(d[2].tile({16}, {0}), g[2]), store(d[3], g[3]);
    });
  };
  return define_backward(define(name, forward, {"x", "y", "w", "s"}), backward,
                         {"grad", "x", "y", "w", "s"}, {"x", "y", "w", "s"});
}
"""


def unit(v):
    return v / (1 + v.abs())


def standardized(v):
    centred = v - v.mean(-1, True)
    return centred * (centred.square().mean(-1, True) + 0.1).rsqrt()


def is_on_tiles(seed):
    return seed % 3 == 0


def steps_of(seed):
    """Each is its two spellings and its operands. The seeds go round all of the steps."""
    generator = random.Random(seed)
    wide = TILES + ROWS[:1] if is_on_tiles(seed) else ROWS
    chosen = [ELEMENTS[(4 * seed + i) % len(ELEMENTS)] for i in range(4)]
    chosen += [wide[(seed + i) % len(wide)] for i in range(3)]
    generator.shuffle(chosen)
    names = ["x", "y", "w", "s"]
    for number, spellings in enumerate(chosen):
        yield spellings, names[-1], generator.choice(names)
        names.append(f"t{number}")


def source_of(seed):
    lines = [f"std::array<Value, 2> fn{seed}(Value x, Value y, Value w, PerRow s) {{"]
    for number, ((text, _), a, b) in enumerate(steps_of(seed)):
        lines.append(
            f"const Value t{number} = [&](Value a, Value b) {{ return {text}; }}({a}, {b});"
        )
    lines.append("return {t6 * y + t3 * x * w, mean(t5 + x, -1, keep_dims)}; }")
    definition = (
        f'define_on_tiles("fn{seed}", fn{seed})'
        if is_on_tiles(seed)
        else f'define_fused("fn{seed}", fn{seed}, {{"x", "y", "w", "s"}})'
    )
    return "\n".join([*lines, f"const Kernel k{seed} = {definition};\n"])


def reference(seed, x, y, w, s):
    known = {"x": x, "y": y, "w": w, "s": s if is_on_tiles(seed) else s[..., None]}
    for number, ((_, text), a, b) in enumerate(steps_of(seed)):
        known[f"t{number}"] = eval(text, globals(), {"x": x, "a": known[a], "b": known[b]})
    first = known["t6"] * y + known["t3"] * x * w
    return (first,) if is_on_tiles(seed) else (first, (known["t5"] + x).mean(-1))


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "functions.cpp"
    path.write_text(PREAMBLE + "".join(map(source_of, SEEDS)))
    yield kiln.load(path)
    kiln.simulate()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_function_has_pytorchs_gradients(functions, seed):
    generator = random.Random(-seed)
    torch.manual_seed(seed)
    # A thread's rows, a block's, a cluster's, and streamed ones on a card without clusters.
    length, target = [(1, ""), (7, ""), (50, ""), (1031, ""), (4500, ""), (8300, "sm_80")][
        seed // 3 % 6
    ]
    kiln.simulate(target or "sm_90a")
    rows = 3 if length > 1000 else 41
    shapes = [
        (2, rows, length),
        generator.choice([(2, rows, length), (2, 1, length), (rows, length), (2, rows, 1), (1,)]),
        generator.choice([(length,), (1, 1, length), ()]),
        generator.choice([(2, rows), (2, 1), (rows,), ()]),
    ]
    if is_on_tiles(seed):
        shapes = [(16, 16), (16, 1), (16,), ()]
    inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in shapes]
    inputs = [x.requires_grad_() for x in inputs]
    expected, found = reference(seed, *inputs), functions[f"fn{seed}"](*inputs)
    grads = [torch.randn_like(result) for result in expected]
    found, expected = (
        [*results, *torch.autograd.grad(results, inputs, grads, materialize_grads=True)]
        for results in (found if isinstance(found, tuple) else (found,), expected)
    )
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8)
