"""Where a token file's time goes: to the samples, to the loader's code, or to passing the GIL.

With no workers the loader runs the same code as with them, less the hand-over between threads.
"""

import gc
import resource
import statistics
import tempfile
import time
from pathlib import Path

import torch
from loader_runs import Tokens, index_batches, load_batch

from unhang.torch import DataLoader

COLUMNS = ("wall µs", "CPU µs", "kernel µs", "trainer µs", "sleeps")
REPEATS = 15


def readings():
    used = resource.getrusage(resource.RUSAGE_SELF)
    seconds = (time.perf_counter(), time.process_time(), used.ru_stime, time.thread_time())
    return [*(value * 1e6 for value in seconds), used.ru_nvcsw]


def profile(dataset):
    size = dataset.batch_size
    subjects = {
        "a bare loop": lambda: (load_batch(dataset, batch) for batch in index_batches(dataset)),
        "DataLoader, no workers": lambda: torch.utils.data.DataLoader(dataset, size),
        "unhang, no workers": lambda: DataLoader(dataset, size),
        "unhang, 1 thread": lambda: DataLoader(dataset, size, num_workers=1),
        "unhang, 2 threads": lambda: DataLoader(dataset, size, num_workers=2),
    }
    runs = {name: [] for name in subjects}
    gc.collect()
    gc.freeze()
    for _ in range(REPEATS + 1):
        for name, batches in subjects.items():
            before = readings()
            count = len([dataset.digest(batch) for batch in batches()])
            runs[name].append([(b - a) / count for a, b in zip(before, readings(), strict=True)])
    print(f"{'For each batch':24}", *(f"{column:>11}" for column in COLUMNS))
    for name, (_warm_up, *kept) in runs.items():
        print(f"{name:24}", *(f"{statistics.median(it):11.1f}" for it in zip(*kept, strict=True)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Tokens.write(Path(folder))
        profile(Tokens(Path(folder), Tokens.batches * Tokens.batch_size))
