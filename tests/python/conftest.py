import os
from pathlib import Path

import pytest

import kiln

# JAX would otherwise take most of a GPU's memory from the other frameworks.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


@pytest.fixture(scope="session")
def kernels():
    return kiln.load(Path(__file__).with_name("kernels.cpp"))
