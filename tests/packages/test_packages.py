"""Each way of getting Kiln, with its example built outside the source tree."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("KILN_BUILD_DIR", ROOT / "build"))
DEPS = os.environ.get("KILN_DEPS_DIR", Path.home() / ".cache/kiln/deps")
KEPT_BUNDLE = ROOT / "tests/fuzz/seeds/bundle/version-1.kiln"
# The builds from git leave out the compiler and do not optimise, to take seconds and not minutes.
QUICK = ["-DKILN_BUILD_COMPILER=OFF", "-DKILN_BUILD_COMMAND=OFF", f"-DKILN_DEPS_DIR={DEPS}"]


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("PYTHONPATH", raising=False)


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the working tree, so that changes not yet committed are tested too."""
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    folder = tmp_path_factory.mktemp("origin")
    run("git", "init", "-q", "--bare", "-b", "main", folder)
    git = ["git", f"--git-dir={folder}", f"--work-tree={ROOT}", "-C", ROOT]
    run(*git, "add", "-A")
    run(*git, "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-qm", "Test")
    return folder.as_uri()


def run(*command, **environment):
    result = subprocess.run(
        [*map(str, command)], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(example, *options):
    run("cmake", "-GNinja", "-S", f"examples/{example}", "-B", "out", *options)
    run("cmake", "--build", "out", "--target", "app")


def libraries_of(path):
    lines = run("readelf", "-d", path).splitlines()
    return {line.split("[")[1].split(".so")[0] for line in lines if "(NEEDED)" in line}


def test_find_package_after_the_installation_is_moved():
    run("cmake", "--install", BUILD, "--prefix", "first")
    prefix = Path("first").rename("moved here").resolve()
    build("find_package", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert run("out/app").split() == ["2", "6", "12"]
    listed = run(prefix / "bin/kiln", "list", "--load", "examples/python/kernels.cpp")
    assert listed.startswith("axpy(x, y, a=1)")


def test_a_component_that_kiln_lacks_is_refused():
    Path("CMakeLists.txt").write_text("project(P NONE)\nfind_package(Kiln REQUIRED sim kernals)")
    command = ["cmake", "-B", "out", f"-DCMAKE_PREFIX_PATH={BUILD}"]
    assert "component 'kernals'" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_archive_builds_a_program_that_ships_no_compiler():
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", ".")
    (archive,) = Path().glob("kiln-*.tar.gz")
    run("tar", "xf", archive)
    prefix = Path(archive.name.removesuffix(".tar.gz")).resolve()
    build("ahead_of_time", f"-DCMAKE_PREFIX_PATH={prefix}")
    (runtime,) = prefix.glob("**/libkiln-runtime.so")
    runtime.with_name("libkiln.so").resolve().unlink()
    assert run("out/app").split() == ["1", "3", "5"]
    assert runtime.stat().st_size <= 1 << 20
    system = {"libc", "libm", "libstdc++", "libgcc_s", "ld-linux-x86-64", "ld-linux-aarch64"}
    assert libraries_of(runtime) <= system


def test_the_contents_of_a_full_wheel():
    for component in ("kiln", "python"):
        run("cmake", "--install", BUILD, "--prefix", "site/kiln", "--component", component)
    assert run(sys.executable, "examples/python/app.py", PYTHONPATH="site") == "[1. 3. 5. 7.]\n"
    assert "softmax(" in run(sys.executable, "-m", "kiln", "list", PYTHONPATH="site")
    assert not [path for path in Path("site").rglob("*") if path.is_symlink()]
    assert list(Path("site").glob("kiln/share/kiln/mlir-*/**/LICENSE*"))


def test_fetch_content_from_git(git_url):
    build("fetch_content", f"-DKILN_URL={git_url}", *QUICK)
    assert run("out/app", KEPT_BUNDLE).split() == ["1", "3", "5"]


def test_pip_builds_a_wheel_from_git(git_url):
    pip, options = [sys.executable, "-m", "pip"], ["-q", "--no-index", "--no-deps"]
    run(
        *(*pip, "wheel", *options, "--no-build-isolation", "--no-cache-dir", f"git+{git_url}"),
        CMAKE_ARGS=" ".join(QUICK),
        SKBUILD_CMAKE_BUILD_TYPE="None",
    )
    run(*pip, "install", *options, "--target", "site", *Path().glob("kiln-*.whl"))
    printed = run(sys.executable, "examples/python/app.py", KEPT_BUNDLE, PYTHONPATH="site")
    assert printed == "[1. 3. 5. 7.]\n"
