"""The soak's parts that run in an interpreter of their own: soak_python.py PART COUNT SEED."""

import contextlib
import gc
import io
import itertools
import os
import random
import sys
import time
import warnings

import unhang


def usage():
    with open("/proc/self/statm") as sizes:
        megabytes = int(sizes.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), megabytes


def settled_usage(threads):
    gc.collect()
    end = time.monotonic() + 30
    while unhang.census() or usage()[0] > threads:
        assert time.monotonic() < end, f"still alive: {unhang.census()}, {usage()[0]} threads"
        time.sleep(0.005)
    return usage()


def batches():
    for number in itertools.count():
        yield [number] * 64


def filled_queue():
    queue = unhang.Queue(4)
    for batch in itertools.islice(batches(), 4):
        queue.put(batch)
    return queue


def busy_stream():
    makers = [
        lambda: unhang.prefetch(batches(), depth=random.randint(1, 16)),
        lambda: unhang.Pool(random.randint(1, 3)).map(sum, batches()),
        lambda: unhang.prefetch(unhang.Pool(2).map(len, unhang.prefetch(batches()))),
        lambda: unhang.progress(unhang.prefetch(batches()), file=io.StringIO()),
        filled_queue,
    ]
    stream = iter(random.choice(makers)())
    for _ in range(random.randint(0, 4)):
        next(stream)
    return stream


def abandon(count):
    threads = usage()[0]
    for _ in range(500):
        busy_stream()
    before = settled_usage(threads)
    for _ in range(count):
        busy_stream()
    after = settled_usage(threads)
    assert after[:2] == before[:2] and after[2] < before[2] + 8, (
        f"threads, descriptors, MiB: {before} -> {after}"
    )
    print(f"memory went from {before[2]:.1f} to {after[2]:.1f} MiB")


def exit_busy(status):
    global kept
    pool = unhang.Pool(2)
    spinning = pool.map(abs, itertools.count())
    kept = (
        [busy_stream() for _ in range(3)],
        unhang.prefetch(itertools.filterfalse(lambda n: n % 5000, spinning), depth=1000),
    )
    pool.submit(lambda: (time.sleep(random.uniform(0, 0.01)), print("job done", flush=True)))
    time.sleep(random.uniform(0, 0.005))
    sys.exit(status)


def fork_busy(count):
    warnings.simplefilter("ignore", DeprecationWarning)
    with unhang.guard(), unhang.Pool(2) as pool, pool.map(sum, batches()) as inherited:
        for _ in range(count):
            others = [busy_stream() for _ in range(2)]
            next(inherited)
            if (child := os.fork()) == 0:
                status = 1
                try:
                    with contextlib.suppress(unhang.Error):
                        next(inherited)
                        os._exit(2)
                    del others
                    with unhang.Pool(1) as fresh:
                        status = (
                            0 if list(fresh.map(abs, unhang.prefetch([-1, -2]))) == [1, 2] else 3
                        )
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    random.seed(sys.argv[3])
    {"abandon": abandon, "exit": exit_busy, "fork": fork_busy}[sys.argv[1]](int(sys.argv[2]))
