"""Runs the examples for CuTe users on the simulator, at sizes that leave partial tiles."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
KILN = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build")) / "bin/kiln"


def kiln(command, example, name, *words, folder=None):
    source = ROOT / f"examples/cute/{example}.cpp"
    line = [KILN, command, name, *words, "--load", source]
    result = subprocess.run(line, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def simulate(folder, example, name, inputs, target="sm_90a"):
    for i, array in enumerate(inputs):
        np.save(folder / f"{i}.npy", array)
    files = [f"{i}.npy" for i in range(len(inputs))]
    kiln(
        "run",
        example,
        name,
        *files,
        "-o",
        "out.npy",
        "--device",
        "sim",
        "--target",
        target,
        folder=folder,
    )
    return np.load(folder / "out.npy")


def normal(shape, dtype, order="C"):
    return np.asarray(np.random.default_rng(shape).standard_normal(shape), dtype, order=order)


@pytest.mark.parametrize("shape", [(40, 256), (17, 132), (3, 131)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_add_and_transpose(tmp_path, shape, dtype):
    x = normal(shape, dtype)
    assert np.array_equal(simulate(tmp_path, "add", "vector_add", [x, x[::-1]]), x + x[::-1])
    assert np.array_equal(simulate(tmp_path, "transpose", "transposed", [x]), x.T)


@pytest.mark.parametrize(("m", "n", "k"), [(136, 264, 328), (67, 13, 29)])
@pytest.mark.parametrize(
    ("example", "name", "target"),
    [
        ("sgemm", "sgemm", "sm_80"),
        ("hgemm", "hgemm", "sm_80"),
        ("hopper", "hopper_gemm", "sm_90a"),
        ("blackwell", "blackwell_gemm", "sm_100a"),
    ],
)
def test_products(tmp_path, example, name, target, m, n, k):
    dtype, order, tolerance = (
        (np.float32, "F", 1e-4) if example == "sgemm" else (np.float16, "C", 0.04)
    )
    if example == "hopper":  # Its one copying thread has only TMA, which takes whole 16 bytes.
        k -= k % 8
    a, b = normal((m, k), dtype, order), normal((n, k), dtype, order)
    product = simulate(tmp_path, example, name, [a, b], target)
    assert np.abs(product - a.astype(float) @ b.astype(float).T).max() < tolerance


@pytest.mark.parametrize(
    ("example", "name", "inputs", "target", "counts"),
    [
        (
            "add",
            "vector_add",
            "f32[64,256]",
            "sm_90a",
            {"ld.global.v4": 8, "ld.global": 8, "st.global.v4": 4},
        ),
        ("sgemm", "sgemm", "f32[256,256]T", "sm_80", {"ld.shared.v4": 32, "fma.rn.f32": 512}),
        (
            "hgemm",
            "hgemm",
            "f16[256,256]",
            "sm_80",
            {"cp.async.cg": 48, "ldmatrix": 40, "mma.sync": 128},
        ),
        (
            "hopper",
            "hopper_gemm",
            "f16[256,256]",
            "sm_90a",
            {"bulk.tensor": 8, "wgmma.mma_async": 4},
        ),
        (
            "blackwell",
            "blackwell_gemm",
            "f16[256,256]",
            "sm_100a",
            {"ld.sync.aligned.32x32b": 2, "tcgen05.mma": 4},
        ),
    ],
)
def test_instructions_are_the_atoms(example, name, inputs, target, counts):
    ptx = kiln("compile", example, name, inputs, inputs, "--target", target)
    assert {word: ptx.count(word) for word in counts} == counts
