"""`kiln sim --counts`, against counts worked out from the addresses, and against Nsight Compute."""

import csv
import io
import shutil
import subprocess

import numpy as np
import pytest
from conftest import COMMAND

X = np.zeros((64, 64), np.int32)
# Kernel: global requests, sectors, shared requests, bank conflicts.
EXPECTED = {
    "wide_copy": (64, 64 * 16, 0, 0),
    "scattered_transpose": (256, 128 * 4 + 128 * 32, 0, 0),
    "conflicted_transpose": (256, 256 * 4, 256, 128 * 31),
    "padded_transpose": (256, 256 * 4, 256, 0),
    "wide_strides": (64, 32 * 5 + 32 * 4, 128, 32 * (4 + 4 + 6)),
}
METRICS = [
    "l1tex__t_requests_pipe_lsu_mem_global_op_{}.sum",
    "l1tex__t_sectors_pipe_lsu_mem_global_op_{}.sum",
    "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{}.sum",
]


def table(simulate, nvcc, kernel):
    simulate(nvcc("traffic.cu"), kernel, X, X, grid=4, block=256, options=["--counts"])
    rows = (line.replace("-", "0").split() for line in simulate.printed.splitlines()[1:])
    return {row[0]: [float(number) for number in row[1:]] for row in rows}


@pytest.mark.parametrize("kernel", EXPECTED)
def test_totals(simulate, nvcc, kernel):
    _, requests, ratio, _, shared, conflicts = np.array([*table(simulate, nvcc, kernel).values()]).T
    assert (requests.sum(), requests @ ratio, shared.sum(), conflicts.sum()) == EXPECTED[kernel]


def test_counts_go_to_their_source_lines(simulate, nvcc):
    (first, loads), (second, stores) = table(simulate, nvcc, "conflicted_transpose").items()
    assert int(second.removeprefix("traffic.cu:")) == int(first.removeprefix("traffic.cu:")) + 2
    assert loads == [16384, 128, 4, 16384, 128, 0]
    assert stores == [16384, 128, 4, 16384, 128, 128 * 31]


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_nsight_compute_counts_the_same(gpu, nvcc):
    gpu(nvcc("traffic.cu"), "wide_copy", X, X, grid=4, block=256)
    launch = '"$0" sim kernel.ptx $kernel --device gpu --grid 4 --block 256 in0.npy in1.npy'
    script = f"for kernel in {' '.join(EXPECTED)}; do {launch}; done"
    names = [metric.format(access) for metric in METRICS for access in ("ld", "st")]
    options = ["--csv", "--clock-control", "none", "--target-processes", "all"]
    command = ["ncu", *options, "--metrics", ",".join(names), "sh", "-c", script, COMMAND]
    text = subprocess.check_output(command, cwd=gpu.folder, text=True, timeout=120)
    measured = {kernel: [0] * len(METRICS) for kernel in EXPECTED}
    for row in csv.DictReader(io.StringIO(text[text.index('"ID"') :])):
        value = int(row["Metric Value"].replace(",", ""))
        measured[row["Kernel Name"]][names.index(row["Metric Name"]) // 2] += value
    for kernel, (requests, sectors, _, conflicts) in EXPECTED.items():
        assert measured[kernel] == [requests, sectors, conflicts], text
