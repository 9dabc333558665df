"""Turns the benchmarks' JSON lines into a table and a chart, and judges each against its target."""

import html
import math
import os
import platform
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median

# These show what is possible, and do less than the job, so they are no peers.
REFERENCES = ("crossbeam-channel", "std::atomic", "no prefetching", "DataLoader, no workers")

# A work's name, and its targets: a least speed-up over some subjects, or a bound on its own figure.
TARGETS = [
    (r"C queue, 1 to 1", [(1.5, "oneTBB|moodycamel"), (1 / 1.3, "crossbeam")]),
    (r"C queue, 4 to 4", [(1, "oneTBB|moodycamel")]),
    (r"C\+\+ ordered map", [(1, "oneTBB")]),
    (r"C cancel|C\+\+ stop in mid-epoch", [(1000, None)]),
    (r"C\+\+ progress update", [(5, None)]),
    (r"Queue, one thread", [(10, "queue")]),
    (r"Queue, two threads", [(3, "queue")]),
    (r"prefetch$", [(20, "torchdata")]),
    (r"Pool.map$", [(10, "ThreadPool"), (20, "torchdata|SPDL")]),
    (r"Stop in mid-epoch", [(1, None), (20, "DataLoader|torchdata|SPDL")]),
    (r"progress, ", [(5, "tqdm")]),
    (r"import", [(30, None)]),
    (r"Loader: (cost per batch|first batch)", [(10, "DataLoader$")]),
    (r"Loader: .*, 2 workers, PSS of all", [(2, "DataLoader$")]),
    (r"Loader: .*(JPEG|token).* 2 workers$", [(1, "DataLoader|torchdata|SPDL")]),
    (r"Guard: step|An engine call recorded", [(20, None)]),
    (r"Idle guard: threads", [(2, None)]),
    (r"Idle guard: memory", [(2048, None)]),
    (r"Idle guard: CPU", [(0.1, None)]),
    (r"A notice reaches 1024", [(250, None)]),
    (r"Status of 1024", [(1000, None)]),
    (r"Sampling's share", [(2, None)]),
    (r"guard.step\(\) as a share", [(1, None)]),
    (r"Recording as a share", [(1, None)]),
    (r".* to last exit", [(2, None)]),
]


@dataclass
class Work:
    name: str
    unit: str
    subjects: dict[str, dict] = field(default_factory=dict)
    tenfold: dict | None = None

    @property
    def ours(self) -> float:
        return median(self.subjects["unhang"]["values"])

    def speed_up(self, pattern: str = "") -> float | None:
        """Over the best subject that matches, or else the best peer."""
        theirs = [
            median(row["values"])
            for subject, row in self.subjects.items()
            if not subject.startswith("unhang")
            and (re.match(pattern, subject) if pattern else subject not in REFERENCES)
        ]
        return min(theirs) / self.ours if theirs and self.ours > 0 else None

    def verdict(self) -> str:
        parts = []
        for figure, pattern in next(
            (found for name, found in TARGETS if re.match(name, self.name)), []
        ):
            if pattern is None:
                text, is_met = f"at most {figure:g}", self.ours <= figure
            elif ratio := self.speed_up(pattern):
                peers = pattern.replace("|", ", ").rstrip("$")
                text, is_met = f"{figure:.2g}x {peers}: {number(ratio)}x", ratio >= figure
            else:
                continue
            parts.append(text if is_met else f"{text}, **missed**")
        return "<br>".join(parts)


def works(runs: list[dict]) -> list[Work]:
    found: dict[str, Work] = {}
    for run in runs:
        for row in run["main"]:
            found.setdefault(row["work"], Work(row["work"], row["unit"])).subjects[
                row["subject"]
            ] = row
        for row in run["tenfold"]:
            if row["subject"] == "unhang" and row["work"] in found:
                found[row["work"]].tenfold = row
    return [work for work in found.values() if "unhang" in work.subjects]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def figures(row: dict) -> str:
    values = row["values"]
    if row.get("cut_off"):
        return f"hangs (cut off at {values[-1]:g})"
    spread = (
        f" ({number(min(values))} to {number(max(values))})" if min(values) != max(values) else ""
    )
    return (
        number(median(values))
        + spread
        + (f", CPU {number(median(row['cpu']))}" if row.get("cpu") else "")
    )


def tenfold(work: Work) -> str:
    if work.tenfold is None:
        return ""
    peaks = [row.get("peak_kib") for row in (work.subjects["unhang"], work.tenfold)]
    memory = " to ".join(number(median(kib) / 1024) for kib in peaks if kib)
    return number(median(work.tenfold["values"])) + (f"<br>memory {memory} MiB" if memory else "")


def table(works: list[Work]) -> str:
    lines = ["| Work | unhang | 10x the items | Beside it | Target |", "|---|---|---|---|---|"]
    for work in works:
        others = [
            f"{name}: {figures(row)}" for name, row in work.subjects.items() if name != "unhang"
        ]

        cells = [
            f"{work.name} ({work.unit})",
            figures(work.subjects["unhang"]),
            tenfold(work),
            "<br>".join(others),
            work.verdict(),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(works: list[Work]) -> str:
    """A bar for each time with a target: how much faster than the best peer, on a log scale."""
    timed = [work for work in works if work.verdict() and work.unit not in ("s", "MiB")]
    bars = [(work.name, ratio) for work in timed if (ratio := work.speed_up())]
    origin, decade, height = 400, 110, 22 * len(bars) + 56
    shapes = [
        '<text x="10" y="18" font-weight="bold">Times faster than the best peer with workers</text>'
    ]
    for power in range(4):
        x = origin + decade * power
        shapes.append(f'<path d="M{x} 26V{height - 22}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x}" y="{height - 8}" text-anchor="middle">{10**power}x</text>')
    for index, (name, ratio) in enumerate(bars):
        y, length = 32 + 22 * index, decade * math.log10(ratio)
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        shapes.append(f'<text x="10" y="{y + 12}">{html.escape(name)}</text>')
        shapes.append(f'<path d="M{origin} {y}h{length:.0f}v15H{origin}z" fill="{colour}"/>')
        shapes.append(
            f'<text x="{origin + max(length, 0) + 5:.0f}" y="{y + 12}">{number(ratio)}x</text>'
        )
    frame = f'width="800" height="{height}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {frame} fill="white"/>', *shapes, "</svg>\n"])


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("torch", "torchdata", "spdl", "tqdm")
    )
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    software = f"Python {platform.python_version()}, {peers}"
    return f"Measured on {cores} cores of {processor}, with {software}."


def publish(works: list[Work], docs: Path) -> None:
    page, mark = docs / "performance.md", "<!-- make bench writes what lies between these marks -->"
    before, _, after = page.read_text().split(mark)
    page.write_text(f"{before}{mark}\n{machine()}\n\n{table(works)}\n{mark}{after}")
    (docs / "performance.svg").write_text(chart(works))
