"""Checks Kiln and its peers on one case, and times them in alternating rounds."""

import functools
import importlib
import itertools
import statistics
import time
from typing import Any

import torch

from peers import pytorch
from peers.cases import Case
from peers.pytorch import Run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PEERS = ["eager", "torch.compile", "triton"]
BATCH_SECONDS = 3e-3
GRAPH_SECONDS = 5e-4
host_cycles = 200_000  # More than Python takes to enqueue a run.


def device_name() -> str:
    return str(torch.cuda.get_device_name()) if DEVICE == "cuda" else "CPU, with Kiln simulated"


def prepare(who: str, case: Case, inputs: list[Any]) -> Run | None:
    if who == "kiln":
        kernel = importlib.import_module("kiln").library[case.kernel]
        return functools.partial(kernel, *inputs, **case.settings())
    if who == "triton":
        kernels = importlib.import_module("peers.triton_kernels")
        run: Run | None = kernels.prepare(case.kernel, inputs, case.settings())
        return run
    return pytorch.prepare(case.kernel, inputs, case.settings(), compiled=who != "eager")


def warm_caches(case: Case, peers: list[str]) -> None:
    """Runs everything once, for the disk caches' sake. `measure` will meet and report any error."""
    torch.compiler.reset()
    for who in ["kiln", *peers]:
        try:
            if who != "eager" and (run := prepare(who, case, case.inputs(DEVICE))):
                run()
        except Exception:
            continue
    torch.cuda.empty_cache()


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def check(case: Case, result: Any, expected: tuple[Any, ...]) -> None:
    # Peers draw other random numbers, and order ties in other ways.
    compared = {"dropout": 0, "top_k": 1}.get(case.kernel, len(expected))
    for ours, wanted in list(zip(as_tuple(result), expected, strict=True))[:compared]:
        if ours.shape != wanted.shape:
            raise ValueError(f"wrong shape: {list(ours.shape)}, not {list(wanted.shape)}")
        error = float((ours.float() - wanted).norm() / wanted.float().norm().clamp(min=1e-30))
        if not error <= (1e-2 if ours.element_size() == 2 else 1e-4):
            raise ValueError(f"wrong result: relative error {error:.2g}")


def time_round(batches: list[list[Run]]) -> list[float]:
    """Seconds a run, for each batch."""
    if DEVICE == "cpu":
        marks = [time.perf_counter()]
        for batch in batches:
            for run in batch:
                run()
            marks.append(time.perf_counter())
        spans = [end - start for start, end in itertools.pairwise(marks)]
    else:
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in batches]
        for batch, (start, end) in zip(batches, pairs, strict=True):
            # The GPU spins while Python enqueues, so that the events do not time launch overhead.
            # A peer may wait for the GPU, so each batch has a spin of its own.
            torch.cuda._sleep(host_cycles * len(batch))
            start.record()
            for run in batch:
                run()
            end.record()
        torch.cuda.synchronize()
        spans = [start.elapsed_time(end) / 1e3 for start, end in pairs]
    return [span / len(batch) for span, batch in zip(spans, batches, strict=True)]


def race(contenders: dict[str, list[Run]], rounds: int) -> dict[str, float]:
    """Each contender has one run for each set of inputs, and all take the sets in one rotation."""
    turns = itertools.count()

    def batch(who: str, size: int) -> list[Run]:
        return [contenders[who][next(turns) % len(contenders[who])] for _ in range(size)]

    names = list(contenders)
    first = time_round([batch(who, 2) for who in names])
    sizes = {
        who: min(max(int(BATCH_SECONDS / t), 1), 20) for who, t in zip(names, first, strict=True)
    }
    samples: dict[str, list[float]] = {who: [] for who in names}
    for _ in range(rounds):
        names = [*names[1:], names[0]]
        for who, t in zip(
            names, time_round([batch(who, sizes[who]) for who in names]), strict=True
        ):
            samples[who].append(t)
    return {who: statistics.median(times) for who, times in samples.items()}


def race_in_graphs(contenders: dict[str, list[Run]], rounds: int) -> dict[str, float]:
    """Like `race`, but a contender's runs are replayed from a CUDA graph, as a server's are."""
    if DEVICE == "cpu":
        return race(contenders, rounds)
    graphs, counts = {}, {}
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        for who, runs in contenders.items():
            # Whatever a first call sets up must be there before the capture.
            for run in runs:
                run()
            # Short runs are repeated, so that starting the graph is a small share of its time.
            repeats = min(int(GRAPH_SECONDS / time_round([runs[:1]])[0]) // len(runs) + 1, 16)
            graphs[who], counts[who] = torch.cuda.CUDAGraph(), repeats * len(runs)
            graphs[who].capture_begin()
            for run in runs * repeats:
                run()
            graphs[who].capture_end()
        seconds = race({who: [graph.replay] for who, graph in graphs.items()}, rounds)
    graphs.clear()
    torch.cuda.empty_cache()
    return {who: t / counts[who] for who, t in seconds.items()}


@functools.cache
def capture_stream() -> Any:
    return torch.cuda.Stream()


def measure(case: Case, peers: list[str], rounds: int) -> dict[str, Any]:
    """What goes wrong with a peer is noted, and with Kiln raised."""
    torch.compiler.reset()
    inputs = case.inputs(DEVICE)
    cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size if DEVICE == "cuda" else 0
    copies = min(4 * cache_bytes // (sum(tensor.nbytes for tensor in inputs) + 1), 64)
    sets = [inputs, *(case.inputs(DEVICE) for _ in range(copies))]
    widened = [t.float() if t.is_floating_point() and t.element_size() < 4 else t for t in inputs]
    expected = as_tuple(pytorch.prepare(case.kernel, widened, case.settings(), compiled=False)())

    contenders, notes = {}, {}
    for who in ["kiln", *peers]:
        try:
            runs = [run for each in sets if (run := prepare(who, case, each))]
            if runs:
                contenders[who] = runs
                check(case, runs[0](), expected)
        except Exception as error:
            if who == "kiln":
                raise
            notes[who] = (str(error).splitlines() or [type(error).__name__])[0]
            # Some of PyTorch's narrow kernels are inexact, and still what its users get.
            if not notes[who].startswith("wrong result"):
                contenders.pop(who, None)

    # A peer that takes many times as long as another would use up the rounds, so it is timed once.
    once = dict(
        zip(contenders, time_round([runs[:1] for runs in contenders.values()]), strict=True)
    )
    limit = max(BATCH_SECONDS, 3 * min((once[who] for who in peers if who in once), default=0))
    close = {who: runs for who, runs in contenders.items() if who == "kiln" or once[who] <= limit}
    seconds = once | race(close, rounds)
    ours = seconds.pop("kiln")
    best = min(seconds, key=lambda who: seconds[who], default=None)
    row = {"seconds": ours, "baseline": best, "peers": seconds, "notes": notes}
    return row | (
        {"baseline_seconds": seconds[best], "speedup": seconds[best] / ours} if best else {}
    )
