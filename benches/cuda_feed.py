"""Measures the CUDA feed beside plain PyTorch, on GPU 0, and prints one JSON line for each result.

The verdicts on the four targets, and the card's name, go to stderr.
"""

import os
import statistics
import sys
import time

from lines import emit

import unhang.cuda

SAMPLE, BATCH = (3, 224, 224), 256
BYTES = BATCH * 3 * 224 * 224
RUNS, STEPS, SAMPLES = 5, 100, 32 * BATCH


def report(work, subject, unit, values):
    emit(work, subject, unit, values)
    return statistics.median(values)


def verdict(target, value, is_met):
    print(f"{'met' if is_met else 'MISSED'}: {target}: {value:.2f}", file=sys.stderr)


def seconds_per_step(torch, step):
    """One value for each run, after one more that warms up."""
    values = []
    for _ in range(RUNS + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
        values.append((time.perf_counter() - start) / STEPS)
    return values[1:]


def link_and_overlap(torch):
    pinned = torch.zeros(BYTES, dtype=torch.uint8).pin_memory()
    on_gpu = torch.empty_like(pinned, device="cuda")

    def copy():
        on_gpu.copy_(pinned, non_blocking=True)

    def rate(subject, seconds):
        return report("copy to the GPU", subject, "GB/s", [BYTES / s / 1e9 for s in seconds])

    def step_time(subject, step):
        values = [seconds * 1e3 for seconds in seconds_per_step(torch, step)]
        return report("step whose kernel is as long as its copy", subject, "ms", values)

    with unhang.cuda.Feed(0, BYTES) as feed:

        def through_feed(kernel=lambda: None):
            tensor = torch.from_dlpack(feed.acquire().send())
            kernel()
            del tensor

        plain = seconds_per_step(torch, copy)
        ratio = rate("unhang", seconds_per_step(torch, through_feed)) / rate("pinned copy", plain)
        verdict("0.9 of a plain pinned copy or more", ratio, ratio >= 0.9)

        trial = statistics.median(seconds_per_step(torch, lambda: torch.cuda._sleep(10**6)))
        cycles = int(10**6 * statistics.median(plain) / trial)

        def kernel():
            torch.cuda._sleep(cycles)

        step_time("copy, then kernel", lambda: (copy(), kernel()))
        ratio = step_time("unhang", lambda: through_feed(kernel)) / step_time(
            "kernel alone", kernel
        )
        verdict("a step within 1.1 of its kernel alone", ratio, ratio <= 1.1)


class Images:
    def __init__(self, torch):
        self.pixels = torch.randint(0, 256, (SAMPLES, *SAMPLE), dtype=torch.uint8)

    def __len__(self):
        return 2**30

    def __getitem__(self, index):
        return self.pixels[index * 7919 % SAMPLES]


def allocations(torch):
    """A number that grows whenever a feed or PyTorch asks the driver for memory."""
    host = getattr(torch.cuda, "host_memory_stats", dict)().get("num_host_alloc", 0)
    # A feed allocates only when it is made, and a younger one has a larger id.
    newest = max((entry.id for entry in unhang.census() if entry.kind == "feed"), default=0)
    return torch.cuda.memory_stats().get("num_device_alloc", 0) + host + newest


def drain(torch, loader, workers):
    """Rates in GB/s, and allocations once warm. Each run is far longer than the read-ahead."""
    batches, rates, steps = iter(loader), [], max(40, 8 * workers)
    for run in range(4):
        if run == 1:
            warm = allocations(torch)
        start = time.perf_counter()
        for _ in range(steps):
            next(batches).to("cuda", non_blocking=True)
        torch.cuda.synchronize()
        rates.append(steps * BYTES / (time.perf_counter() - start) / 1e9)
    return rates[1:], allocations(torch) - warm


def gather(torch):
    import unhang.torch

    images, cores = Images(torch), len(os.sched_getaffinity(0))
    counts = sorted({min(count, max(1, cores - 2)) for count in (2, 4, 8, 14)})

    def best(make, workers, **options):
        results = []
        for count in workers:
            try:
                results.append(
                    drain(torch, make(images, BATCH, num_workers=count, **options), count)
                )
            except RuntimeError as error:
                # The stock loader's workers need more shared memory than many containers have.
                if make is unhang.torch.DataLoader:
                    raise
                print(f"left out the stock loader with {count} workers: {error}", file=sys.stderr)
        return max(results, key=lambda result: statistics.median(result[0]))

    stock, _ = best(torch.utils.data.DataLoader, [0, *counts], pin_memory=True)
    ours, allocated = best(unhang.torch.DataLoader, counts, device="cuda")
    work = "gather 256 x 3 x 224 x 224 bytes to the GPU"
    ratio = report(work, "unhang", "GB/s", ours) / report(work, "torch DataLoader", "GB/s", stock)
    verdict("10 times the best stock loader or more", ratio, ratio >= 10)
    report("pinned and device allocations once warm", "unhang", "allocations", [allocated])
    verdict("no allocation once warm", allocated, allocated == 0)


def main():
    if not unhang.cuda.is_available():
        print("cuda_feed: skipped, as there is no GPU", file=sys.stderr)
        return
    import torch

    print(f"{torch.cuda.get_device_name(0)}, PyTorch {torch.__version__}", file=sys.stderr)
    link_and_overlap(torch)
    gather(torch)


if __name__ == "__main__":
    main()
