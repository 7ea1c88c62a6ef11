"""What users have stored. Release 0.1.0 wrote the files in released/, which must never change."""

import re
from pathlib import Path

import numpy as np
import pytest

RELEASED = Path(__file__).parent / "released"
HOPPER = ["--load", str(RELEASED / "sm_90a.kiln"), "--target", "sm_90a"]


def rms_norm(x, weight, eps=2.0**-23):
    return x / np.sqrt(np.mean(np.square(x, dtype=float), -1, keepdims=True) + eps) * weight


def test_a_released_product_runs_with_its_tensor_maps(kiln, rng):
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in [(199, 120), (120, 136)])
    assert np.array_equal(kiln.run("matmul", a, b, *HOPPER), a.astype(int) @ b.astype(int))


def test_a_released_sum_runs_with_its_workspace(kiln, rng):
    x = rng.integers(-3, 5, 2_000_000).astype(np.float32)
    assert kiln.run("sum", x, *HOPPER) == x.sum(dtype=float)


def test_a_released_kernel_keeps_its_own_defaults(kiln):
    x = np.ones(64, np.float32)
    kept = kiln.run("dropout", x, *HOPPER)
    assert set(kept) == {0, 2}
    assert np.array_equal(kept, kiln.run("dropout", x, "p=0.5", "seed=0", *HOPPER))


def test_a_released_cluster_runs_or_is_refused_by_name(kiln, rng):
    x, weight = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 40000), 40000])
    np.testing.assert_allclose(kiln.run("rms_norm", x, weight, *HOPPER), rms_norm(x, weight), 1e-5)
    words = ["run", "rms_norm", "in0.npy", "in1.npy", "-o", "y.npy", "--device", "sim"]
    kiln.refuses(*words, *HOPPER, "--max-cluster", 8, cause="needs clusters of 10")


@pytest.mark.parametrize("target", ["sm_80", "sm_120a"])
def test_a_released_bundle_runs_on_each_of_its_targets(kiln, rng, target):
    bundled = ["--load", str(RELEASED / "two-targets.kiln"), "--target", target]
    x, weight = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 96), 96])
    assert np.array_equal(kiln.run("add", x[0], weight, *bundled), x[0] + weight)
    found = kiln.run("rms_norm", x, weight, "eps=0.5", *bundled)
    np.testing.assert_allclose(found, rms_norm(x, weight, 0.5), 1e-5)


TUNED_CALLS = {
    "matmul": "f16[200,128] f16[128,136]",
    "attention": "f16[1,2,256,64] " * 3 + "causal=true",
    "attention_decode": "f16[2,8,1,64] f16[4,2,64,64] f16[4,2,64,64] i32[2,2] i32[2]",
    "conv": "f16[2,16,8,8] f16[32,16,3,3]",
    "int4_matmul": "f16[8,256] i32[128,32] f16[2,128]",
}


@pytest.mark.parametrize("kernel", TUNED_CALLS)
def test_a_released_tuning_record_is_used(library, monkeypatch, kernel):
    records = (RELEASED / "tuning.tsv").read_text()
    configuration = re.search(rf"^1\t{kernel}\t(?:.*\t){{3}}(.*)\t.*\tend$", records, re.M)[1]
    words = ["compile", kernel, *TUNED_CALLS[kernel].split(), "--target", "sm_90a"]
    untuned, asked = library(*words).stdout, library(*words, "--config", configuration).stdout
    monkeypatch.setenv("KILN_TUNING_FILE", str(RELEASED / "tuning.tsv"))
    assert library(*words).stdout == asked != untuned
