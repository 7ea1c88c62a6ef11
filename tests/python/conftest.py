import importlib
import os
from pathlib import Path

# Under conda, this loads the newer C++ library that PyTorch needs, before Kiln loads the system's.
import numpy  # noqa: F401
import pytest

import kiln

# JAX would otherwise take most of a GPU's memory from the other frameworks.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(scope="session")
def kernels():
    return kiln.load(Path(__file__).with_name("kernels.cpp"))


@pytest.fixture(params=["cpu", "cuda"])
def default_device(request):
    """Seeds PyTorch, and has it make tensors on each device in turn."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.manual_seed(0)
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that an accelerated model has called."""
    names = set()

    class Spy:
        def __getattr__(self, name):
            names.add(name)
            return kiln.library[name]

    for module in ("transformers", "_layers", "_mixers"):
        monkeypatch.setattr(importlib.import_module(f"kiln.{module}"), "library", Spy())
    return names
