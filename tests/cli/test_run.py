import io

import numpy as np
import pytest
from numpy.lib import format as npy
from numpy.testing import assert_allclose, assert_array_equal


def to_bf16(x):
    bits = x.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def test_lists_inputs_and_defaults(library):
    lines = library("list").stdout.splitlines()
    assert {"add", "softmax", "matmul"} <= {line.split("(")[0] for line in lines}
    assert any(line.startswith("softmax(x, axis=-1") for line in lines)


@pytest.mark.parametrize(
    "dtype", ["?", "i1", ">i2", "<i4", ">i8", "u1", ">u4", ">f2", "<f4", ">f8"]
)
@pytest.mark.parametrize("order", ["C", "F"])
def test_reads_every_dtype_in_either_order(library, rng, dtype, order):
    x = np.asarray(rng.integers(0, 100, (3, 4, 5)) * (rng.random((3, 4, 5)) > 0.3), dtype, order)
    y = library.run("copy", x)
    assert y.dtype == x.dtype.newbyteorder("=")
    assert_array_equal(y, x)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_reads_every_format_version(library, version):
    x = np.arange(7, dtype=np.float32)
    with open(library.folder / "x.npy", "wb") as file:
        npy.write_array(file, x, version)
    assert_array_equal(library.run("add", "x.npy", "x.npy"), 2 * x)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,)])
def test_keeps_degenerate_shapes(library, shape):
    x = np.full(shape, 1.5, np.float32)
    y = library.run("add", x, x)
    assert y.shape == shape
    assert_array_equal(y, 2 * x)


def test_dtype_converts_first_and_writes_float32(library, rng):
    a, b = rng.standard_normal((2, 37, 19), np.float32)
    y = library.run("add", a, b, "--dtype", "bf16")
    assert y.dtype == np.float32
    assert_array_equal(y, to_bf16(to_bf16(a) + to_bf16(b)))


def test_softmax_takes_an_axis(library, rng):
    x = rng.standard_normal((33, 70), np.float32)
    e = np.exp(x.astype(np.float64))
    assert_allclose(library.run("softmax", x), e / e.sum(1, keepdims=True), rtol=1e-5)
    assert_allclose(library.run("softmax", x, "axis=0"), e / e.sum(0), rtol=1e-5)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_matmul_on_a_named_target(library, rng, target):
    a = rng.integers(-4, 5, (70, 40)).astype(np.float16)
    b = rng.integers(-4, 5, (40, 24)).astype(np.float16)
    assert_array_equal(library.run("matmul", a, b, "--target", target), a @ b)


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


GOOD = saved(np.zeros((4, 4), np.float32))
BAD_FILES = {
    "not a .npy file": b"x,y\n1,2\n",
    "zip archive": b"PK\x03\x04" + bytes(40),
    "the data has 63 of 64 bytes": GOOD[:-1],
    "the header has": GOOD[:20],
    "version": GOOD[:6] + b"\x04" + GOOD[7:],
    "malformed": GOOD.replace(b"(4, 4)", b"(4,-4)"),
    "2^48": GOOD.replace(b"(4, 4), }" + b" " * 20, b"(99999999999, 99999999999), }"),
    "'<c8'": saved(np.zeros(2, np.complex64)),
    "'|O'": saved(np.array([None])),
    "structured": saved(np.zeros(2, [("a", "f4")])),
    "9 axes": saved(np.zeros((1,) * 9)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_and_the_output_kept(library, cause):
    (library.folder / "x.npy").write_bytes(BAD_FILES[cause])
    (library.folder / "y.npy").write_bytes(b"old")
    library.refuses("run", "softmax", "x.npy", "-o", "y.npy", cause=cause)
    assert (library.folder / "y.npy").read_bytes() == b"old"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("softmin x.npy -o y.npy", "unknown kernel 'softmin'"),
        ("softmax x.npy dim=0 -o y.npy", "unknown key 'dim'"),
        ("softmax x.npy axis=one -o y.npy", "axis takes an integer"),
        ("softmax x.npy axis=0 axis=1 -o y.npy", "twice"),
        ("softmax x.npy axis=2 -o y.npy", "axis"),
        ("softmax absent.npy -o y.npy", "absent.npy: No such file"),
        ("softmax x.npy x.npy -o y.npy", "no place for"),
        ("add x.npy -o y.npy", "missing its input"),
        ("softmax x.npy", "needs -o"),
        ("softmax x.npy -o y.npy z.npy", "has 1 output, but -o names 2"),
        ("softmax x.npy -o y.npy --target sm_70", "--target takes one of"),
        ("softmax x.npy -o y.npy --dtype i32", "--dtype takes one of"),
        ("softmax x.npy -o y.npy --sms 0", "--sms takes a number"),
        ("matmul x.npy x.npy -o y.npy", "f32[2,3]"),
    ],
)
def test_bad_arguments_are_named_and_the_output_kept(library, words, cause):
    library.save("x.npy", np.zeros((2, 3), np.float32))
    (library.folder / "y.npy").write_bytes(b"old")
    library.refuses("run", *words.split(), cause=cause)
    assert sorted(path.name for path in library.folder.iterdir()) == ["x.npy", "y.npy"]
    assert (library.folder / "y.npy").read_bytes() == b"old"


def test_without_a_gpu_the_simulator_runs_with_a_notice(library, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    words = ["run", "softmax", library.save("x.npy", np.zeros(3, np.float32)), "-o", "y.npy"]
    assert "simulator" in library(*words).stderr
    assert library(*words, "--device", "sim").stderr == ""
    message = library(*words, "--device", "gpu", status=2).stderr
    assert "no NVIDIA driver" in message or "GPU" in message


def test_a_bad_index_is_named_and_nothing_is_written(library):
    indices = library.save("i.npy", np.array([1, -4012, 2]))
    weight = library.save("w.npy", np.ones((5, 8), np.float32))
    result = library("run", "embedding", indices, weight, "-o", "y.npy", status=1)
    assert "index -4012 is out of range: weight has 5 rows" in result.stderr
    assert not (library.folder / "y.npy").exists()


def test_dropout_needs_a_seed_unless_its_input_is_made_up(library):
    x = library.save("x.npy", np.ones(8, np.float32))
    library.refuses("run", "dropout", x, "-o", "y.npy", cause="missing its input seed")
    assert ".entry" in library("compile", "dropout", "f32[8]").stdout
