"""Kernels compiled ahead of time: bundles, and code with a description."""

import json
import operator
import shutil

import numpy as np
import pytest
from conftest import ROOT

X = np.arange(300, dtype=np.float32)


def export(command, *words):
    command("compile", *words, "--emit", "bundle", "-o", "k.kiln")


def test_a_bundle_serves_every_branch_on_every_target(own, library):
    export(own, "size_class", "f32[101]", "+", "total", "f32[4]", "--target", "sm_80,sm_90a")
    for target in ("sm_80", "sm_90a"):
        bundled = ["--load", "k.kiln", "--target", target, "--device", "sim"]
        classes = [library.run("size_class", X[:n], *bundled)[0] for n in (8, 9, 200, 201)]
        assert classes == [1, 2, 2, 3]
        assert library.run("total", X, *bundled)[0] == 44850

    words = ["run", "total", "-o", "y.npy", "--load", "k.kiln"]
    library.refuses(*words, library.save("x.npy", X), "--target", "sm_86", cause="not built for")
    library.refuses(*words, "x.npy", "--dtype", "f16", cause="needs 'x' to be f32")
    library.refuses("tune", "total", "f32[4]", "--load", "k.kiln", cause="comes from a bundle")


def test_an_aligned_example_serves_ragged_sizes_unless_told_otherwise(own, library):
    export(own, "total", "f32[4]")
    for n in (1, 127, 300):
        assert library.run("total", X[:n], "--load", "k.kiln")[0] == n * (n - 1) / 2
    export(own, "total", "f32[4]", "--aligned")
    words = ["run", "total", library.save("x.npy", X[1:]), "-o", "y.npy", "--load", "k.kiln"]
    library.refuses(*words, cause="needs 'x' to be a multiple of 16")


def test_an_aligned_product_serves_any_matrices(library, rng):
    shutil.copy(ROOT / "examples/tutorial/3_matmul.cpp", library.folder)
    export(library, "matmul", "f16[64,64]", "f16[64,64]", "--load", "3_matmul.cpp")
    for m, k, n in (64, 64, 64), (33, 64, 7), (1, 31, 64), (130, 5, 131):
        a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n)))
        assert np.array_equal(library.run("matmul", a, b, "--load", "k.kiln"), a @ b)


def test_rows_of_a_specialized_length_get_no_ragged_variant(library):
    source = (ROOT / "examples/tutorial/1_add.cpp").read_text()
    (library.folder / "k.cpp").write_text(source.replace("{x.dim(0)}", "{specialize(x.dim(0))}"))
    words = ["add", "f32[8]", "f32[8]", "--load", "k.cpp", "--emit", "bundle", "-o", "k.kiln"]
    assert library("compile", *words, "--resources").stderr.count("registers") == 1


@pytest.mark.parametrize("example", [["f32[4]"], ["f32[4]", "--only-examples"], ["f32[1..9]"]])
def test_a_bundle_names_files_without_their_folders(own, library, example):
    export(own, "total", *example, "+", "library.gelu", "f32[8]")
    bundle = (own.folder / "k.kiln").read_bytes()
    assert b"kernels.cpp" in bundle
    for folder in (ROOT, own.folder):
        assert bytes(folder) not in bundle


def test_long_jobs_show_progress_where_it_is_wanted(own, monkeypatch):
    bundle = ["compile", "size_class", "f32[101]", "--emit", "bundle", "-o", "k.kiln"]
    assert own(*bundle).stderr == ""
    monkeypatch.setenv("KILN_PROGRESS", "1")
    assert "compiling size_class: 1 of 3 variants" in own(*bundle).stderr
    words = ["run", "total", own.save("x.npy", X), "-o", "y.npy", "--device", "sim"]
    assert "simulating: 1 of " in own(*words).stderr


def test_a_bundle_may_hold_only_its_examples_branches(own, library):
    export(own, "size_class", "f32[7]", "+", "size_class", "f32[999]", "--only-examples")
    assert [library.run("size_class", X[:n], "--load", "k.kiln")[0] for n in (8, 201)] == [1, 3]
    words = ["run", "size_class", library.save("x.npy", X[:9]), "-o", "y.npy", "--load", "k.kiln"]
    library.refuses(*words, cause="no variant in its bundle was built for these sizes")
    own.refuses("compile", "size_class", "f32[7]", "--only-examples", cause="needs --emit bundle")


def test_a_bundle_for_ranges_serves_them_and_names_them(own, library):
    export(own, "size_class", "f32[3..9]", "+", "size_class", "f32[250..280]")
    classes = [library.run("size_class", X[:n], "--load", "k.kiln")[0] for n in (3, 8, 9, 250, 280)]
    assert classes == [1, 1, 2, 3, 3]
    for n in (2, 10, 249, 281):
        words = ["run", "size_class", library.save("x.npy", X[:n]), "-o", "y.npy"]
        for cause in ("from 3 to 9 on axis 0 of 'x'", "from 250 to 280"):
            library.refuses(*words, "--load", "k.kiln", cause=cause)

    bundle = ["--emit", "bundle", "-o", "k.kiln"]
    own.refuses("compile", "size_class", "f32[9..3]", *bundle, cause="holds no size")
    own.refuses("compile", "size_class", "f32[1..]", *bundle, cause="'' is not an extent")
    own.refuses("compile", "size_class", "f32[1..9999999]", *bundle, cause="span more than")
    own.refuses("compile", "size_class", "f32[1..9]", cause="only a bundle takes a range")


def test_a_bundle_for_a_range_of_tokens_serves_cards_with_narrow_clusters(library, rng):
    export(library, "linear", "f16[1..40,4096]", "f16[64,4096]", "residual=f16[1..40,64]")
    weight = rng.integers(-1, 2, (64, 4096)).astype(np.float16)
    for tokens, most in (1, 16), (17, 16), (40, 2):
        x, residual = (rng.integers(-1, 2, (tokens, n)).astype(np.float16) for n in (4096, 64))
        words = [f"residual={library.save('r.npy', residual)}", "--load", "k.kiln"]
        y = library.run("linear", x, weight, *words, "--device", "sim", "--max-cluster", str(most))
        assert np.array_equal(y, x.astype(int) @ weight.astype(int).T + residual)


def test_a_library_kernel_is_exported_for_all_sizes(library, rng):
    export(library, "softmax", "f32[64,1024]", "--aligned")
    for length in (4, 1000, 40000):
        x = rng.normal(size=(3, length)).astype(np.float32)
        expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
        np.testing.assert_allclose(library.run("softmax", x, "--load", "k.kiln"), expected, 1e-5)
    for most, widest in (16, 10), (8, 2):
        card = ["--load", "k.kiln", "--device", "sim", "--max-cluster", str(most)]
        np.testing.assert_allclose(library.run("softmax", x, *card), expected, 1e-5)
        assert f" {3 * widest} blocks of" in library("profile", "softmax", "in0.npy", *card).stdout


def test_an_examples_narrower_clusters_serve_only_the_cards_that_need_them(library):
    export(library, "softmax", "f32[1,36000]", "+", "softmax", "f32[1,40000]", "--only-examples")
    words = ["profile", "softmax", "f32[1,40000]", "--load", "k.kiln", "--device", "sim"]
    for most, widest in (16, 10), (8, 8), (5, 4), (2, 2):
        assert f" {widest} blocks of" in library(*words, "--max-cluster", most).stdout


def test_the_kept_bundle_of_version_1_still_runs(kiln):
    kept = str(ROOT / "tests/fuzz/seeds/bundle/version-1.kiln")
    assert np.array_equal(kiln.run("axpy", X, X, "a=3", "--load", kept), 4 * X)


def evaluate(description, arguments):
    """What a program that uses the driver alone would do, for the operations that it meets."""
    binary = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
        "div": lambda a, b: int(a / b),
        "rem": lambda a, b: a - int(a / b) * b,
        "less": operator.lt,
        "equal": operator.eq,
        "bit_and": operator.and_,
        "bit_or": operator.or_,
        "bit_xor": operator.xor,
        "shift_left": operator.lshift,
        "shift_right": operator.rshift,
        "min": min,
        "max": max,
    }
    values = []
    for name, *x in description["expressions"]:
        if name in binary:
            values.append(int(binary[name](values[x[0]], values[x[1]])))
        elif name == "select":
            values.append(values[x[1] if values[x[0]] else x[2]])
        else:
            values.append(x[0] if name == "constant" else arguments[x[0]][name])
    return values


def test_a_description_is_enough_to_launch(own, library):
    own("compile", "affine", "f32[4]", "--description", "k.json", "-o", "k.ptx")
    description = json.loads((own.folder / "k.json").read_text())
    names = [argument["name"] for argument in description["arguments"]]
    assert (description["version"], names) == (1, ["x", "scale", "bias", "to", "output 0"])
    own.save("x.npy", X)
    arguments = {
        0: {"address": "x.npy", "extent": 300},
        1: {"scalar": int(np.float32(3).view(np.int32))},
        4: {"address": "x.npy:y.npy", "extent": 300},
    }
    values = evaluate(description, arguments)
    (launch,) = description["launches"]
    library(
        *("sim", "k.ptx", launch["entry"], "--shared", launch["shared_bytes"]),
        *("--grid", ",".join(str(values[i]) for i in launch["grid"])),
        *("--block", ",".join(map(str, launch["block"]))),
        *(values[parameter["value"]] for parameter in launch["parameters"]),
    )
    assert np.array_equal(np.load(own.folder / "y.npy"), 3 * X)


def test_one_variant_serves_an_optional_scalar_given_or_not(library):
    export(library, "rms_norm", "f64[2]", "f64[2]", "--only-examples")
    x, ones = np.full(2, 2.0**-26), np.ones(2)
    assert np.allclose(library.run("rms_norm", x, ones, "--load", "k.kiln"), 0.5**0.5)
    assert np.allclose(library.run("rms_norm", x, ones, "eps=0", "--load", "k.kiln"), 1)
