"""How the build gets its dependencies, from a mirror of the test's own."""

import hashlib
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPS = Path(os.environ.get("KILN_DEPS_DIR", Path.home() / ".cache/kiln/deps"))
PACKAGES = {
    "nvptxcompiler": ["include/nvPTXCompiler.h", "lib/libnvptxcompiler_static.a"],
    "nvvm": ["nvvm/libdevice/libdevice.10.bc"],
}


def make_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("")
    return folder


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    """A copy of third_party/ whose pins are of small archives."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "third_party", "third_party")
    Path("mirror/noarch").mkdir(parents=True)
    pins = ""
    for name, files in PACKAGES.items():
        archive = Path(f"mirror/noarch/{name}-1-0.tar.bz2")
        with tarfile.open(archive, "w:bz2") as tar:
            tar.add(make_files(Path(name), files), ".")
        pins += f"{name} noarch/{archive.name} {hashlib.sha256(archive.read_bytes()).hexdigest()}\n"
    Path("third_party/packages.txt").write_text(pins)
    monkeypatch.setenv("KILN_CONDA_MIRROR", "mirror")
    monkeypatch.setenv("KILN_DEPS_DIR", str(tmp_path / "my deps"))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, DEPS.glob("packages/py-rattler-*"))))


def configure(*options):
    """The assembler's copy is not made, so an empty library will do."""
    command = ["cmake", "-DKILN_OBJCOPY=true", *options, "-P", "third_party/assembler.cmake"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def test_a_toolkit_on_the_machine_is_taken_only_when_asked_for(tmp_path, monkeypatch):
    toolkit = make_files(tmp_path / "cuda", [name for each in PACKAGES.values() for name in each])
    for variable in ("CUDA_HOME", "CMAKE_PREFIX_PATH"):
        monkeypatch.setenv(variable, str(toolkit))
    assert f"Assembler: {tmp_path}/my deps/" in configure()
    assert f"Assembler: {toolkit}/" in configure(f"-DKILN_CUDA_TOOLKIT={toolkit}")


@pytest.mark.parametrize(
    ("content", "cause", "cure"),
    [
        (b"other", "has the wrong checksum", "mirror"),
        (None, "cannot download", "KILN_CONDA_MIRROR"),
    ],
)
def test_a_failure_is_one_line_and_a_second_try_carries_on(content, cause, cure):
    archive = Path("mirror/noarch/nvvm-1-0.tar.bz2")
    whole = archive.read_bytes()
    archive.write_bytes(content) if content else archive.unlink()
    (line,) = [line for line in configure().splitlines() if cause in line]
    assert cure in line
    kept = {path.name for path in Path("my deps/packages").iterdir()}
    assert kept == {"cmake.lock", "nvptxcompiler-1-0"}

    archive.write_bytes(whole)
    printed = configure()
    assert "Assembler: " in printed
    assert printed.count("fetching") == 1


def test_a_disk_with_no_room_is_named():
    command = "trap '' XFSZ; ulimit -f 0; cmake -P third_party/assembler.cmake"
    printed = subprocess.run(["bash", "-c", command], capture_output=True, text=True).stderr
    assert "make room there" in printed


def test_an_old_compiler_is_named():
    script = f"include(third_party/packages.cmake)\ninclude({ROOT}/cmake/toolchain_check.cmake)"
    Path("check.cmake").write_text(script)
    facts = ["SYSTEM_NAME=Linux", "CXX_COMPILER_ID=GNU", "CXX_COMPILER_VERSION=9.4"]
    command = ["cmake", *(f"-DCMAKE_{fact}" for fact in facts), "-P", "check.cmake"]
    assert (
        "9.4: set CXX to g++ 11" in subprocess.run(command, capture_output=True, text=True).stderr
    )
