"""Which of a machine's CUDA toolkits the build takes its assembler from."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = [
    "include/nvPTXCompiler.h",
    "lib/libnvptxcompiler_static.a",
    "nvvm/libdevice/libdevice.10.bc",
]


def toolkit(folder, version):
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")
    (folder / "include/cuda.h").write_text(f"#define CUDA_VERSION {version}\n")
    return folder


def cmake_takes(root, tmp_path, *options):
    """The assembler's copy is not made, so an empty library will do."""
    settings = [f"-DKILN_DEPS_DIR={tmp_path}/deps", "-DKILN_OBJCOPY=true", *options]
    command = ["cmake", *settings, "-P", ROOT / "third_party/assembler.cmake"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Assembler: " in result.stdout or "No CUDA 13 toolkit" in result.stderr, result.stderr
    return f"Assembler: {root}/" in result.stdout


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CMAKE_PREFIX_PATH"])
@pytest.mark.parametrize(("version", "taken"), [(11080, False), (12040, False), (13000, True)])
def test_only_cuda_13_is_taken_unasked(tmp_path, monkeypatch, variable, version, taken):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    root = toolkit(tmp_path / "cuda", version)
    monkeypatch.setenv(variable, str(root))
    assert cmake_takes(root, tmp_path) == taken
    assert cmake_takes(root, tmp_path, f"-DKILN_CUDA_TOOLKIT={root}")


@pytest.mark.parametrize(("version", "counts"), [(12040, False), (13000, True)])
def test_setup_installs_what_only_an_old_toolkit_has(tmp_path, monkeypatch, version, counts):
    root = toolkit(tmp_path / "cuda", version)
    (root / "only-here").touch()
    monkeypatch.setenv("CUDA_HOME", str(root))
    script = "from devtools.setup import has_cuda_file; print(has_cuda_file('only-here'))"
    answer = subprocess.check_output([sys.executable, "-Bc", script], cwd=ROOT / "tools", text=True)
    assert answer.strip() == str(counts)
