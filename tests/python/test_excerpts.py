"""Runs the manual's excerpts on the simulator, each inside what its page leaves to the reader.

tests/examples/test_manual.py runs the commands, and the tutorial's whole programs.
"""

import re
import subprocess
from pathlib import Path
from string import Template

import numpy as np
import pytest

import kiln

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = Path(kiln.__file__).parents[2]


def excerpts(language):
    """By page and number, as in `runtime_2`."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    block = re.compile(rf"^```{language}\n(?!--8<--)(.*?)^```", re.M | re.S)
    return {
        f"{page.stem}_{number}": code
        for page in pages
        if page.stem != "tutorial"
        for number, code in enumerate(block.findall(page.read_text()))
    }


CPP, PYTHON = excerpts("cpp"), excerpts("python")
TEMPLATES = {path.stem: path.read_text() for path in (HERE / "excerpts").glob("*.cpp.in")}


def filled(name):
    """`$runtime_3` is an excerpt, and `$runtime_3_1` its second paragraph."""
    includes, parts = [], {}
    for key, code in CPP.items():
        if f"${key}" in TEMPLATES[name]:
            includes += re.findall(r"^#include.*\n", code, re.M)
        body = re.sub(r"^#include.*\n", "", code, flags=re.M)
        parts[key] = body.replace("  ...\n", "FIRST_GAP\n", 1).replace("  ...\n", "")
        parts |= {f"{key}_{i}": part for i, part in enumerate(body.split("\n\n"))}
    return "".join(includes) + Template(TEMPLATES[name]).substitute(parts)


def test_no_excerpt_is_left_out():
    assert [key for key in CPP if f"${key}" not in "".join(TEMPLATES.values())] == []
    own = Path(__file__).read_text()
    assert [key for key in PYTHON if f'"{key}"' not in own] == []


@pytest.fixture(scope="module")
def manual():
    return kiln.load(source=filled("kernels.cpp"))


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def close(found, expected, tolerance=1e-5):
    assert found.shape == expected.shape
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


def normed(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def test_host_code(library_bundle, tmp_path):
    (tmp_path / "program.cpp").write_text(filled("program.cpp"))
    libraries = [f"-lkiln{part}" for part in ("-kernels", "", "-sim", "-runtime")]
    flags = [f"-I{BUILD}/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", *libraries]
    subprocess.check_call(["c++", "-std=c++20", "program.cpp", *flags], cwd=tmp_path)
    lines = subprocess.check_output(["./a.out"], cwd=tmp_path, text=True).splitlines()
    expected = [[13, 16], [2, 7], [119], [-2, -2], [0, 2, 0], [128], [0.5, 0.5], [2]]
    for line, numbers in zip(lines, expected, strict=True):
        assert list(map(float, line.split())) == pytest.approx(numbers)


@pytest.fixture
def library_bundle(tmp_path):
    words = ["compile", "relu", "f32[3]", "--emit", "bundle", "--only-examples"]
    subprocess.check_call([BUILD / "bin/kiln", *words, "-o", tmp_path / "kernels.kiln"])


def test_rows(manual, torch):
    x, residual, weight = torch.randn(5, 300), torch.randn(5, 300), torch.randn(300)
    close(manual.scaled_sums(x, scale=3), 3 * x.sum(1))
    close(manual.rms_norm(x, weight), normed(x) * weight)
    close(manual.add_norm(x, residual, weight)[0], normed(x + residual) * weight)
    close(manual.scaled_tanh(x, torch.tensor([0.5, 3])), 3 * torch.tanh(0.5 * x))


def test_gradients(manual, torch):
    a, b, dy = given = torch.randn(3, 32)
    close(manual.derived(given), torch.stack([a * b.tanh(), dy * b.tanh(), dy * a / b.cosh() ** 2]))
    x, grad = torch.randn(7, 9, requires_grad=True), torch.randn(7, 9)
    ours, theirs = (
        torch.autograd.grad(y, x, grad)[0] for y in (manual.softmax(x, axis=0), x.softmax(0))
    )
    close(ours, theirs)


def test_products(manual, torch):
    x, weight = torch.randn(150, 32).half(), torch.randn(70, 32).half()
    close(manual.atoms(x, weight), x.double() @ weight.double().T, 1e-3)
    x, weight = torch.randn(19, 1000).bfloat16(), torch.randn(72, 1000).bfloat16()
    product, bias = x.double() @ weight.double().T, torch.randn(72)
    close(manual.scheduled(x, weight), product)
    before, after = manual.two_results(x[None], weight.T[None], bias)
    close(before[0], product + bias, 4e-3)
    close(after[0], (product + bias).relu(), 4e-3)


def test_targets(manual, torch):
    assert manual.choices(torch.zeros(9)).tolist() == [256, 256, 4]
    a, b = torch.randn(130, 200).half(), torch.randn(200, 72).half()
    kiln.simulate("sm_100a")
    try:
        assert manual.choices(torch.zeros(70000)).tolist() == [128, 1024, 4]
        close(manual.in_tensor_memory(a, b), a.double() @ b.double())
    finally:
        kiln.simulate("sm_90a")


def test_attention(manual, torch):
    q, k, v = (torch.randn(length, 64).bfloat16() for length in (128, 384, 384))
    close(manual.attends(q, k, v), (q.double() @ k.double().T / 8).softmax(1) @ v.double(), 6e-3)
    (q, k, v), bias = torch.randn(3, 1, 1, 530, 16), torch.randn(1, 530)
    query, key = torch.arange(530)[:, None], torch.arange(530)
    scores = q @ k.mT / 4 + bias[0, (query - key).abs()]
    hidden = (key > query) | (key < query // 512 * 512)
    close(manual.chunked(q, k, v, bias), scores.masked_fill(hidden, -np.inf).softmax(3) @ v)


def test_cuda(manual, torch):
    x = torch.randn(300)
    bessel, scaled = manual.foreign(x)
    close(bessel, torch.special.bessel_j0(x[:32].double()))
    close(scaled, 2 * x)


def run(*keys, **names):
    """Runs Python excerpts one after another, on the CPU, and gives their variables."""
    names["kiln"] = kiln
    for key in keys:
        exec(PYTHON[key].replace('"cuda"', '"cpu"').replace(".cuda()", ""), names)
    return names


def test_calls_from_python(torch, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/python")
    found = run("python_0", "python_1", "python_2")
    x, y = found["x"], found["y"]
    close(y, x.softmax(1))
    close(found["z"], x[1] + y[1])
    close(found["compiled"](x[0], y[0]), (2 * x[0] + y[0]).sum(), 1e-4)
    close(torch.ops.kiln.axpy(x[0], y[0]), x[0] + y[0])


def test_a_range_is_prepared(torch):
    weight, x = torch.randn(64, 4096).bfloat16(), torch.randn(3, 4096).bfloat16()
    run("runtime_0", weight=weight)
    close(kiln.library.linear(x, weight), x.double() @ weight.double().T, 4e-3)


def test_training_from_python(torch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("norm.cpp").write_text(CPP["gradients_0"])
    x, residual, weight = (
        torch.randn(3, 40, requires_grad=True),
        torch.randn(3, 40),
        torch.randn(40),
    )
    run("gradients_0", x=x, residual=residual, weight=weight)
    close(x.grad, torch.autograd.grad((normed(x + residual) * weight).sum(), x)[0])

    hidden, weight, labels = torch.randn(5, 16), torch.randn(30, 16), torch.arange(5)
    layers = {
        "hidden": hidden,
        "weight": weight,
        "teacher_hidden": hidden,
        "teacher_weight": weight,
    }
    # A student that equals its teacher has nothing to learn.
    assert abs(run("gradients_1", target=labels, labels=labels, **layers)["loss"]) < 1e-6


def test_a_recurrence_goes_on_from_its_state(torch):
    whole = [*torch.randn(3, 1, 21, 2, 16), -torch.rand(1, 21, 2), torch.rand(1, 21, 2)]
    names = ["q", "k", "v", "g", "beta"]
    first = {name: x[:, :20].requires_grad_() for name, x in zip(names, whole, strict=True)}
    last = {f"{name}1": x[:, 20] for name, x in zip(names, whole, strict=True)}
    token = run("recurrences_0", **first, **last)["token"]
    state = torch.zeros(2, 16, 16)
    for q, k, v, g, beta in zip(*(x[0] for x in whole), strict=True):
        q, k = (torch.nn.functional.normalize(x, dim=1)[:, None] for x in (q, k))
        state = state * g.exp()[:, None, None]
        state = state + k.mT * (beta[:, None, None] * (v[:, None] - k @ state))
    close(token, (q @ state).transpose(0, 1) / 4, 1e-4)
    assert first["v"].grad.any()


def test_a_block_mask(torch):
    from torch.nn.attention.flex_attention import create_block_mask

    q, k, v = torch.randn(3, 1, 1, 200, 16)
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 200, 200, device="cpu")
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    close(run("attention_0", q=q, k=k, v=v, mask=mask)["out"], expected)


def test_a_model_is_accelerated(torch, tmp_path, launched):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 24, "vocab_size": 40, "num_hidden_layers": 1}
    llama, tokens = transformers.LlamaForCausalLM, torch.arange(9)[None]
    plain = llama(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    plain.save_pretrained(tmp_path)
    model = run("python_3", torch=torch, LlamaForCausalLM=llama, name=tmp_path)["model"]
    close(model(tokens).logits, plain(tokens).logits, 2e-2)
    assert "rms_norm" in launched
