"""The works, the subjects and the measurements that loader.py runs."""

import contextlib
import functools
import gc
import os
import resource
import sys
import time
import warnings
from pathlib import Path

import numpy
import torch
from lines import emit
from PIL import Image
from torch.utils.data import default_collate

CORES = min(len(os.sched_getaffinity(0)), 16)
PHOTOS, TOKENS, CONTEXT = 64, 1 << 24, 1024


class Numbers:
    """No work at all, which leaves the loader's own cost."""

    title, batch_size, batches = "cost per batch", 4, 400

    def __init__(self, folder, size):
        self.folder, self.size = folder, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index

    @staticmethod
    def digest(batch):
        return batch.tolist()


class Photos(Numbers):
    title, batch_size, batches = "decode and resize JPEG files", 16, 16

    @staticmethod
    def write(folder):
        for number in range(PHOTOS):
            blotches = numpy.random.default_rng(number).integers(256, size=(47, 63, 3), dtype="u1")
            photo = Image.fromarray(blotches).resize((500, 375), Image.Resampling.BICUBIC)
            photo.save(folder / f"{number}.jpg", quality=90)

    def __getitem__(self, index):
        with Image.open(self.folder / f"{index % PHOTOS}.jpg") as photo:
            small = photo.resize((224, 224), Image.Resampling.BILINEAR)
        return torch.from_numpy(numpy.array(small)), index

    @staticmethod
    def digest(batch):
        return [part.numpy().ravel()[::1009].tobytes() for part in batch]


class Tokens(Photos):
    title, batch_size, batches = "slice a memory-mapped token file", 16, 250

    def __init__(self, folder, size):
        super().__init__(folder, size)
        self.tokens = numpy.memmap(folder / "tokens", dtype="u2", mode="r")

    @staticmethod
    def write(folder):
        numpy.random.default_rng(0).integers(50_000, size=TOKENS, dtype="u2").tofile(
            folder / "tokens"
        )

    def __getitem__(self, index):
        start = index * 104_729 % (TOKENS - CONTEXT - 1)
        window = torch.from_numpy(self.tokens[start : start + CONTEXT + 1].astype(numpy.int64))
        return window[:-1], window[1:]


WORKS = {"numbers": Numbers, "jpeg": Photos, "tokens": Tokens}


def load_batch(dataset, indices):
    return default_collate([dataset[index] for index in indices])


def index_batches(dataset):
    return torch.utils.data.BatchSampler(range(len(dataset)), dataset.batch_size, drop_last=False)


def ours(dataset, workers):
    from unhang.torch import DataLoader

    yield from DataLoader(dataset, dataset.batch_size, num_workers=workers)


def stock(dataset, workers):
    yield from torch.utils.data.DataLoader(dataset, dataset.batch_size, num_workers=workers)


def torchdata(method, dataset, workers):
    from torchdata import nodes

    node = nodes.SamplerWrapper(index_batches(dataset))
    node = nodes.ParallelMapper(
        node, functools.partial(load_batch, dataset), workers, method=method
    )
    yield from nodes.Loader(nodes.Prefetcher(node, 2 * workers))


def spdl(dataset, workers):
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(index_batches(dataset))
        .pipe(functools.partial(load_batch, dataset), concurrency=workers, output_order="input")
        .add_sink(2 * workers)
        .build(num_threads=workers, use_thread_output_queue=True)
    )
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


SUBJECTS = {
    "unhang": ours,
    "DataLoader": stock,
    "DataLoader, no workers": lambda dataset, _: stock(dataset, 0),
    "torchdata, threads": functools.partial(torchdata, "thread"),
    "torchdata, processes": functools.partial(torchdata, "process"),
    "SPDL": spdl,
}


def report(work, subject, unit, values, cpu=None):
    emit(f"Loader: {work}", subject, unit, values, cpu)


def children(pid="self"):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += listing.read_text().split()
    return found


def cpu_seconds():
    """Of this process and the children that have ended."""
    ended = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + ended.ru_utime + ended.ru_stime


def pss_megabytes(pid="self"):
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:  # it has just ended
        return 0
    own = int(rollup.split("\nPss:")[1].split()[0]) / 1024 if "\nPss:" in rollup else 0
    return own + sum(map(pss_megabytes, children(pid)))


def expected_digests(dataset):
    return [dataset.digest(load_batch(dataset, indices)) for indices in index_batches(dataset)]


def time_epoch(subject, dataset, workers, expected):
    """Seconds to the first batch, from there to the last, to the last in all, and of CPU."""
    gc.collect()
    gc.freeze()
    digests, cpu, began = [], cpu_seconds(), time.perf_counter()
    for batch in SUBJECTS[subject](dataset, workers):
        last = time.perf_counter()
        if not digests:
            first = last
        digests.append(dataset.digest(batch))
    assert digests == expected, f"{subject} gave wrong batches for {dataset.title!r}"
    gc.collect()  # a peer's processes are counted once they have been waited for
    return first - began, last - first, last - began, cpu_seconds() - cpu


def time_work(dataset, subjects, workers, repeats):
    expected = expected_digests(dataset)
    runs = {subject: [] for subject in subjects}
    for repeat in range(repeats + 1):
        for subject in subjects[repeat % len(subjects) :] + subjects[: repeat % len(subjects)]:
            runs[subject].append(time_epoch(subject, dataset, workers, expected))
    for subject, (_warm_up, *kept) in runs.items():
        first, rest, whole, cpu = (numpy.array(column) * 1e6 for column in zip(*kept, strict=True))
        count, where = len(expected), f", {workers} workers"
        each = rest / (count - 1) if type(dataset) is Numbers else whole / count
        report(dataset.title + where, subject, "µs/batch", list(each), list(cpu / count))
        if type(dataset) is Numbers and "no workers" not in subject:
            report("first batch" + where, subject, "ms", list(first / 1e3))


def measure_memory(dataset, subject, workers, repeats):
    """The highest PSS of all processes, while a slow trainer lets the read-ahead fill."""
    expected = expected_digests(dataset)
    idle, peaks = pss_megabytes(), []
    for _ in range(repeats):
        digests, readings = [], []
        for batch in SUBJECTS[subject](dataset, workers):
            digests.append(dataset.digest(batch))
            if len(digests) % max(1, len(expected) // 4) == 1:
                time.sleep(0.05)
                readings.append(pss_megabytes())
        assert digests == expected, f"{subject} gave wrong batches for {dataset.title!r}"
        peaks.append(max(readings))
    work = f"{dataset.title}, {workers} workers"
    report(f"{work}, PSS of all processes", subject, "MiB", peaks)
    report(f"{work}, PSS above an idle process", subject, "MiB", [peak - idle for peak in peaks])


def main(folder, size, task, *arguments):
    warnings.simplefilter("ignore")
    folder, tiny = Path(folder), size == "tiny"

    def make(work, least=0):
        batches = 8 if tiny else max(least, work.batches * int(size))
        return work(folder, batches * work.batch_size)

    if task == "memory":
        work, subject, workers = WORKS[arguments[0]], arguments[1], CORES * int(arguments[2])
        measure_memory(make(work, 2 * workers + 8), subject, workers, 1 if tiny else 2)
        return
    Photos.write(folder)
    Tokens.write(folder)
    repeats = 5 if size == "1" else 1
    for work in WORKS.values():
        time_work(make(work), list(arguments or SUBJECTS), CORES, repeats)
    if not tiny and not arguments:
        time_work(make(Numbers), ["unhang", "DataLoader"], 10 * CORES, 3)


if __name__ == "__main__":
    main(*sys.argv[1:])
