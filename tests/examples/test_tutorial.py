"""Follows docs/tutorial.md as its reader would, and checks what comes of it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
BIN = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build")) / "bin"


def test_every_step(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/tutorial", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    text = (ROOT / "docs/tutorial.md").read_text()
    subprocess.check_call([sys.executable, "-c", re.search(r"```python(.*?)```", text, re.S)[1]])
    printed = {}
    for line in re.findall(r"^\$ kiln (.*)", text, re.M):
        result = subprocess.run([BIN / "kiln", *shlex.split(line)], capture_output=True, text=True)
        is_planted = "7_race" in line and "mended" not in line
        assert result.returncode == (3 if is_planted else 0), line + result.stderr
        printed[line] = result.stderr if is_planted else result.stdout

    x, a, b = (np.load(f"{name}.npy") for name in "xab")
    for name, expected, tolerance in [
        ("sum", 2 * x, 0),
        ("softmax", np.exp(a) / np.exp(a).sum(1, keepdims=True), 1e-6),
        ("product", a @ b, 5e-3),
        ("dense", np.maximum(a @ b + x, 0), 5e-3),
        ("transposed", a.T, 0),
        ("scheduled", a @ b, 5e-3),
        ("reversed", x[::-1], 0),
        ("squares", x * x, 0),
    ]:
        error = np.linalg.norm(np.load(f"{name}.npy") - expected)
        assert error <= tolerance * np.linalg.norm(expected), name

    def output_of(word):
        return next(output for line, output in printed.items() if word in line)

    race = output_of("7_race")
    assert race.startswith("race")
    assert set(re.findall(r"7_race.cpp:(\d+)", race)) >= {"11", "13"}
    assert "pipeline" in output_of("--explain")
    assert "consumer" in output_of("--svg roles")
    assert output_of("tune").startswith("5 right, 1 skipped, 0 wrong")

    def conflicts(word):
        return int(re.search(r"5_layouts.cpp:13 .* (\d+)\n", output_of(word))[1])

    # Each of four squares is read in 32 requests, which find 8 words in each of 4 banks.
    assert (conflicts("pitch=32"), conflicts("pitch=33")) == (4 * 32 * 7, 0)
