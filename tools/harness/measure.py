"""The one timing loop: contenders take turns in rounds, and each gets its median."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

Run = Callable[[], Any]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SECONDS = 3e-3
GRAPH_SECONDS = 5e-4
host_cycles = 200_000  # More than Python takes to enqueue a run.


def device_name() -> str:
    return str(torch.cuda.get_device_name()) if DEVICE == "cuda" else "CPU, with Kiln simulated"


def as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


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
