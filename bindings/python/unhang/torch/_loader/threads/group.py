"""The worker threads. Each is set up as a worker process is, and that never reaches the trainer."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.worker import WorkerInfo

import unhang

from ..fetch import Failure
from ..maps import NAME
from ..messages import timed_out
from ..randomness import Stream, read_own
from ..state import Start
from ..worker import Worker, current
from . import tokenizers, worker_info
from .copies import copy_for_workers, rebound, run_on_copy
from .hazards import ProcessWide
from .seeds import accelerator_seeds_kept


@functools.cache
def _thread_limiters() -> list[Callable[[int], object]]:
    library = ctypes.PyDLL(torch._C.__file__)
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    return [getattr(library, name) for name in names if hasattr(library, name)]


def _enter(workers: list[Worker], streams: list[Stream], inits: list[_InitCall]) -> None:
    index = unhang.worker_index() or 0
    current.worker = workers[index]
    worker_info.Identity(workers[index].info, streams[index] if streams else None).assume()
    # Each worker would otherwise start an OpenMP team as wide as the machine. `set_num_threads`
    # would reach other threads, and `get_num_threads` gets PyTorch's own lazy set-up over with.
    torch.get_num_threads()
    for limit in _thread_limiters():
        limit(1)
    if inits:
        inits[index].run()


class _InitCall:
    """One worker's call of `worker_init_fn`, made only while the trainer waits for it."""

    def __init__(self, worker: int, initialize: Callable[[], None]) -> None:
        self._worker = worker
        self._initialize = initialize
        self.allowed: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.outcome: queue.SimpleQueue[Failure | None] = queue.SimpleQueue()

    def run(self) -> None:
        if not self.allowed.get():
            return
        try:
            self._initialize()
        except BaseException as error:
            self.outcome.put(Failure(error, f"by worker_init_fn in worker {self._worker}"))
        else:
            self.outcome.put(None)


class ThreadGroup:
    """A map-style dataset gets one pool. An iterable one gets a one-thread pool for each copy."""

    def __init__(self, loader: DataLoader[Any], count: int, base_seed: int) -> None:
        dataset, initialize = loader.dataset, loader.worker_init_fn
        iterable = isinstance(dataset, IterableDataset)
        worker_info.make_per_thread()
        tokenizers.make_thread_safe()
        if iterable:
            worker_info.reach_plain_threads()
        self.pid = os.getpid()
        self.pools: list[unhang.Pool] = []
        self.streams: list[Stream] = []
        self.workers: list[Worker] = []
        self.carried: list[Any] = [None] * count  # each copy's own state after its last epoch
        self.draws_globally = False  # whether an iterable dataset has used a global generator
        self.seeded_alike = False  # whether its copies also get the same numbers from it
        datasets = [dataset] * count
        if iterable or initialize is not None:
            why = "an iterable dataset" if iterable else "a dataset that has a worker_init_fn"
            datasets = copy_for_workers(dataset, count, why)
            self.streams = [Stream.for_worker(base_seed, index) for index in range(count)]
        inits = []
        for index, own in enumerate(datasets):
            info = WorkerInfo(id=index, num_workers=count, seed=base_seed + index, dataset=own)
            self.workers.append(Worker(own, rebound(loader.collate_fn, dataset, own), info))
            if initialize is not None:
                call = functools.partial(rebound(initialize, dataset, own), index)
                inits.append(_InitCall(index, functools.partial(run_on_copy, call, dataset, own)))
        size = 1 if iterable else count
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            for init in inits:
                undo.callback(init.allowed.put, False)
            for first in range(0, count, size):
                part = slice(first, first + size)
                share = (self.workers[part], self.streams[part], inits[part])
                pool = unhang.Pool(
                    size, initializer=_enter, initargs=share, thread_name_prefix=NAME
                )
                self.pools.append(pool)
            if inits:
                process_wide = ProcessWide(initialize, dataset)
                for init, stream in zip(inits, self.streams, strict=True):
                    self._wait_for(init, stream, loader.timeout or None)
                    process_wide.look()
                process_wide.judge()
            undo.pop_all()
        # The first worker's global generators, before its dataset has drawn from them.
        self.unused_states = self.streams[0].states if self.streams else {}

    @staticmethod
    def _wait_for(init: _InitCall, stream: Stream, timeout: float | None) -> None:
        with accelerator_seeds_kept(), stream.lent():
            init.allowed.put(True)
            try:
                failure = init.outcome.get(timeout=timeout)
            except queue.Empty:
                raise timed_out(timeout, "worker_init_fn") from None
        if failure is not None:
            failure.throw()

    def can_serve(self) -> bool:
        return self.pid == os.getpid()

    def standing(self) -> list[Start]:
        """Where the copies of an iterable dataset stand, for the next epoch."""
        if not isinstance(self.workers[0].dataset, IterableDataset):
            return []
        return [
            Start(stream.states if self.draws_globally else {}, read_own(worker.owners()), state)
            for worker, stream, state in zip(self.workers, self.streams, self.carried, strict=True)
        ]

    def close(self) -> None:
        pools, self.pools = self.pools, []
        if self.pid == os.getpid():
            for pool in pools:
                pool.shutdown(wait=False)
