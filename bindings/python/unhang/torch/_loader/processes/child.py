"""What runs in a worker process: it answers each task with a batch or an error, never with silence.

PyTorch's worker loop sees a `Server` as its dataset, and a task as an index.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import pickle
import signal
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset
from torch.utils.data._utils import worker as stock_worker

from unhang import _native
from unhang._errors import Exhausted

from .. import survey
from ..collate import collate_on_host
from ..fetch import Failure, indexed_fetcher
from ..randomness import States, Stream, read_globals, read_own, write_globals, write_own
from ..reader import Plan, Read, Reader
from ..state import Share, Start
from ..worker import Worker, current

# Unwinds a worker that is slow to stop. No launcher sends it, and no dataset expects it.
INTERRUPT = signal.SIGRTMAX - 1


class Begin(NamedTuple):
    """A pass's first task."""

    plan: Plan
    share: Share | None  # where to go on, in a pass that is resumed


class Reply(NamedTuple):
    pass_number: int
    worker: int
    number: int | None  # the batch's, in a map-style dataset
    read: Read | None  # None for `Begin`
    generators: Start | None  # None if they are as in the last reply


class _Pickled:
    """A queue pickles on a thread that drops what it cannot send, and the trainer would hang."""

    def __init__(self, reply: Reply) -> None:
        read = reply.read
        self._batch = bytes(ForkingPickler.dumps(read and read.batch))
        # By value: a tensor in a state would otherwise hold a descriptor for as long as it is kept.
        self._rest = pickle.dumps(reply._replace(read=read and read._replace(batch=None)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._batch, self._rest)


def _unpickled(batch: bytes, rest: bytes) -> Reply:
    reply: Reply = pickle.loads(rest)
    return reply._replace(read=reply.read and reply.read._replace(batch=pickle.loads(batch)))


def unchanged(reply: Any) -> Any:
    return reply


class Server:
    def __init__(self, loader: Any, base_seed: int, stopping: Any) -> None:
        self._given = (loader.dataset, loader.collate_fn, loader.worker_init_fn)
        self._batched = loader.batch_sampler is not None
        self._base_seed = base_seed
        self._stopping = stopping
        self._rank = os.getpid()
        self._failure: Failure | None = None
        self._reader: Reader | None = None
        self._is_loading = False
        self._is_first_batch = True
        self._reported: Start | None = None
        self._unplaced: States = {}  # saved generators that the user's code has yet to make
        self._warning = ""

    def set_up(self, index: int) -> None:
        with contextlib.suppress(Exhausted):  # PyTorch's loop has a slower watchdog of its own.
            _native.child_exit_with(self._rank)
        signal.signal(INTERRUPT, self._interrupt)
        # Ctrl-C goes to the whole process group, and what follows is the trainer's choice.
        signal.signal(signal.SIGINT, lambda *_: None)
        # A forked worker frees nothing as it ends, so a stream's `finally` would not run.
        Finalize(None, setattr, (self, "_reader", None), exitpriority=0)
        dataset, collate, initialize = self._given
        count = stock_worker._worker_info.num_workers  # type: ignore[union-attr]
        seed = self._base_seed + index
        info = stock_worker.WorkerInfo(id=index, num_workers=count, seed=seed, dataset=dataset)
        stock_worker._worker_info = info
        torch.manual_seed(seed)
        write_globals(Stream.for_worker(self._base_seed, index).states)
        self._index = index
        self._worker = Worker(dataset, collate, info)
        current.worker = self._worker
        try:
            if initialize is not None:
                initialize(index)
        except (Exception, SystemExit) as error:
            self._failure = Failure(error, f"by worker_init_fn in worker {index}")

    def _interrupt(self, *_: object) -> None:
        if self._reader is not None:
            self._reader.abandoned = True
        if self._is_loading:
            raise KeyboardInterrupt

    def __getitem__(self, message: bytes) -> _Pickled | None:
        self._is_loading = True
        try:
            pass_number, task = pickle.loads(message)
            number, read = None, None
            if self._failure is not None:
                read = Read(self._failure, 0, None)
            elif type(task) is Begin:
                self._begin(task)
            elif self._reader is not None:
                read = self._read(self._reader)
            else:
                number, read = self._load(task)
        finally:
            self._is_loading = False
        if self._stopping.value:
            return None
        if read is not None and self._warning:
            read, self._warning = read._replace(warning=self._warning), ""
        return self._sent(
            Reply(pass_number, self._index, number, read, self._changed_generators(read))
        )

    def _sent(self, reply: Reply) -> _Pickled:
        read = reply.read
        if read is None:
            return _Pickled(reply)
        bare = Read(read.batch, read.taken, read.mark)
        try:
            pickle.dumps((read.state, read.final_state))
        except Exception as error:
            assert self._reader is not None
            read = bare._replace(warning=self._reader.do_without_state(error))
        try:
            return _Pickled(reply._replace(read=read))
        except Exception as error:
            failure = Failure(error, f"as worker {self._index} sent a batch")
            return _Pickled(reply._replace(read=bare._replace(batch=failure)))

    def _find_owners(self) -> None:
        roots = {"dataset": self._worker.dataset, "collate_fn": self._worker.collate}
        self._owners = survey.owners(roots, through_code=True)

    def _changed_generators(self, read: Read | None) -> Start | None:
        if self._failure is not None:
            return None
        if read is not None and self._is_first_batch:
            self._is_first_batch = False
            self._find_owners()
        now = Start(read_globals(), read_own(self._owners) | self._unplaced)
        before, self._reported = self._reported, now
        return now if read is None or now != before else None

    def _restore(self, saved: Start) -> None:
        write_globals(saved.shared)
        self._unplaced = write_own(self._owners, self._unplaced | saved.own)

    def _begin(self, task: Begin) -> None:
        self._is_first_batch = True
        self._find_owners()
        share = self._share = task.share or Share(Start({}, {}))
        if isinstance(self._worker.dataset, IterableDataset):
            self._restore(share.start)
            self._reader = Reader(self._worker, self._index, task.plan, self._collate, None)
            self._reader.collate_skipped = self._collate_skipped
            self._is_open = False
        else:
            self._restore(share.now or share.start)
            is_stopping = functools.partial(getattr, self._stopping, "value")
            self._fetch = indexed_fetcher(
                task.plan.key, self._batched, collate_on_host, None, cancelled=is_stopping
            )

    def _make_generators(self, run: Callable[[], object], root: str = "") -> None:
        """Runs code once for nothing, so that the generators that it makes can be restored."""
        if not any(key.startswith(root) for key in self._unplaced):
            return
        placed = read_own(self._owners)
        with Stream(read_globals()).lent(), contextlib.suppress(Exception):
            run()
        self._find_owners()
        missing = write_own(self._owners, placed | self._unplaced)
        self._unplaced = {key: it for key, it in missing.items() if not key.startswith(root)}

    def _load(self, task: tuple[int, Any]) -> tuple[int, Read]:
        self._make_generators(lambda: self._fetch(copy.deepcopy(task)))
        number, batch = self._fetch(task)
        return number, Read(batch, 0, None)

    def _collate(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        self._make_generators(lambda: collate(copy.deepcopy(samples)))
        return collate(samples)

    def _collate_skipped(self, samples: Any) -> None:
        with contextlib.suppress(Exception):  # the trainer has seen that error, and gone on
            self._collate(self._worker.collate, samples)

    def _read(self, reader: Reader) -> Read:
        if not self._is_open:
            self._is_open = True
            self._make_generators(lambda: next(iter(self._worker.dataset)), "dataset")
            before = read_globals()
            reader.open(dataclasses.replace(self._share))
            if self._share.now is not None and not reader.replays:
                self._go_on_from(self._share.now, before)
        return reader.read()

    def _go_on_from(self, now: Start, before_opening: States) -> None:
        """The dataset has found its place by its own state, which covers its own generators."""
        opened = read_globals()
        unused = {
            name: it for name, it in now.shared.items() if opened[name] == before_opening[name]
        }
        own = {key: it for key, it in now.own.items() if key.startswith("collate_fn")}
        self._restore(Start(unused, own))
        if read_globals() != now.shared:
            self._warning = (
                "the dataset draws from a global random generator, and resumes by its own "
                "state_dict(), so the numbers that it draws from here on may not be those of an "
                "unbroken run. For the same ones, pass replay=True to the DataLoader"
            )
