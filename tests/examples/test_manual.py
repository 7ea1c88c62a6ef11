"""Follows the manual as its reader would, and holds it to what it shows.

Each `console` block is run, and so is each Python block of the tutorial. Where output is shown, it
must match, but for spacing and for what `...` stands for. What needs a GPU is in `sh` blocks.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build"))
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.M | re.S)
PAGES = [page for page in sorted(ROOT.glob("docs/**/*.md")) if "```console" in page.read_text()]


def run(command, shown):
    result = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
    )
    status = 2 if shown.startswith("error") else 3 if shown.startswith("race") else 0
    assert result.returncode == status, f"{command}\n{result.stdout}"
    pattern = ".*".join(map(re.escape, "".join(shown.split()).split("...")))
    assert not shown or re.fullmatch(pattern, "".join(result.stdout.split())), result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_does_what_it_shows(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/tutorial", tmp_path, dirs_exist_ok=True)
    shutil.copy(ROOT / "examples/python/kernels.cpp", tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{BUILD}/bin", prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", f"{BUILD}/python")
    monkeypatch.setenv("KILN_TUNING_FILE", str(tmp_path / "tuning.tsv"))
    for name, shape in {"x": 128, "weight": 128, "a": (150, 200), "b": (200, 128)}.items():
        np.save(name, np.random.default_rng(0).normal(size=shape).astype(np.float32))

    for language, text, shown in BLOCK.findall(page.read_text()):
        if language == "console":
            for step in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)[1:]:
                command, _, printed = step.partition("\n")
                run(["bash", "-o", "pipefail", "-c", command], printed)
        elif page.stem == "tutorial":
            run([sys.executable, "-c", text], shown)


def test_troubleshooting_quotes_messages_that_exist():
    folders = ["cmake", "compiler", "dsl", "python", "runtime", "third_party", "tools/kiln"]
    files = (path for folder in folders for path in (ROOT / folder).rglob("*.*"))
    sources = "".join(
        path.read_text() for path in files if path.suffix in (".cpp", ".py", ".cmake")
    )
    sources = re.sub(r'"\s+f?"', "", sources)  # Joins a literal's lines.
    page = (ROOT / "docs/how-to/troubleshooting.md").read_text()
    messages = re.findall(r"^\| `(.*?)` \|", page, re.M)
    assert messages
    assert [message for message in messages if message not in sources] == []
