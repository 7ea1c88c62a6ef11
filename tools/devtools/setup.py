"""Installs what Kiln needs and the machine lacks: from apt, then pip, then conda-forge."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from devtools.shell import DevError, capture, job_count, run

DEPS = Path(os.environ.get("KILN_DEPS_DIR", Path.home() / ".cache/kiln/deps")).resolve()

APT_PACKAGES = [
    *("clang-22", "lld-22", "clang-format-22", "clang-tidy-22", "libclang-rt-22-dev"),
    *("llvm-22-dev", "llvm-22-tools", "libmlir-22-dev", "mlir-22-tools"),
    *("libfmt-dev", "libxxhash-dev", "libzstd-dev", "nlohmann-json3-dev", "zlib1g-dev"),
    *("ccache", "cmake", "g++", "git", "ninja-build", "python3-dev", "python3-venv"),
]

# Module: the requirement that provides it.
PYTHON_MODULES = {
    "lit": "lit",
    "mypy": "mypy",
    "nanobind": "nanobind",
    "numpy": "numpy",
    "pytest": "pytest",
    "ruff": "ruff",
    "scikit_build_core": "scikit-build-core",
    "triton": "triton==3.9.*",  # Its PTX tests the simulator.
}

# What the tests of the Python package run on. PyPI's PyTorch brings gigabytes of CUDA and a Triton
# of its own, so they get an environment apart, with conda-forge's build for CPUs where possible.
TORCH_VERSION = "2.13"
FRAMEWORKS = {
    "accelerate": "accelerate==1.*",
    "jax": "jax>=0.6,<0.12",
    "pytest": "pytest",
    "torch": f"torch=={TORCH_VERSION}.*",
    "transformers": "transformers==5.17.*",
}

CONDA = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
CONDA_FORGE = ["--override-channels", "-c", "conda-forge"]

# Wheel: files that show it to be there already, perhaps in a CUDA 13 toolkit.
NVIDIA_WHEELS = {
    "nvidia-nvptxcompiler==13.0.*": ["include/nvPTXCompiler.h", "lib/libnvptxcompiler_static.a"],
    "nvidia-nvvm==13.0.*": ["nvvm/libdevice/libdevice.10.bc"],
    "nvidia-cuda-nvrtc==13.0.*": ["lib/libnvrtc.so.13", "lib/libnvrtc-builtins.so.13.0"],
    "nvidia-cuda-runtime==13.0.*": ["include/cuda.h", "include/cuda_fp16.h"],
    "nvidia-nvtx==13.0.*": ["include/nvtx3"],
}

# The tests hold Kiln's PTX to this assembler, which is that of the oldest driver supported.
OLDEST_PTXAS_WHEEL = "nvidia-cuda-nvcc-cu12==12.0.*"
OLDEST_PTXAS = DEPS / "cuda-12.0/ptxas"

# Debian 12's are too old. Header: the conda-forge package, and the source and its tag.
CPP_LIBRARIES = {
    "catch2/catch_all.hpp": ("catch2=3.6.0", "https://github.com/catchorg/Catch2", "v3.6.0"),
    "dlpack/dlpack.h": ("dlpack=1.3", "https://github.com/dmlc/dlpack", "v1.3"),
}


def announce(source: str, names: list[str]) -> None:
    print(f"installing from {source}: {' '.join(names)}", flush=True)


def install_apt_packages() -> None:
    if not shutil.which("dpkg-query"):
        print(f"no apt here, so these must be installed already: {' '.join(APT_PACKAGES)}")
        return
    listed = capture("dpkg-query", "-W", "-f=${Package} ${db:Status-Status}\n", *APT_PACKAGES)
    installed = listed.stdout.splitlines()
    missing = [name for name in APT_PACKAGES if f"{name} installed" not in installed]
    if not missing:
        return
    announce("apt", missing)
    root = [] if os.geteuid() == 0 else ["sudo"]
    if root and not shutil.which("sudo"):
        raise DevError(f"as root, run: apt-get install {' '.join(missing)}")
    apt = [*root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    run(*apt, "update")
    unknown = [name for name in missing if not capture("apt-cache", "show", name).stdout]
    if unknown:
        raise DevError(f"apt has no {', '.join(unknown)}; add the LLVM project's apt repository")
    run(*apt, "install", "-y", "--no-install-recommends", *missing)


def missing_modules(python: Path, modules: Iterable[str] = PYTHON_MODULES) -> list[str]:
    script = (
        "import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
    )
    return capture(python, "-c", script, *modules).stdout.split()


def install_python_modules() -> Path:
    """Gives a Python that has them all: this one, or else one in DEPS that builds on it."""
    if not missing_modules(Path(sys.executable)):
        return Path(sys.executable)
    python = DEPS / "venv/bin/python3"
    if not python.exists():
        run(sys.executable, "-m", "venv", "--clear", "--system-site-packages", DEPS / "venv")
    if missing := [PYTHON_MODULES[module] for module in missing_modules(python)]:
        announce("pip", missing)
        run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *missing)
    return python


def is_cuda_13(toolkit: Path) -> bool:
    header = toolkit / "include/cuda.h"
    version = rb"#define CUDA_VERSION +13\d{3}"
    return header.exists() and re.search(version, header.read_bytes()) is not None


def has_cuda_file(name: str) -> bool:
    """An older toolkit does not count, here or in third_party/assembler.cmake."""
    toolkits = [Path(os.environ.get("CUDA_HOME", DEPS)), Path("/usr/local/cuda")]
    places = ("", "targets/x86_64-linux")
    roots = [DEPS, *(root for root in toolkits if any(is_cuda_13(root / at) for at in places))]
    return any((root / at / name).exists() for root in roots for at in places)


def install_from_wheel(python: Path, wheel: str, part: str, destination: Path) -> None:
    announce("pip", [wheel])
    with tempfile.TemporaryDirectory(dir=DEPS) as folder:
        pip = [python, "-m", "pip", "install", "-q", "--disable-pip-version-check"]
        run(*pip, "--no-deps", "--target", folder, wheel)
        shutil.copytree(Path(folder, part), destination, dirs_exist_ok=True)


def install_nvidia_files(python: Path) -> None:
    for wheel, names in NVIDIA_WHEELS.items():
        if not all(map(has_cuda_file, names)):
            install_from_wheel(python, wheel, "nvidia/cu13", DEPS)
    if not OLDEST_PTXAS.exists():
        install_from_wheel(python, OLDEST_PTXAS_WHEEL, "nvidia/cuda_nvcc/bin", OLDEST_PTXAS.parent)


def build_from_source(url: str, tag: str) -> None:
    announce("source", [f"{url} {tag}"])
    with tempfile.TemporaryDirectory() as folder:
        run(
            "git",
            "-c",
            "advice.detachedHead=false",
            "clone",
            "-q",
            "--depth=1",
            "-b",
            tag,
            url,
            folder,
        )
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_CXX_STANDARD=20", "-DBUILD_TESTING=OFF"]
        place = [f"-DCMAKE_INSTALL_PREFIX={DEPS}", "-DCMAKE_POSITION_INDEPENDENT_CODE=ON"]
        run("cmake", "-GNinja", "-S", folder, "-B", f"{folder}/out", *options, *place)
        run("ninja", "-C", f"{folder}/out", "-j", job_count(), "install")


def install_cpp_libraries() -> None:
    missing = [how for name, how in CPP_LIBRARIES.items() if not (DEPS / "include" / name).exists()]
    if not missing:
        return
    if not CONDA:
        for _, url, tag in missing:
            build_from_source(url, tag)
        return
    packages = [package for package, _, _ in missing]
    announce("conda-forge", packages)
    # This file makes the folder an environment, whatever else it holds already.
    (DEPS / "conda-meta").mkdir(exist_ok=True)
    (DEPS / "conda-meta/history").touch()
    run(CONDA, "install", "-q", "-y", "-p", DEPS, *CONDA_FORGE, "--no-deps", *packages)


def install_frameworks(python: Path) -> Path:
    """Gives a Python of the same version that has them: `python`, or else one in DEPS."""
    if not missing_modules(python, FRAMEWORKS):
        return python
    version = capture(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])").stdout
    folder = DEPS / f"frameworks-{version.strip()}"
    own, receipt = folder / "bin/python3", folder / "installed.txt"
    requirements = list(FRAMEWORKS.values())
    if receipt.exists() and receipt.read_text().split() == requirements:
        return own
    shutil.rmtree(folder, ignore_errors=True)
    if CONDA:
        packages = [f"python={version.strip()}", "pip", f"pytorch={TORCH_VERSION}=cpu_generic*"]
        announce("conda-forge", packages)
        run(CONDA, "create", "-q", "-y", "-p", folder, *CONDA_FORGE, *packages)
    else:
        run(python, "-m", "venv", folder)
    announce("pip", requirements)
    run(own, "-m", "pip", "install", "-q", "--no-compile", *requirements)
    # This compiles just the modules that the tests use.
    run(own, "-c", "import accelerate, jax, pytest, transformers.models.llama.modeling_llama")
    receipt.write_text("\n".join(requirements))
    return own


def install_missing() -> Path:
    """Gives the Python to build and test with."""
    DEPS.mkdir(parents=True, exist_ok=True)
    install_apt_packages()
    python = install_python_modules()
    install_nvidia_files(python)
    install_cpp_libraries()
    return python
