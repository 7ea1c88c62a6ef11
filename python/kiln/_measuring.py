"""Tuning and profiling. Both work on copies of a call's tensors, or make up those of a `spec`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kiln import _core
from kiln._core import Kernel


class Trial(NamedTuple):
    configuration: dict[str, int]
    outcome: str  # right, skipped or wrong
    reason: str
    seconds: float | None


class Tuning(NamedTuple):
    trials: list[Trial]  # The untuned configuration is first.
    winner: Trial | None  # None on the simulator, which checks but cannot time.


class Launch(NamedTuple):
    entry: str
    blocks: int
    threads: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    occupancy: float
    limited_by: str


@dataclass(frozen=True)
class Profile:
    launches: list[Launch]
    seconds: float | None
    flops: int | None
    bytes: int | None
    roofline: float | None  # The part of the card's limit that the call attains.
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


class Timeline(NamedTuple):
    summary: str
    perfetto: str
    svg: str


def tune(
    kernel: Kernel,
    /,
    *args: Any,
    against: Kernel | None = None,
    progress: Callable[[Trial, int, int], object] | None = None,
    **kwargs: Any,
) -> Tuning:
    """Checks and times each configuration of this call, and stores the winner for later calls."""

    def report(trial: tuple[Any, ...], done: int, total: int) -> None:
        if progress:
            progress(Trial(*trial), done, total)

    found, winner = _core.tune(kernel, [against] if against else [], report, *args, **kwargs)
    trials = [Trial(*trial) for trial in found]
    return Tuning(trials, None if winner is None else trials[winner])


def profile(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Profile:
    """This call's time and resources. Print it for a summary."""
    launches, *rest = _core.profile(kernel, *args, **kwargs)
    return Profile([Launch(*launch) for launch in launches], *rest)


def timeline(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Timeline:
    """When the roles of this call's first block work and wait, as three texts."""
    return Timeline(*_core.timeline(kernel, *args, **kwargs))
