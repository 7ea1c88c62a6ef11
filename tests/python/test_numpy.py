import ctypes
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import kiln

X = np.arange(300, dtype=np.float32)


class Foreign:
    """A tensor that Kiln knows only through DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def test_a_call_allocates_its_outputs_or_takes_them(kernels):
    assert np.array_equal(kernels.affine(X), 2 * X)
    assert np.array_equal(kernels.affine(x=X[::-3], scale=np.float32(-1)), -X[::-3])
    wide = kernels.affine(X, bias=X.astype(np.int32), to=np.float64, scale=None)
    assert wide.dtype == np.float64
    assert np.array_equal(wide, 3 * X)

    half, negated = kernels.half_and_negated(X[:7])
    assert (half.tolist(), negated.tolist()) == ([0, 1, 2], [0, -1, -2, -3, -4, -5, -6])
    out = np.zeros(600, np.float32)[::2]
    assert kernels.affine(X, out=out) is out
    assert np.array_equal(out.base.reshape(-1, 2).T, [2 * X, 0 * X])
    assert kernels.affine(X[:0]).shape == (0,)
    assert kernels.total(X) == X.sum()


def test_a_kernel_may_write_its_input(kernels):
    x = X.copy()
    assert kernels.increment(x) == ()
    kernels.affine(x, out=x)
    assert np.array_equal(x, 2 * X + 2)


def test_every_type_of_scalar_arrives(kernels):
    y, numbers = np.zeros(10), [-7, 0.1, 42.0, True, -(2**40), -1.5, 200, 0.25, -300, 2**32 - 1]
    kernels.scalars(y, *numbers)
    assert y.tolist() == numbers


def test_the_strides_of_an_empty_tensor_mean_nothing():
    a = np.lib.stride_tricks.as_strided(np.zeros(1, np.float16), (128, 0), (2, 2))
    out = np.ones((128, 128), np.float16)
    kiln.library.matmul(a, np.zeros((0, 128), np.float16), out=out)
    assert not out.any()


def test_any_dlpack_tensor_is_taken_and_let_go(kernels):
    x, out = X.copy(), np.zeros(298, np.float32)
    wrapped = Foreign(x)
    references = sys.getrefcount(x)
    kernels.affine(wrapped, out=x)
    assert sys.getrefcount(x) == references
    kernels.affine(Foreign(x[2:]), out=Foreign(out))
    assert np.array_equal(out, 4 * X[2:])
    out.flags.writeable = False
    with pytest.raises(kiln.InputError, match="output 0 is read-only"):
        kernels.affine(Foreign(x[2:]), out=Foreign(out))
    with pytest.raises(kiln.InputError, match="pass the outputs as out="):
        kernels.affine(wrapped)


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "'x' is missing"),
        ((X, 2.0), {}, "takes 1 arguments by position"),
        (([1.0],), {}, "'x': a list is neither a tensor nor a number"),
        ((ctypes.c_float(1),), {}, "neither a tensor nor a number"),
        ((X.astype(">f4"),), {}, "'x': >f4 is not one of Kiln's dtypes"),
        ((np.ma.masked_less(X, 3),), {}, "'x': a kernel would ignore its mask"),
        ((X,), {"out": np.ma.masked_less(X, 3)}, "'out': a kernel would ignore its mask"),
        ((X.astype(np.complex64),), {}, "complex64 is not one of"),
        ((np.zeros(4, "f4,u1")["f0"],), {}, "not whole elements"),
        ((X,), {"scale": "f32"}, "'scale': a str"),
        ((X,), {"scale": 2**70}, "'scale': it does not fit"),
        ((X,), {"to": 3}, "'to': 3 is not one of"),
        ((X,), {"size": 1}, "no parameter 'size'"),
        ((X,), {"bias": X[1:]}, r"kernels.cpp:\d+: bias must be as long as x"),
        ((X,), {"out": X[1:].copy()}, r"output 0 must be f32\[300\]"),
        ((X,), {"out": np.broadcast_to(X.copy(), 300)}, "read-only"),
    ],
)
def test_a_wrong_call_names_its_cause(kernels, args, kwargs, cause):
    with pytest.raises(kiln.InputError, match=cause):
        kernels.affine(*args, **kwargs)


def test_prepare_covers_a_range_of_sizes(kernels, tmp_path, monkeypatch):
    size_class = kernels.size_class.configured()
    monkeypatch.setenv("KILN_DUMP", str(tmp_path / "prepared"))
    size_class.prepare(kiln.spec("f32", [range(1, 201)]))
    monkeypatch.setenv("KILN_DUMP", str(tmp_path / "later"))
    assert [size_class(X[:n])[0] for n in (1, 8, 9, 200)] == [1, 1, 2, 2]
    assert not (tmp_path / "later").exists()
    assert size_class(X[:201])[0] == 3
    assert (tmp_path / "later").exists()
    with pytest.raises(kiln.InputError, match="in steps of 1"):
        kiln.spec("f32", [range(0, 64, 8)])


def test_dropout_draws_from_numpys_generator():
    def masks():
        np.random.seed(5)
        kiln.library.dropout.prepare(X)
        return [kiln.library.dropout(X).tolist() for _ in range(2)]

    first, second = masks()
    assert first != second
    assert masks() == [first, second]
    with pytest.raises(kiln.InputError, match="'seed' is missing"):
        kiln.library.dropout(Foreign(X), out=X.copy())


def test_a_finding_has_its_own_type(kernels):
    with pytest.raises(kiln.Finding, match=r"^out-of-bounds"):
        kernels.overrun(X)


def test_queries_take_descriptions(kernels):
    (output,) = kernels.affine.outputs(kiln.spec("f16", [77]), to="bfloat16")
    assert (output.dtype, output.shape) == ("bf16", (77,))
    assert [tuple(p) for p in kernels.affine.parameters][:2] == [
        ("x", "tensor", False),
        ("scale", "float", True),
    ]
    assert "total" in list(kernels)
    with pytest.raises(AttributeError, match="no kernel 'nothing'"):
        _ = kernels.nothing


def test_tuning_and_profiling_work_on_copies(kernels):
    out, seen = np.zeros_like(X), []
    tuning = kiln.tune(kernels.tiled_copy, X, out=out, progress=lambda *step: seen.append(step))
    outcomes = {trial.configuration["tile"]: trial.outcome for trial in tuning.trials}
    assert outcomes == {100: "right", 64: "right", 256: "right", 4096: "skipped"}
    assert (tuning.winner, seen[-1], out.any()) == (None, (tuning.trials[-1], 4, 4), False)

    profile = kiln.profile(kernels.tiled_copy.configured(tile=64), X)
    assert (profile.launches[0].blocks, profile.seconds) == (5, None)
    assert "5 blocks of" in str(profile)


def test_threads_share_a_kernel(kernels):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: kernels.size_class(X[:n])[0], [5, 100, 300] * 8))
    assert results == [1, 2, 3] * 8


def test_the_library_runs_on_any_simulated_target():
    x = np.random.default_rng(1).normal(size=(5, 77)).astype(np.float32)
    expected = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    for target in ("sm_80", "sm_90a"):
        kiln.simulate(target)
        np.testing.assert_allclose(kiln.library.softmax(x), expected, rtol=1e-5)
    with pytest.raises(kiln.InputError, match="sm_1"):
        kiln.simulate("sm_1")


def test_loading_again_sees_an_edit(tmp_path):
    source = tmp_path / "fill.cpp"
    for value in (123, 1234):
        source.write_text(f"""
            #include <kiln/kiln.h>
            inline int constant() {{ static int value = {value}; return value; }}
            auto fill = kiln::define("fill", [](kiln::Tensor x) {{
              kiln::launch({{}}, [&] {{
                store(x.tile({{1}}, {{0}}), full({{1}}, constant(), x.dtype()));
              }});
            }}, {{"x"}});""")
        x = np.zeros(1, np.int32)
        kiln.load(source).fill(x)
        assert x[0] == value


def test_importing_brings_in_no_framework():
    script = "import kiln, sys; print({'torch', 'jax', 'cupy', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_weights_line_up_with_long_rows_that_are_unevenly_spaced():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(15, 6, 17003)).astype(np.float16)[:, :5]
    weight, bias = rng.normal(size=(2, 17003)).astype(np.float16)
    centred = x - x.mean(-1, np.float64, keepdims=True)
    expected = centred / centred.std(-1, keepdims=True) * weight + bias
    np.testing.assert_allclose(kiln.library.layer_norm(x, weight, bias), expected, atol=0.02)


def test_a_kernel_is_loaded_from_text():
    text = (Path(__file__).parents[2] / "examples/tutorial/1_add.cpp").read_text()
    assert np.array_equal(kiln.load(text).add(X, X), 2 * X)
    edited = kiln.load(source="\ufeff" + text.replace(") + load", ") * load"))
    assert np.array_equal(edited.add(X, X), X * X)
    with pytest.raises(kiln.InputError, match=r"^<source>:7: x and y differ"):
        edited.add(X, X[1:])
    with pytest.raises(kiln.InputError, match="does not compile:\n  <source>:2:"):
        kiln.load("\nint x = ;")
    with pytest.raises(kiln.InputError, match="either a path or source"):
        kiln.load()
