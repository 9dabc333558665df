"""Times pure-Python work on a free-threaded Python, in a pool and in the loader. Prints JSON lines.

Under any other Python it starts again under that of `scripts/environment.sh free-threaded`.
Subjects take turns, and each run checks its result. A loader's time is that of a whole epoch.
"""

import argparse
import concurrent.futures
import os
import sys
import sysconfig
import time
from pathlib import Path

from lines import emit

FREE_THREADED = Path(__file__).resolve().parents[1] / "build/env/free-threaded/bin/python"
BATCH = 16


def tokenize(seed, length=512):
    """Makes up a text, and merges its letters in pairs. It touches no object that threads share."""
    state, letters = seed + 1, []
    for _ in range(2 * length):
        state = (state * 1103515245 + 12345) % 2147483648
        letters.append(state % 26)
    known = {}
    pairs = zip(letters[::2], letters[1::2], strict=True)
    return [known.setdefault(pair, len(known)) for pair in pairs]


def checksum(first):
    return sum(sum(tokenize(seed)) for seed in range(first, first + BATCH))


class Texts:
    def __init__(self, length):
        import torch

        self.length, self.tensor = length, torch.tensor

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.tensor(tokenize(index))


def compare(work, subjects, batches, repeats):
    expected = sum(map(checksum, range(0, batches * BATCH, BATCH)))
    times = {name: [] for name in subjects}
    for _ in range(repeats):
        for name, run in subjects.items():
            start = time.perf_counter()
            total = run(batches)
            times[name].append((time.perf_counter() - start) / batches * 1e3)
            if total != expected or sys._is_gil_enabled():
                sys.exit(f"{name} gave {total} for {expected}, or has turned the GIL on")
    for name, values in times.items():
        emit(work, name, "ms/batch", values)


def mapped(make, workers):
    def run(batches):
        with make(workers) as pool:
            return sum(pool.map(checksum, range(0, batches * BATCH, BATCH)))

    return run


def loaded(make, **options):
    def run(batches):
        loader = make(Texts(batches * BATCH), batch_size=BATCH, **options)
        return sum(int(batch.sum()) for batch in loader)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    size = (4, 1) if parser.parse_args().tiny else (300, 7)
    if not sysconfig.get_config_var("Py_GIL_DISABLED"):
        if not FREE_THREADED.exists():
            sys.exit(f"{FREE_THREADED} is missing: run scripts/environment.sh free-threaded")
        os.execv(FREE_THREADED, [FREE_THREADED, *sys.argv])

    import unhang

    pools = {
        "unhang": mapped(unhang.Pool, 2),
        "one worker": mapped(unhang.Pool, 1),
        "ThreadPoolExecutor": mapped(concurrent.futures.ThreadPoolExecutor, 2),
    }
    compare("No GIL: pure Python on a pool, 2 workers", pools, *size)

    import torch.utils.data

    import unhang.torch

    stock = torch.utils.data.DataLoader
    loaders = {
        "unhang": loaded(unhang.torch.DataLoader, num_workers=2),
        # Python 3.14's own way to start them, a fork server, imports torch again in each worker.
        "DataLoader": loaded(stock, num_workers=2, multiprocessing_context="fork"),
        "DataLoader, no workers": loaded(stock),
    }
    compare("No GIL: pure Python in the loader, 2 workers", loaders, *size)


if __name__ == "__main__":
    main()
