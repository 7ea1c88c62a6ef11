"""Writes the README's plot and the tables of docs/performance.md from docs/benchmarks/*.json."""

import argparse
import json
import re
import statistics
from xml.sax.saxutils import escape

from harness import ROOT
from harness.results import Row, duration

DOCS = ROOT / "docs"

# A bar's label, its baseline, its file, and a pattern for the kernel and case of its rows.
HEADLINES = [
    ("bf16 matmul", "cuBLASLt", "dense", r"matmul bf16(?!.*50257)"),
    ("the same in 15 lines, tuned", "cuBLASLt", "products", r"matmul_plain (?!.*50257)"),
    ("matmul, bias and GELU", "cuBLASLt", "dense", r"linear"),
    ("fp8 matmul", "cuBLASLt", "products", r"scaled_matmul fp8\w* m=\d+ n=\d+ k=\d+$"),
    ("grouped matmul", "PyTorch", "products", r"grouped_matmul"),
    ("3×3 convolution", "cuDNN", "products", r"conv conv batch=(32|256) "),
    ("attention", "cuDNN", "attention", r"attention forward"),
    ("attention, backward", "cuDNN", "attention", r"attention_backward backward(?!.*determ)"),
    ("attention as a plain loop", "Triton", "plain-attention", r""),
    ("softmax, norms, sums, losses", "PyTorch", "memory-peers", r""),
]


def rows_of(file: str, pattern: str) -> list[Row]:
    rows = json.loads((DOCS / "benchmarks" / f"{file}.json").read_text())
    return [
        row for row in rows if re.match(pattern, f"{row.get('kernel', '')} {row['case']}".strip())
    ]


def plot() -> str:
    left, unit, step, top = 330, 190, 26, 34
    height = top + step * len(HEADLINES) + 24
    parts, cards = [], set()
    for number, (label, baseline, file, pattern) in enumerate(HEADLINES):
        rows = rows_of(file, pattern)
        cards |= {row["device"] for row in rows}
        mean = mean_of(rows)
        y, width = top + step * number, round(unit * mean)
        parts += [
            f'<text x="12" y="{y + 14}">{escape(label)}</text>',
            f'<text x="{left - 10}" y="{y + 14}" text-anchor="end" fill="#666">{baseline}</text>',
            f'<rect x="{left}" y="{y}" width="{width}" height="19" fill="#d9622b"/>',
            f'<text x="{left + 8}" y="{y + 14}" fill="#fff" font-weight="bold">{mean:.2f}×</text>',
        ]
    title = f"Kiln's speed over each baseline's on an {', '.join(sorted(cards))} (geometric means)"
    even = left + unit
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" width="760"',
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="12" y="20" font-weight="bold">{escape(title)}</text>',
            *parts,
            f'<path d="M{even} {top - 4}V{height - 22}" stroke="#222" stroke-dasharray="3"/>',
            f'<text x="{even}" y="{height - 8}" text-anchor="middle">1×</text>',
            "</svg>\n",
        ]
    )


def mean_of(rows: list[Row]) -> float:
    return statistics.geometric_mean(row["speedup"] for row in rows)


def rate_of(row: Row) -> str:
    # Below about 30 operations a byte, memory is what limits any recent card.
    flops, moved = row.get("flops") or 0, row.get("bytes") or 0
    if flops > 30 * moved:
        return f"{flops / row['seconds'] / 1e12:.0f} TFLOP/s"
    return f"{moved / row['seconds'] / 1e9:.0f} GB/s" if moved else ""


def each_case(rows: list[Row]) -> list[list[str]]:
    columns = {
        "Case": [f"`{row['case']}`" if "kernel" in row else row["case"] for row in rows],
        "Baseline": [row.get("baseline", "") for row in rows],
        "Time": [duration(row["seconds"]) for row in rows],
        "Rate": [rate_of(row) for row in rows],
        "Speed-up": [f"{row['speedup']:.2f}×" if "speedup" in row else "" for row in rows],
    }
    kept = [[title, *cells] for title, cells in columns.items() if any(cells)]
    return [list(line) for line in zip(*kept, strict=True)]


def each_kind(rows: list[Row]) -> list[list[str]]:
    """A case starts with its kind, unless it is spelled as `kiln bench` does."""
    kinds: dict[str, list[Row]] = {}
    for row in rows:
        kinds.setdefault(
            row["kernel"] if "[" in row["case"] else row["case"].split()[0], []
        ).append(row)
    lines = [["Kind", "Baseline", "Cases", "Geometric mean", "Lowest", "Highest"]]
    for kind, group in kinds.items():
        ratios = [row["speedup"] for row in group]
        baselines = ", ".join(sorted({row["baseline"] for row in group}))
        figures = (mean_of(group), min(ratios), max(ratios))
        lines.append([f"`{kind}`", baselines, str(len(group)), *(f"{x:.2f}×" for x in figures)])
    return lines


def table(match: re.Match[str]) -> str:
    """Follows a comment that names a form, a file and a pattern."""
    rows = rows_of(match["file"], match["pattern"].strip())
    head, *body = (each_case if match["form"] == "cases" else each_kind)(rows)
    lines = [head, ["---"] * 2 + ["--:"] * (len(head) - 2), *body]
    cards = " and ".join(sorted({row["device"] for row in rows}))
    mean = f"; geometric mean {mean_of(rows):.2f}×" if match["mean"] else ""
    footer = f"[Measured](benchmarks/{match['file']}.json) on {cards}{mean}."
    return "\n".join(
        [match["comment"], "", *(f"| {' | '.join(line)} |" for line in lines), "", footer, ""]
    )


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.add_argument("--check", action="store_true", help="only say whether they are current")
    request = parser.parse_args(words)
    page = DOCS / "performance.md"
    comment = (
        r"(?P<comment><!-- (?P<form>cases|kinds)(?P<mean>, mean)? "
        r"(?P<file>\S+)\.json:(?P<pattern>.*) -->)\n"
    )
    tables = comment + r"(\n(\|.*\n)+\n\[Measured.*\n)?"
    texts = {page: re.sub(tables, table, page.read_text()), DOCS / "headline.svg": plot()}
    stale = [path for path in texts if not path.exists() or path.read_text() != texts[path]]
    for path in stale:
        print(f"{path.name} is out of date" if request.check else f"writing {path.name}")
        if not request.check:
            path.write_text(texts[path])
    return int(request.check and bool(stale))
