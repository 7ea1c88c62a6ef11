"""Runs the `kiln` command as a user would, in a folder of its own."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

COMMAND = os.environ.get("KILN_COMMAND", str(Path(__file__).parents[2] / "build/bin/kiln"))


class Kiln:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *arguments, stdin="", status=0):
        result = subprocess.run(
            [COMMAND, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, "KILN_CACHE_DIR": str(self.folder.parent / "cache")},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
        assert result.returncode == status, result.stderr
        return result

    def refuses(self, *arguments, cause):
        message = self(*arguments, status=2).stderr
        assert cause in message
        assert len(message.splitlines()) <= 5

    def save(self, name, array):
        np.save(self.folder / name, array)
        return name

    def run(self, kernel, *arguments, outputs=1):
        """Saves the arrays among `arguments`, runs the kernel, and loads what it wrote."""
        words = [
            word if isinstance(word, str) else self.save(f"in{i}.npy", word)
            for i, word in enumerate(arguments)
        ]
        names = [f"out{i}.npy" for i in range(outputs)]
        self("run", kernel, *words, "-o", *names)
        results = [np.load(self.folder / name) for name in names]
        return results[0] if outputs == 1 else results


@pytest.fixture
def kiln(tmp_path):
    return Kiln(tmp_path)


@pytest.fixture
def library(kiln):
    """The command, for tests that need the library's kernels."""
    if not kiln("list").stdout:
        pytest.skip("built without the compiler")
    return kiln


@pytest.fixture
def rng():
    return np.random.default_rng(7)
