"""Runs PTX through `kiln sim`, in the simulator or on a GPU."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
COMMAND = os.environ.get("KILN_COMMAND", str(HERE.parents[2] / "build/bin/kiln"))


class Runner:
    def __init__(self, folder, device):
        self.folder, self.device = folder, device

    def command(self, *words, status=0):
        result = subprocess.run(
            [COMMAND, *map(str, words)],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    def __call__(self, ptx, entry, *arguments, grid=1, block=32, status=0, options=()):
        """Gives the arrays among `arguments` as the kernel left them, or else the report.

        A pair of an array and a box is a tensor map.
        """
        (self.folder / "kernel.ptx").write_text(ptx)
        words, names = [], []
        for i, value in enumerate(arguments):
            array, box = value if isinstance(value, tuple) else (value, None)
            if isinstance(array, np.ndarray):
                np.save(self.folder / f"in{i}.npy", array)
                names.append(f"out{i}.npy")
                (self.folder / names[-1]).unlink(missing_ok=True)
                value = f"in{i}.npy:{names[-1]}" + (f"@{box}" if box else "")
            words.append(value)
        shape = ["--device", self.device, "--grid", grid, "--block", block]
        result = self.command("sim", "kernel.ptx", entry, *shape, *options, *words, status=status)
        self.printed = result.stdout
        if status == 0:
            return [np.load(self.folder / name) for name in names]
        assert not any((self.folder / name).exists() for name in names)
        return result.stderr


@pytest.fixture
def simulate(tmp_path):
    return Runner(tmp_path, "sim")


@pytest.fixture
def gpu(tmp_path):
    if not Path("/dev/nvidiactl").exists():
        pytest.skip("needs a GPU")
    return Runner(tmp_path, "gpu")


@pytest.fixture(params=["simulate", "gpu"])
def run(request):
    """Runs a test in the simulator, and again on the GPU."""
    return request.getfixturevalue(request.param)


def find_nvcc():
    folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"), os.environ["PATH"]]
    program = shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))
    if not program:
        pytest.skip("needs nvcc")
    return program


@pytest.fixture(scope="session")
def nvcc(tmp_path_factory):
    """Compiles a file of cuda/ to PTX, once."""
    program = find_nvcc()

    @functools.cache
    def compile_file(name, *options):
        target = [] if any(word.startswith("-arch") for word in options) else ["-arch=sm_90a"]
        lines = [] if "-G" in options else ["-lineinfo"]
        ptx = tmp_path_factory.mktemp("nvcc") / "out.ptx"
        command = [program, "-o", ptx, "-std=c++20", "-ptx", *target, *lines, *options]
        subprocess.run([*command, HERE / "cuda" / name], check=True, timeout=300)
        return ptx.read_text()

    return compile_file


@pytest.fixture
def rng():
    return np.random.default_rng(7)
