"""What the checks cost. `pytest -s` prints the figures."""

import os
import subprocess

import numpy as np
import pytest
from conftest import COMMAND

SMALL, LARGE = 100, 1000


@pytest.fixture
def measure(nvcc, tmp_path, rng):
    """Gives a launch's processor seconds and peak MiB, less those of a launch of one block."""
    (tmp_path / "work.ptx").write_text(nvcc("work.cu"))
    np.save(tmp_path / "x.npy", rng.integers(0, 256, LARGE * 4096).astype(np.float32))
    np.save(tmp_path / "state.npy", np.zeros(256, np.int32))

    def once(kernel, grid, options):
        launch = ["--grid", str(grid), "--block", "256", "--threads", "1", *options]
        command = [COMMAND, "sim", "work.ptx", kernel, *launch, "x.npy", "x.npy", "state.npy"]
        with subprocess.Popen(command, cwd=tmp_path) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return np.array([usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])

    return lambda kernel, grid, *options: once(kernel, grid, options) - once(kernel, 1, options)


@pytest.mark.parametrize("kernel", ["copy", "shared_product", "histogram", "chain"])
def test_memory_grows_with_the_work(measure, kernel):
    small, large = measure(kernel, SMALL), measure(kernel, LARGE)
    unchecked = measure(kernel, LARGE, "--no-checks")
    print(f"\n{kernel}: {small.round(2)}, then {large.round(2)}; unchecked {unchecked.round(2)}")
    # The floor allows for memory that loading the arrays left free.
    assert large[1] <= 15 * max(small[1], 16)
