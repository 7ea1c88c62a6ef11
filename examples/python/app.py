"""Runs a kernel from a C++ file, or from the bundle that is named, on NumPy arrays."""

import sys
from pathlib import Path

import numpy as np

import kiln

kernels = kiln.load(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_name("kernels.cpp"))
x = np.arange(4, dtype=np.float32)
print(kernels.axpy(x, np.ones_like(x), a=2))
