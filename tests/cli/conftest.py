"""Runs the `kiln` command as a user would, in a folder of its own."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
COMMAND = os.environ.get("KILN_COMMAND", str(ROOT / "build/bin/kiln"))
BUILD = Path(COMMAND).parents[1]


class Kiln:
    def __init__(self, folder, *options):
        self.folder = folder
        self.options = options

    def __call__(self, *arguments, stdin="", status=0):
        result = subprocess.run(
            [COMMAND, *map(str, [*arguments[:1], *self.options, *arguments[1:]])],
            cwd=self.folder,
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
def kiln(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path.parent / "cache"))
    monkeypatch.delenv("KILN_TUNING_FILE", raising=False)
    return Kiln(tmp_path)


@pytest.fixture
def library(kiln):
    """The command, for tests that need the library's kernels."""
    if not kiln("list").stdout:
        pytest.skip("built without the compiler")
    return kiln


@pytest.fixture(scope="session")
def own_kernels(tmp_path_factory):
    """Built once: a source file is cached only for one working directory."""
    path = tmp_path_factory.mktemp("own") / "kernels.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{BUILD}/include", "-o", path]
    subprocess.check_call(["c++", *flags, ROOT / "tests/python/kernels.cpp"])
    return path


@pytest.fixture
def own(library, own_kernels):
    """The command, with the tests' own kernels loaded."""
    return Kiln(library.folder, "--load", own_kernels)


@pytest.fixture
def rng():
    return np.random.default_rng(7)
