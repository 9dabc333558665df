"""One pass over a loader. Its workers stop at the end, on `close()`, and when it is dropped."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

import unhang
from unhang import _native

from .collate import collate_on_host
from .fetch import END, Failure, Pack, indexed_fetcher
from .indexed import InlineIndexed
from .maps import stop_maps
from .order import Order
from .processes.epochs import Mail, ProcessIndexed, ProcessStreamed
from .processes.group import ProcessGroup
from .reader import Reader
from .streamed import InlineStreamed
from .threads.group import ThreadGroup
from .threads.hazards import Watch
from .threads.indexed import ThreadedIndexed
from .threads.streamed import ThreadedStreamed
from .threads.turns import Turns, share_a_gil
from .worker import Worker

if TYPE_CHECKING:
    from .device import Stage


class Epoch(Protocol):
    def next(self) -> Any:
        """A batch, a `Failure` or END."""

    def abandon(self) -> list[Any]:
        """Signals the workers, and gives the maps that are to be stopped."""


@dataclasses.dataclass
class LoaderStats:
    """How the trainer's time went in the latest epoch."""

    batches: int = 0
    first_batch_seconds: float = 0.0
    """From asking for the first batch until it came."""
    wait_seconds: float = 0.0
    """Spent waiting for the batches after the first."""
    elapsed_seconds: float = 0.0
    """From the first batch to the latest."""

    @property
    def waiting(self) -> float:
        """The share of its time, from 0 to 1, that the trainer waits for data."""
        return self.wait_seconds / self.elapsed_seconds if self.elapsed_seconds else 0.0


def _collate_and_pin(device: int, collate: Callable[[Any], Any], samples: Any) -> Any:
    # A new thread's device is GPU 0, where pinning would make a context for every rank.
    torch.cuda.set_device(device)
    return pin_memory(collate_on_host(collate, samples))  # type: ignore[no-untyped-call]


class LoaderIterator(Iterator[Any]):
    def __init__(self, loader: Any, lazy: bool) -> None:
        self._epoch: Epoch | None = None
        self._group: ThreadGroup | ProcessGroup | None = None
        self._stage: Stage | None = None
        self._closed = False
        self._cut_short_because = ""
        self._loader = loader
        self._uncollected = _native.Uncollected()
        self._pid = os.getpid()
        self._first_batch_at = 0.0
        self._stats = loader._stats = LoaderStats()
        if not lazy:
            self._begin()

    def _begin(self) -> Epoch:
        try:
            self._epoch = self._make_epoch()
        except BaseException:
            self.close()
            raise
        return self._epoch

    def _make_epoch(self) -> Epoch:
        loader, history = self._loader, self._loader._history
        is_iterable = isinstance(loader.dataset, IterableDataset)
        # Only the workers that began a stream's epoch know its parts.
        resumed = is_iterable and history.loaded and history.loaded.position
        count = loader.num_workers
        count = len(resumed.shares) if count and resumed and resumed.shares else count
        pack = self._choose_pack(count)
        order = history.begin_epoch(loader)
        self._position = position = history.position
        if not count:
            worker = Worker(loader.dataset, loader.collate_fn)
            if is_iterable:
                reader = Reader(worker, 0, history.plan(loader), pack, self._uncollected)
                return InlineStreamed(position, reader, history.stream)
            batched = loader.batch_sampler is not None
            fetch = indexed_fetcher(history.key(), batched, pack, self._uncollected)
            return InlineIndexed(order, position, fetch, worker)
        self._group = group = loader._workers_for(count, history.base_seed)
        if isinstance(group, ThreadGroup):
            return self._on_threads(group, order, pack)
        mail = Mail(group, position, loader, pack, self._uncollected)
        try:
            mail.begin(history.plan(loader))
            return (
                ProcessStreamed(position, mail)
                if is_iterable
                else ProcessIndexed(order, position, mail)
            )
        except BaseException:
            mail.replies.cancel()
            raise

    def _on_threads(self, group: ThreadGroup, order: Order, pack: Pack) -> Epoch:
        loader, position = self._loader, self._position
        watch = Watch(loader, group.workers, is_on=not loader._was_watched)
        loader._was_watched = True
        plan = loader._history.plan(loader)
        if isinstance(loader.dataset, IterableDataset):
            readers = [
                Reader(worker, index, plan, pack, self._uncollected)
                for index, worker in enumerate(group.workers)
            ]
            return ThreadedStreamed(position, readers, group, loader, watch)
        position.shares = []  # those of worker processes
        turns = Turns().run if loader.num_workers > 1 and share_a_gil() else None
        batched = loader.batch_sampler is not None
        fetch = indexed_fetcher(plan.key, batched, pack, self._uncollected, turns)
        return ThreadedIndexed(order, position, fetch, group, loader, watch)

    def _choose_pack(self, workers: int) -> Pack:
        loader = self._loader
        if loader.device is not None and torch.device(loader.device).type == "cuda":
            from . import device

            target = device.resolve(torch.device(loader.device))
            # One more than the workers hold: the trainer's batch has a slot until it is unpacked.
            in_flight = (loader.prefetch_factor or 0) * workers + 1
            stage: Stage | None = loader._idle_stage
            loader._idle_stage = None
            if stage is None or not stage.serves(target, in_flight):
                stage = device.Stage(target, in_flight)
            self._stage = stage
            return stage.pack
        if loader.pin_memory:
            if torch.cuda.is_available():
                return functools.partial(_collate_and_pin, torch.cuda.current_device())
            warnings.warn("pin_memory=True has no effect without a CUDA device", stacklevel=6)
        return collate_on_host

    def __next__(self) -> Any:
        asked = perf_counter()
        if self._closed:
            raise self._ending()
        epoch = self._epoch or self._begin()
        stage = self._stage
        batch = epoch.next()
        if batch is END:
            self._position.finished = not self._closed
            self.close()
            if self._position.finished:
                self._loader._history.end_epoch()
            raise self._ending()
        if type(batch) is Failure:
            self._uncollected.collect()
            batch.throw()
        if stage is not None:
            batch = stage.unpack(batch)
        stats, now = self._stats, perf_counter()
        if stats.batches:
            stats.wait_seconds += now - asked
            stats.elapsed_seconds = now - self._first_batch_at
        else:
            stats.first_batch_seconds, self._first_batch_at = now - asked, now
        stats.batches += 1
        return batch

    def __len__(self) -> int:
        return len(self._loader)

    def close(self) -> None:
        """Stops the read-ahead. The loader's state stays at the next batch not yet consumed."""
        stop_maps(self._release())

    def _was_overtaken(self) -> bool:
        """Whether a newer pass has begun inside this one. A look at one batch is no epoch."""
        is_under_way = self._epoch is not None and self._position.consumed > 1
        return is_under_way and self._position is not self._loader._history.position

    def _cut_short(self, why: str) -> None:
        if not self._closed:
            self._cut_short_because = why
            self.close()

    def _ending(self) -> Exception:
        if not self._cut_short_because:
            return StopIteration()
        return unhang.Cancelled(
            f"this pass over the DataLoader has ended early, because {self._cut_short_because}: "
            "iterate the loader again"
        )

    def _release(self) -> list[Any]:
        self._closed = True
        epoch, group, stage = self._epoch, self._group, self._stage
        self._epoch = self._group = self._stage = None
        if self._pid != os.getpid():
            return []
        maps = [] if epoch is None else epoch.abandon()
        for results in maps:
            results.cancel()
        if group is not None and group is not self._loader._worker_group:
            group.close()
        if stage is not None:
            self._loader._idle_stage = stage
        return maps

    def __enter__(self) -> LoaderIterator:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At shutdown the threads have been stopped, and this module's globals may be gone.
        if not is_finalizing():
            # Unlike `close`, a `break` does not wait for a thread's slow sample.
            self._release()
