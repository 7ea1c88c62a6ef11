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
