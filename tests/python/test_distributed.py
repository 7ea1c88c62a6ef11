"""Models on several ranks, started as users start them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

EXAMPLES = Path(__file__).parents[2] / "examples/python"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_ranks_give_the_losses_of_one_process(device, tmp_path):
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    result = subprocess.run(
        [
            *torchrun,
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={ranks}",
            EXAMPLES / "distributed_training.py",
        ],
        env=os.environ | hidden | {"KILN_CACHE_DIR": str(tmp_path), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"{ranks} ranks give one process's losses") == 3
    # The model's own code would give the same losses.
    compiled = b"".join(entry.read_bytes()[:400] for entry in tmp_path.glob("*/*.entry"))
    for kernel in (b"attention_backward ", b"rms_norm ", b"swiglu ", b"linear "):
        assert kernel in compiled
