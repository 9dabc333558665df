"""Turns indices or an iterator into one batch. An error comes back as a value that says where."""

from __future__ import annotations

import copy
import functools
import reprlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from torch.utils.data import DataLoader, Subset, TensorDataset

import unhang
from unhang import _exit
from unhang._errors import describe
from unhang._native import Uncollected

from .collate import rows_of
from .turns import Turns
from .worker import Worker, current, plain_index
from .worker_info import pass_on_to_new_threads

# Takes a worker's collate function and its samples, and gives what travels to the trainer.
Pack = Callable[[Callable[[Any], Any], Any], Any]

END = object()


class Failure:
    """An error on its way to the trainer, who may catch it and go on with the next batch."""

    def __init__(self, error: BaseException, where: str) -> None:
        if isinstance(error, StopIteration | SystemExit):
            # Either would look like a clean end.
            cause, error = error, RuntimeError(f"{type(error).__name__} was raised {where}")
            error.__cause__ = cause
        elif sys.version_info >= (3, 11):
            BaseException.add_note(error, f"raised {where}")
        else:
            note = Exception(f"the next error was raised {where}")
            hidden = error.__suppress_context__
            note.__cause__ = error.__cause__ or (None if hidden else error.__context__)
            BaseException.__setattr__(error, "__cause__", note)
        self._errors = [error]
        self._summary = f"nobody collected a DataLoader's error, raised {where}"

    def noted(self, uncollected: Uncollected) -> Failure:
        """Has it printed if the trainer gets no error from this pass. A stop may have caused it."""
        if not (unhang.cancelled() or _exit.follows_a_stop(self._errors[0])):
            uncollected.note(f"{self._summary}: {describe(self._errors[0])}")
        return self

    def throw(self) -> NoReturn:
        # Held by no frame, the error forms no cycle that would keep the threads alive.
        raise self._errors.pop()


def _shown(index: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxlist, shortener.maxstring = 64, 200
    return shortener.repr(plain_index(index))


def indexed_fetcher(
    key: tuple[int, int], loader: DataLoader[Any], pack: Pack, uncollected: Uncollected
) -> Callable[[tuple[int, Any]], tuple[int, Any]]:
    """A function from (batch number, indices) to (batch number, batch or Failure)."""

    batched = loader.batch_sampler is not None
    turns = Turns() if loader.num_workers > 1 else None

    def fetch(task: tuple[int, Any]) -> tuple[int, Any]:
        number, indices = task
        worker = current.worker
        assert worker is not None
        dataset = worker.dataset
        worker.key, worker.index, worker.generator = key, indices, None
        culprit = "the dataset, at index"

        def collate(samples: Any) -> Any:
            nonlocal culprit
            worker.index, worker.generator = indices, None
            culprit = "collate_fn, for the indices"
            return pack(worker.collate, samples)

        try:
            if not batched:
                return number, collate(dataset[indices])
            if type(dataset) is TensorDataset and (rows := rows_of(worker, indices)):
                return number, collate(rows)
            if _reads_whole_batches(dataset):
                culprit = "the dataset, at one of the indices"
                return number, collate(dataset.__getitems__(indices))
            if turns is None or type(indices) is not list:
                return number, collate(_load_each(worker, indices))
            load = functools.partial(_load_each, worker, indices)
            return number, turns.run(load, collate, len(indices))
        except BaseException as error:
            if worker.info is None and isinstance(error, KeyboardInterrupt):
                raise
            where = f"by {culprit} {_shown(worker.index)} (batch {number})"
            return number, Failure(error, where).noted(uncollected)

    return fetch


def _load_each(worker: Worker, indices: Any) -> list[Any]:
    dataset, cancelled, samples = worker.dataset, unhang.cancelled, []
    for index in indices:
        if cancelled():
            raise unhang.Cancelled("the loader was stopped in the middle of a batch")
        worker.index, worker.generator = index, None
        samples.append(dataset[index])
    return samples


def _reads_whole_batches(dataset: Any) -> bool:
    """A plain `Subset` has `__getitems__` but may only loop, which would hide the index."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class Reader:
    """One worker's pass over an iterable dataset."""

    def __init__(
        self,
        worker: Worker,
        name: tuple[int, int],
        loader: DataLoader[Any],
        pack: Pack,
        uncollected: Uncollected,
    ) -> None:
        self.worker = worker
        self._name = name  # the rank, and the worker's id
        self._batch_size = loader.batch_size
        self._drop_last = loader.drop_last
        self._uncollected = uncollected
        self._pack = pack
        self._samples: Iterator[Any] = iter(())
        self._first: list[Any] = []
        self._taken = 0
        self._skip = 0
        self.abandoned = False
        self._failure: Failure | None = None
        self._stateful = all(hasattr(worker.dataset, n) for n in ("state_dict", "load_state_dict"))

    def open(self, key: tuple[int, int], taken: int, state: Any) -> None:
        """Runs the dataset up to its first sample, which is where it shuffles."""
        worker = self.worker
        worker.key = key
        pass_on_to_new_threads()
        try:
            if state is not None and self._stateful:
                worker.dataset.load_state_dict(copy.deepcopy(state))  # it may keep and change it
                self._taken = taken
            else:
                self._skip = taken
            worker.index, worker.generator = (*self._name, self._taken), None
            samples = iter(worker.dataset)
            if (first := next(samples, END)) is not END:
                self._samples, self._first = samples, [first]
        except BaseException as error:
            self._failure = self._failed(error, "the dataset")

    def read(self, _: object = None) -> tuple[Any, int, Any]:
        """Gives the next batch, Failure or END, the samples taken, and the dataset's state."""
        pass_on_to_new_threads()
        self.catch_up()
        if self._failure is not None:
            failure, self._failure = self._failure, None
            return failure, self._taken, None
        culprit = "the dataset"
        try:
            size = self._batch_size or 1
            samples = self._take(size)
            if not samples or self.abandoned or (self._drop_last and len(samples) < size):
                return END, self._taken, None
            # A dataset that has run out may have reset its state, for the next epoch.
            in_step = self._stateful and len(samples) == size
            state = copy.deepcopy(self.worker.dataset.state_dict()) if in_step else None
            culprit = "collate_fn, for the batch that ends"
            self.worker.index, self.worker.generator = (*self._name, self._taken, "batch"), None
            batch = self._pack(self.worker.collate, samples if self._batch_size else samples[0])
            return batch, self._taken, state
        except BaseException as error:
            return self._failed(error, culprit), self._taken, None

    def catch_up(self) -> None:
        """Reads past the samples that were consumed before a resume."""
        try:
            while self._taken < self._skip and self._failure is None and not self.abandoned:
                if not self._take(1):
                    raise ValueError(
                        f"the saved state is {self._skip} samples into this worker's stream, "
                        f"which now has {self._taken}: resume with the same data, or leave the "
                        "loader's state out"
                    )
        except BaseException as error:
            self._failure = self._failed(error, "the dataset")
        self._skip = 0

    def _take(self, count: int) -> list[Any]:
        worker = self.worker
        samples: list[Any] = []
        while len(samples) < count and not self.abandoned:
            worker.index, worker.generator = (*self._name, self._taken), None
            sample = self._first.pop() if self._first else next(self._samples, END)
            if sample is END:
                self._samples = iter(())
                break
            samples.append(sample)
            self._taken += 1
        return samples

    def _failed(self, error: BaseException, culprit: str) -> Failure:
        if self.worker.info is None and isinstance(error, KeyboardInterrupt):
            raise error
        where = f"by {culprit} at sample {self._taken} of worker {self._name[1]}"
        return Failure(error, where).noted(self._uncollected)
