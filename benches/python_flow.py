"""Times unhang's Queue, prefetch and Pool.map beside their peers, and prints JSON lines.

Each line is one subject on one piece of work: wall time in "values" and the CPU time of the whole
process in "cpu", one figure for each repeat. Subjects take turns, and each run checks its result.
"""

import argparse
import concurrent.futures
import contextlib
import queue
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import spdl.pipeline
import torch.utils.data
import torchdata.nodes
from lines import emit

import unhang

DEPTH = 16
END = object()
PER_SECOND = {"ns/item": 1e9, "us/item": 1e6, "ms": 1e3}


def same(item):
    return item


# Each of these is a context manager that gives an iterator over `source`, and stops it at the end.


@contextlib.contextmanager
def plain(source):
    yield iter(source)


@contextlib.contextmanager
def through_queue(make, source):
    items = make(DEPTH)

    def produce():
        for item in source:
            items.put(item)
        items.put(END)

    thread = threading.Thread(target=produce)
    thread.start()
    yield iter(items.get, END)
    thread.join()


@contextlib.contextmanager
def our_map(source, function=same, workers=2):
    with unhang.Pool(workers) as pool, pool.map(function, source) as results:
        yield results


@contextlib.contextmanager
def standard_map(source, function=same, workers=2):
    pool = concurrent.futures.ThreadPoolExecutor(workers)
    yield pool.map(function, source)
    pool.shutdown(cancel_futures=True)


@contextlib.contextmanager
def torchdata_node(node):
    node.reset()
    yield node
    # It has no public stop: this is what its finaliser calls.
    inner = node._it
    (inner if hasattr(inner, "_shutdown") else inner._it)._shutdown()


def torchdata_prefetch(source):
    nodes = torchdata.nodes
    return torchdata_node(nodes.Prefetcher(nodes.IterableWrapper(source), prefetch_factor=DEPTH))


def torchdata_map(source, function=same, workers=2):
    nodes = torchdata.nodes
    return torchdata_node(
        nodes.ParallelMapper(nodes.IterableWrapper(source), function, num_workers=workers)
    )


@contextlib.contextmanager
def spdl_map(source, function=same, workers=2):
    builder = spdl.pipeline.PipelineBuilder().add_source(source)
    builder = builder.pipe(function, concurrency=workers, output_order="input")
    pipeline = builder.add_sink(DEPTH).build(num_threads=workers)
    with pipeline.auto_stop():
        yield iter(pipeline)


@contextlib.contextmanager
def data_loader(source):
    items = iter(torch.utils.data.DataLoader(source, batch_size=None, num_workers=2))
    yield items
    items._shutdown_workers()  # what its finaliser calls


# Each of these takes a count, and returns wall and CPU seconds for one item or one event.


def clocks():
    return time.perf_counter(), time.process_time()


def since(start, count=1):
    return [(now - then) / count for now, then in zip(clocks(), start, strict=True)]


def check(total, count):
    if total != count * (count - 1) // 2:
        raise AssertionError(f"{count} items added up to {total}")


def put_and_get(make):
    def measure(count):
        items, total, start = make(DEPTH), 0, clocks()
        for number in range(count):
            items.put(number)
            total += items.get()
        times = since(start, count)
        check(total, count)
        return times

    return measure


def drain(subject, make_source=range, consume=None, **options):
    def measure(count):
        total, start = 0, clocks()
        with subject(make_source(count), **options) as items:
            if consume:
                for item in items:
                    total += item
                    consume()
            else:
                for item in items:
                    total += item
            times = since(start, count)
        check(total, count)
        return times

    return measure


def stop(subject):
    def measure(count):
        with subject(range(1_000_000)) as items:
            check(sum(next(items) for _ in range(count)), count)
            time.sleep(0.02)  # so that its buffers are full
            start = clocks()
        return since(start)

    return measure


def import_time(module):
    program = (
        "import time; a, b = time.perf_counter(), time.process_time();"
        f"import {module}; print(time.perf_counter() - a, time.process_time() - b)"
    )
    return lambda count: map(
        float, subprocess.check_output([sys.executable, "-c", program]).split()
    )


def hold_gil():
    end = time.perf_counter() + 0.001
    while time.perf_counter() < end:
        pass


def read(number, seconds=0.0007):
    time.sleep(seconds)
    return number


def reads(count):
    return map(read, range(count))


def slow_read(number):
    return read(number, 0.003)


@dataclass
class Row:
    work: str
    subject: str
    unit: str
    count: int
    measure: object


def rows():
    def standard_queue(source):
        return through_queue(queue.Queue, source)

    def our_queue(source):
        return through_queue(unhang.Queue, source)

    work = "Queue, one thread"
    yield Row(work, "unhang", "ns/item", 1_000_000, put_and_get(unhang.Queue))
    yield Row(work, "queue.Queue", "ns/item", 100_000, put_and_get(queue.Queue))

    work = "Queue, two threads"
    yield Row(work, "unhang", "ns/item", 200_000, drain(our_queue))
    yield Row(work, "queue.Queue", "ns/item", 40_000, drain(standard_queue))

    yield Row("prefetch", "unhang", "ns/item", 200_000, drain(unhang.prefetch))
    yield Row("prefetch", "torchdata", "ns/item", 6_000, drain(torchdata_prefetch))

    maps = [
        ("unhang", our_map, 100_000),
        ("ThreadPoolExecutor", standard_map, 10_000),
        ("torchdata", torchdata_map, 3_000),
        ("SPDL", spdl_map, 600),
    ]
    for work, workers in [("Pool.map", 2), ("Pool.map, 20 workers", 20)]:
        for name, subject, count in maps:
            yield Row(work, name, "ns/item", count, drain(subject, workers=workers))

    for name, subject in [
        ("unhang", our_map),
        ("unhang prefetch", unhang.prefetch),
        ("DataLoader", data_loader),
        ("torchdata", torchdata_map),
        ("SPDL", spdl_map),
    ]:
        yield Row("Stop in mid-epoch", name, "ms", 10, stop(subject))

    work = "prefetch, 0.7 ms reads, consumer holds the GIL 1 ms"
    for name, subject in [
        ("unhang", unhang.prefetch),
        ("no prefetching", plain),
        ("queue.Queue", standard_queue),
        ("torchdata", torchdata_prefetch),
    ]:
        yield Row(work, name, "us/item", 200, drain(subject, reads, hold_gil))

    work = "Pool.map, 3 ms reads on 4 workers, consumer holds the GIL 1 ms"
    for name, subject, _ in maps:
        measure = drain(subject, consume=hold_gil, function=slow_read, workers=4)
        yield Row(work, name, "us/item", 200, measure)

    yield Row("import", "unhang", "ms", 1, import_time("unhang"))
    yield Row("import", "tqdm", "ms", 1, import_time("tqdm"))
    yield Row("import", "SPDL", "ms", 1, import_time("spdl.pipeline"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--scale", type=int, default=1, help="multiply the items by this")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--only", default="", help="only work whose name has this in it")
    options = parser.parse_args()
    chosen = [row for row in rows() if options.only.lower() in row.work.lower()]
    if options.scale < 1 or options.repeats < 1 or not chosen:
        parser.error("--scale and --repeats must be 1 or more, and --only must match some work")

    results = [[] for _ in chosen]
    for _ in range(1 if options.tiny else options.repeats):
        for row, runs in zip(chosen, results, strict=True):
            count = min(row.count, 20) if options.tiny else row.count * options.scale
            runs.append([round(each * PER_SECOND[row.unit], 3) for each in row.measure(count)])
    for row, runs in zip(chosen, results, strict=True):
        wall, cpu = zip(*runs, strict=True)
        emit(row.work, row.subject, row.unit, wall, cpu)


if __name__ == "__main__":
    main()
