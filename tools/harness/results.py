"""The rows of a result file, which report.py turns into the manual's tables."""

import json
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def write(path: Path | None, rows: list[Row]) -> None:
    if path:
        path.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")


class Results:
    """For a suite that makes its own measurements. Each is printed and saved at once."""

    def __init__(self, path: Path | None, device: str) -> None:
        self.path, self.device = path, device
        self.rows: list[Row] = []

    def add(
        self, case: str, seconds: float, baseline: str, baseline_seconds: float, **more: float
    ) -> None:
        speedup = baseline_seconds / seconds
        times = f"{duration(seconds):>9}  {baseline} {duration(baseline_seconds)}"
        print(
            f"{case:<56}{times}  {speedup:.2f}x",
            *(f"{k}={v:.4g}" for k, v in more.items()),
            flush=True,
        )
        row = {"case": case, "device": self.device, "seconds": seconds, "baseline": baseline}
        self.rows.append(row | {"baseline_seconds": baseline_seconds, "speedup": speedup} | more)
        write(self.path, self.rows)


def duration(seconds: float) -> str:
    unit, scale = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    value = seconds * scale
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{decimals}f} {unit}"
