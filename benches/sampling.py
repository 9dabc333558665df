"""What `unhang status --seconds` costs a step while it runs.

The trainer and its sampler share one core, and the step never sleeps, so all the cost falls on it.
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lines import emit

import unhang

WORK = "A step of 30 Python frames while it is sampled, on one core"


def layer(depth: int) -> int:
    return layer(depth - 1) if depth else sum(range(100_000))


def is_sampled() -> bool:
    try:
        names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    except OSError:
        return True
    return "unhang-status\n" in names


def train(step: Callable[[], object], is_over: Callable[[], bool]) -> float:
    """The mean step, in milliseconds."""
    start, steps = time.perf_counter(), 0
    while not steps or not is_over():
        layer(30)
        step()
        steps += 1
    return (time.perf_counter() - start) / steps * 1e3


def after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() >= end


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    seconds, repeats = (1, 1) if parser.parse_args().tiny else (5, 5)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    plain, sampled = [], []
    with ThreadPoolExecutor(1) as pool, unhang.guard() as guard:
        for _ in range(repeats):
            train(guard.step, lambda: not is_sampled())
            plain.append(train(guard.step, after(seconds)))
            asked = pool.submit(unhang.status, seconds=seconds + 2)
            sampled.append(train(guard.step, after(seconds)))
            train(guard.step, asked.done)
            summary = asked.result()["finding"]["summary"]
            if "none was seen to wait" not in summary:
                raise SystemExit(f"the trainer was not sampled: {summary}")
    emit(WORK, "not sampled", "ms", plain)
    emit(WORK, "unhang", "ms", sampled)
    costs = [(slower / usual - 1) * 100 for usual, slower in zip(plain, sampled, strict=True)]
    emit("Sampling's share of that step", "unhang", "%", costs)


if __name__ == "__main__":
    main()
