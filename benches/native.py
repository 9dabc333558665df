"""Builds benches/native/, and measures the shared library beside oneTBB, moodycamel and crossbeam.

Each run is a process of its own that checks its result, and the subjects take turns. It prints one
JSON line for each work and subject, with a value, a CPU time and a peak memory for each repeat.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lines import emit

ROOT = Path(__file__).resolve().parent.parent
FLOOR = "crossbeam-channel"
NANOSECONDS = {"ns/item": 1, "ns/update": 1, "us": 1000}


@dataclass
class Work:
    name: str
    unit: str
    program: str
    subjects: tuple[str, ...]
    arguments: tuple[object, ...]
    items: int


def works() -> Iterator[Work]:
    queues = ("unhang", "oneTBB", "moodycamel", FLOOR)
    for threads, items in ((1, 2_000_000), (4, 400_000), (40, 100_000)):
        for slots in (16, 1024):
            name = f"C queue, {threads} to {threads}, {slots} slots"
            yield Work(name, "ns/item", "queues", queues, (threads, slots), items)
    cores = len(os.sched_getaffinity(0))
    both = ("unhang", "oneTBB")
    for workers in (cores, 10 * cores):
        for cost, items in ((1, 200_000), (100, 4000)):
            name = f"C++ ordered map, {cost} us items, {workers} workers"
            in_flight = max(256, 4 * workers)
            yield Work(name, "ns/item", "maps", both, (workers, in_flight, 1000 * cost), items)
    for waiters in (8, 80):
        yield Work(f"C cancel, {waiters} waiters", "us", "calls", both, ("cancel", waiters), 10)
    for workers in (cores, 10 * cores):
        name = f"C++ stop in mid-epoch, {workers} workers"
        yield Work(name, "us", "calls", ("unhang",), ("stop", workers), 10)
    counters = ("unhang", "std::atomic")
    yield Work("C++ progress update", "ns/update", "calls", counters, ("progress", 1), 50_000_000)


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(
        words, cwd=ROOT, capture_output=True, text=True, timeout=3600, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build(folder: Path, prefix: Path | None, tiny: bool) -> str:
    """Builds the C++ programs into `folder`, and returns the path of the Rust one."""
    options = {
        "CMAKE_BUILD_TYPE": "Debug" if tiny else "Release",
        "CMAKE_PREFIX_PATH": prefix.resolve() if prefix else "",
        "UNHANG_CHECKOUT": "" if prefix else ROOT,
        "UNHANG_CARGO_TARGET_DIR": ROOT / os.environ.get("CARGO_TARGET_DIR", "target"),
    }
    settings = [f"-D{name}={value}" for name, value in options.items()]
    run("cmake", "-S", "benches/native", "-B", folder, "-U", "unhang_DIR", *settings)
    run("cmake", "--build", folder, "--parallel", len(os.sched_getaffinity(0)))
    cargo = ("cargo", "build", "--locked", "--bench=crossbeam_floor", "--message-format=json")
    messages = run(*cargo, "--profile", "dev" if tiny else "release").splitlines()
    programs = (json.loads(message).get("executable") for message in messages)
    return str(next(filter(None, programs)))


def measure(work: Work, items: int, repeats: int, folder: Path, floor: str) -> None:
    runs: dict[str, list[list[float]]] = {subject: [] for subject in work.subjects}
    for _ in range(repeats):
        for subject, figures in runs.items():
            program = (floor,) if subject == FLOOR else (folder / work.program, subject)
            figures.append([float(word) for word in run(*program, *work.arguments, items).split()])
    scale = NANOSECONDS[work.unit]
    for subject, figures in runs.items():
        emit(
            work.name,
            subject,
            work.unit,
            values=[round(wall / scale, 2) for wall, *_ in figures],
            cpu=[round(cpu / scale, 2) for _, cpu, *_ in figures],
            peak_kib=[int(peak) for _, _, *peaks in figures for peak in peaks],
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it all runs")
    parser.add_argument("--scale", type=int, default=1, help="multiply the items by this")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each subject")
    parser.add_argument("--only", default="", help="run only works whose name contains this")
    parser.add_argument("--prefix", type=Path, help="an installed unhang, in place of the checkout")
    given = parser.parse_args()
    chosen = [work for work in works() if given.only.casefold() in work.name.casefold()]
    if given.scale < 1 or given.repeats < 1:
        parser.error("--scale and --repeats must be 1 or more")
    if not chosen:
        parser.error(f"no work has {given.only!r} in its name")
    folder = ROOT / "build" / ("benches-tiny" if given.tiny else "benches")
    floor = build(folder, given.prefix, given.tiny)
    for work in chosen:
        items = max(1, work.items // 1000) if given.tiny else work.items
        measure(work, items * given.scale, 1 if given.tiny else given.repeats, folder, floor)


if __name__ == "__main__":
    main()
