"""Installs the tools that building, testing and checking need. None of it needs root.

The build fetches its own libraries; see third_party/packages.txt.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from devtools.shell import DevError, capture, run

DEPS = Path(os.environ.get("KILN_DEPS_DIR", Path.home() / ".cache/kiln/deps")).resolve()

# Clang builds Kiln several times sooner than GCC does. The linters and fuzzers need it.
APT_FOR_BUILDING = ["clang-22", "lld-22", "g++", "python3-venv"]
APT_FOR_CHECKING = ["clang-format-22", "clang-tidy-22", "libclang-rt-22-dev"]

# Module: the requirement that provides it.
FOR_BUILDING = {"cmake": "cmake==3.31.*", "nanobind": "nanobind==3.1.*", "ninja": "ninja==1.13.*"}
FOR_CHECKING = {
    "lit": "lit",
    "mypy": "mypy",
    "numpy": "numpy",
    "pytest": "pytest",
    "ruff": "ruff",
    "scikit_build_core": "scikit-build-core==1.2.*",
    "triton": "triton==3.9.*",  # Its PTX tests the simulator.
}
FOR_DOCS = {"material": "mkdocs-material==9.*", "cxxheaderparser": "cxxheaderparser==2.*"}
FOR_WHEELS = {"abi3audit": "abi3audit", "auditwheel": "auditwheel", "wheel": "wheel"}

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

# For the tests of kernels in CUDA C++, where the machine has no toolkit.
NVRTC_WHEELS = ["nvidia-cuda-nvrtc==13.0.*", "nvidia-cuda-runtime==13.0.*"]


def announce(source: str, names: list[str]) -> None:
    print(f"installing from {source}: {' '.join(names)}", flush=True)


def install_from_apt(packages: list[str]) -> None:
    """Only for root, and only those that apt has: Kiln builds without them."""
    if os.geteuid() != 0 or not shutil.which("dpkg-query"):
        return
    listed = capture("dpkg-query", "-W", "-f=${Package} ${db:Status-Status}\n", *packages)
    missing = [name for name in packages if f"{name} installed" not in listed.stdout.splitlines()]
    apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if not missing or capture(*apt, "update").returncode != 0:
        return
    if known := [name for name in missing if capture("apt-cache", "show", name).stdout]:
        announce("apt", known)
        run(*apt, "install", "-y", "--no-install-recommends", *known)


def missing_modules(python: Path, modules: Iterable[str]) -> list[str]:
    script = (
        "import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
    )
    # In the checkout, its folder cmake/ would pass for the module.
    return capture(python, "-I", "-c", script, *modules).stdout.split()


def install_python_modules(modules: dict[str, str]) -> Path:
    """Gives a Python in DEPS that builds on this one, and has them all."""
    folder = DEPS / f"venv-{sys.version_info.major}.{sys.version_info.minor}"
    python = folder / "bin/python3"
    if not (folder / "bin/pip").exists():
        made = capture(sys.executable, "-m", "venv", "--clear", "--system-site-packages", folder)
        if made.returncode != 0:
            cause = (made.stdout + made.stderr).strip().splitlines()[0]
            raise DevError(f"cannot make {folder} ({cause}); use a Python that has venv and pip")
    if missing := [modules[module] for module in missing_modules(python, modules)]:
        announce("pip", missing)
        run(python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *missing)
    os.environ["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
    return python


def install_nvrtc(python: Path) -> None:
    roots = [DEPS, Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))]
    if any(next(root.glob("lib*/libnvrtc.so.13"), None) for root in roots):
        return
    announce("pip", NVRTC_WHEELS)
    with tempfile.TemporaryDirectory(dir=DEPS) as folder:
        pip = [python, "-m", "pip", "install", "-q", "--disable-pip-version-check"]
        run(*pip, "--no-deps", "--target", folder, *NVRTC_WHEELS)
        shutil.copytree(Path(folder, "nvidia/cu13"), DEPS, dirs_exist_ok=True)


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
