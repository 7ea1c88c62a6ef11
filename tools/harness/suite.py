"""Checks a suite of cases, and times each beside its peers in alternating rounds."""

import argparse
import functools
import importlib
import math
import multiprocessing
import os
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness import measure
from harness.measure import Run
from harness.results import write

PATIENCE_SECONDS = 600


@dataclass
class Setup:
    kernel: str
    inputs: list[Any]
    settings: dict[str, Any]
    flops: float
    peers: dict[str, Run]
    # The part of a result that is checked, and its true value.
    sample: Callable[[Any], Any]
    truth: Callable[[], Any]
    bytes: int = 0
    # Peers that do another job, with their operations or bytes for each of ours.
    scales: dict[str, float] = field(default_factory=dict)
    tolerance: float = 0.01
    # So many sets of inputs take turns, so that they do not stay in L2.
    rotation: int = 1
    # A peer tunes itself in its first call, which must then wait for a quiet GPU.
    tuning_peers: bool = True
    # Called in the kernel's place, where Kiln's side is more than one call.
    through: Callable[..., Any] | None = None


def library(name: str) -> Any:
    return importlib.import_module("kiln").library[name]


def numbers(words: list[str]) -> dict[str, Any]:
    pairs = (word.split("=") for word in words)
    return {key: value if value.isidentifier() else int(value) for key, value in pairs}


@dataclass
class Suite:
    kinds: dict[str, Callable[..., Setup]]
    standard_cases: Callable[[str], list[str]]
    find_kernel: Callable[[str], Any] = library
    in_graphs: bool = False
    # Makes a kind's arguments of a case's words.
    parse: Callable[[list[str]], dict[str, Any]] = numbers
    # How many cases a worker holds in the GPU's memory.
    at_once: int = 1000
    host_cycles: int = measure.host_cycles

    def main(self, parser: argparse.ArgumentParser, words: list[str]) -> int:
        return run(self, with_options(parser, self).parse_args(words))


def prepare(line: str, suite: Suite, peers: list[str]) -> Callable[[int], dict[str, Any]]:
    """Compiles and checks a case. The result times it, in so many rounds."""
    (kind, *words), *choices = (part.split() for part in line.split("|"))
    setup = suite.kinds[kind](**suite.parse(words))
    setups = [setup, *(suite.kinds[kind](**suite.parse(words)) for _ in range(setup.rotation - 1))]
    for each in setups:
        each.peers = {who: run for who, run in each.peers.items() if not peers or who in peers}
    truth = setup.truth()
    contenders, errors, notes = {}, {}, {}

    def enter(who: str, runs: list[Run]) -> None:
        try:
            result = runs[0]()
        except Exception as error:
            if who == "kiln":
                raise
            notes[who] = (str(error).splitlines() or [type(error).__name__])[0]
            return
        contenders[who] = runs
        if who not in ("copy", *setup.scales):
            errors[who] = ((setup.sample(result) - truth).norm() / truth.norm()).item()

    kernel: Any = setup.through or suite.find_kernel(setup.kernel)
    kernels = {"kiln": kernel} | {" ".join(c): kernel.configured(**numbers(c)) for c in choices}
    for name, each in kernels.items():
        enter(name, [functools.partial(each, *s.inputs, **s.settings) for s in setups])
        if not errors.get(name, 0) < setup.tolerance:
            raise ValueError(f"{name} is wrong: relative error {errors[name]:.2g}")

    def enter_peers() -> None:
        for who in setup.peers:
            enter(who, [each.peers[who] for each in setups])

    if not setup.tuning_peers:
        enter_peers()

    def timed(rounds: int) -> dict[str, Any]:
        if setup.tuning_peers:
            enter_peers()
        seconds = (measure.race_in_graphs if suite.in_graphs else measure.race)(contenders, rounds)
        ours = seconds.pop("kiln")
        seconds = {who: t / setup.scales.get(who, 1) for who, t in seconds.items()}
        row = {"kernel": setup.kernel, "seconds": ours, "flops": setup.flops, "bytes": setup.bytes}
        if rivals := setup.peers.keys() & seconds.keys():
            who = min(rivals, key=lambda rival: seconds[rival])
            row |= {"baseline": who, "baseline_seconds": seconds[who]}
            row["speedup"] = seconds[who] / ours
        return row | {"peers": seconds, "errors": errors, "notes": notes}

    return timed


def work(
    lines: list[str], suite: Suite, request: argparse.Namespace, waves: int, *shared: Any
) -> None:
    """Compiling takes far longer than timing, so processes share it, and then time in turn."""
    all_prepared, gpu, results = shared
    for wave in range(waves):
        cases = []
        for line in lines[wave::waves]:
            row = {"case": line.split("|")[0].strip(), "device": measure.device_name()}
            try:
                cases.append((row, prepare(line, suite, request.peers)))
            except Exception as error:
                results.put(row | {"error": f"{type(error).__name__}: {error}"})
            torch.cuda.empty_cache()
        all_prepared.wait()
        with gpu:
            for row, timed in cases:
                try:
                    results.put(row | timed(request.rounds))
                except Exception as error:
                    results.put(row | {"error": f"{type(error).__name__}: {error}"})
        all_prepared.wait()


def format_row(row: dict[str, Any]) -> str:
    if "error" in row:
        return f"{row['case']:<48} FAILED: {row['error']}"
    rate = f"{row['seconds'] * 1e6:8.1f} us"
    rate += f" {row['flops'] / row['seconds'] / 1e12:5.0f} TFLOP/s" if row["flops"] else ""
    rate += f" {row['bytes'] / row['seconds'] / 1e9:5.0f} GB/s" if row["bytes"] else ""
    ratios = "".join(f"  {t / row['seconds']:.3f}x {who}" for who, t in row["peers"].items())
    notes = "".join(f"\n  {who}: {note}" for who, note in row["notes"].items())
    return f"{row['case']:<48} {rate}  error {row['errors']['kiln']:.1e}{ratios}{notes}"


def with_options(parser: argparse.ArgumentParser, suite: Suite) -> argparse.ArgumentParser:
    parser.epilog = (
        "A KIND stands for its standard cases. With -, each line of standard input is a case, as "
        "--list prints them; each `| NAME=N ...` after it also times that choice of tunables."
    )
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=", ".join(suite.kinds))
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    parser.add_argument("--list", action="store_true", help="print the cases, and time nothing")
    parser.add_argument("--peer", dest="peers", action="append", help="only this one; may repeat")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 12))
    return parser


def run(suite: Suite, request: argparse.Namespace) -> int:
    """Gives the exit status."""
    if request.kinds == ["-"]:
        lines = [line for line in sys.stdin if line.strip() and not line.startswith("#")]
    elif unknown := set(request.kinds) - set(suite.kinds):
        print(f"there is no kind '{unknown.pop()}'", file=sys.stderr)
        return 2
    else:
        lines = [
            line for kind in request.kinds or suite.kinds for line in suite.standard_cases(kind)
        ]
    if request.list:
        print("\n".join(lines))
        return 0

    measure.host_cycles = suite.host_cycles
    jobs = max(min(request.jobs, len(lines)), 1)
    waves = math.ceil(len(lines) / jobs / suite.at_once)
    context = multiprocessing.get_context("fork")
    shared = (context.Barrier(jobs), context.Lock(), results := context.Queue())
    for job in range(jobs):
        arguments = (lines[job::jobs], suite, request, waves, *shared)
        context.Process(target=work, args=arguments, daemon=True).start()
    rows: list[dict[str, Any]] = []
    speedups = defaultdict(list)
    order = [line.split("|")[0].strip() for line in lines]
    for _ in lines:
        row = results.get(timeout=PATIENCE_SECONDS)
        if "speedup" in row:
            speedups[row["case"].split()[0]].append(row["speedup"])
        rows.append(row)
        rows.sort(key=lambda row: order.index(row["case"]))
        print(f"[{len(rows)}/{len(lines)}] {format_row(row)}", flush=True)
        write(request.json, rows)  # After each case, so that a run that is cut short loses nothing.
    for kind, ratios in speedups.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{kind}: geometric mean {mean:.3f}x, lowest {min(ratios):.3f}x")
    return int(any("error" in row for row in rows))
