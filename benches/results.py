"""Turns the benchmarks' JSON lines into a table, and judges each against its target."""

import os
import platform
import re
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from statistics import median

# These show what is possible, and do less than the job, so they are no peers.
REFERENCES = (
    "crossbeam-channel",
    "std::atomic",
    "no prefetching",
    "one worker",
    "MPI alone",
    "DataLoader, no workers",
)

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
    (r"No GIL: pure Python on a pool", [(1.7, "one worker")]),
    (r"No GIL: pure Python in the loader", [(1, "DataLoader$")]),
    (r"Guard: step|An engine call recorded", [(20, None)]),
    (r"Idle guard: threads", [(2, None)]),
    (r"Idle guard: memory", [(2048, None)]),
    (r"Idle guard: CPU", [(0.1, None)]),
    (r"A notice reaches 1024", [(250, None)]),
    (r"Status of 1024", [(1000, None)]),
    (r"Sampling's share", [(2, None)]),
    (r"guard.step\(\) as a share", [(1, None)]),
    (r"Interposer's share of an 8-byte all-reduce,", [(2, None)]),
    (r"Recording as a share", [(1, None)]),
    (r".*GIL held to last exit", [(1.3, None)]),
    (r".* to last exit", [(0.3, None)]),
    (r"Time added to a death", [(200, None)]),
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


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = ", ".join(
        f"{name} {metadata.version(name)}" for name in ("torch", "torchdata", "spdl", "tqdm")
    )
    cores = len(os.sched_getaffinity(0))
    processor = model[1] if model else platform.machine()
    software = f"Python {platform.python_version()}, {peers}"
    return f"Measured on {cores} cores of {processor}, with {software}."
