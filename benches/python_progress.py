"""Measures `unhang.progress` beside tqdm, and prints one JSON line for each work and subject.

Both draw on a real pseudo-terminal with their default settings. The times include the loop itself.
"""

import argparse
import os
import threading
import time

import tqdm
from lines import emit

import unhang

SUBJECTS = {"unhang": lambda **options: unhang.progress(show="all", **options), "tqdm": tqdm.tqdm}


def iterate(make, items, file):
    bar = make(iterable=range(items), file=file)
    for _ in bar:
        pass
    return bar.n


def update(make, items, file):
    with make(total=items, file=file) as bar:
        for _ in range(items):
            bar.update(1)
    return bar.n


def measure(work, make, items):
    """Wall and CPU nanoseconds an item. CPU time is the whole process's, drawing threads too."""
    master, slave = os.openpty()
    drawn = bytearray()

    def drain():
        try:
            while chunk := os.read(master, 65536):
                drawn.extend(chunk)
        except OSError:
            return

    reader = threading.Thread(target=drain)
    reader.start()
    with open(slave, "w", encoding="utf-8") as file:
        wall, cpu = time.perf_counter_ns(), time.process_time_ns()
        counted = work(make, items, file)
        wall, cpu = time.perf_counter_ns() - wall, time.process_time_ns() - cpu
    reader.join()
    os.close(master)
    if counted != items or f"{items}/{items}".encode() not in drawn:
        raise SystemExit(f"counted {counted} of {items}, and drew {bytes(drawn[-200:])}")
    return wall / items, cpu / items


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    parser.add_argument("--scale", type=int, default=1, help="this many times the items")
    arguments = parser.parse_args()
    if arguments.scale < 1:
        parser.error(f"--scale is {arguments.scale}; give 1 or more")
    items, repeats = (1000, 2) if arguments.tiny else (2_000_000, 7)
    for name, work in {"progress, iterating": iterate, "progress, update": update}.items():
        runs = {subject: [] for subject in SUBJECTS}
        for _ in range(repeats + 1):
            for subject, make in SUBJECTS.items():
                runs[subject].append(measure(work, make, items * arguments.scale))
        for subject, (_warm_up, *results) in runs.items():
            values, cpu = zip(*results, strict=True)
            emit(name, subject, "ns/item", values, cpu)


if __name__ == "__main__":
    main()
