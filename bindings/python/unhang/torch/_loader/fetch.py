"""Turns indices into one batch. An error comes back as a value that says where."""

from __future__ import annotations

import functools
import pickle
import reprlib
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torch.utils.data import Subset, TensorDataset

import unhang
from unhang import _exit
from unhang._errors import describe
from unhang._native import Uncollected

from .collate import rows_of
from .messages import USE_PROCESSES
from .worker import Worker, current, plain_index

# Takes a worker's collate function and its samples, and gives what travels to the trainer.
Pack = Callable[[Callable[[Any], Any], Any], Any]

# Gives `collate(load())` for a batch of so many samples, at a moment of its choice.
Schedule = Callable[[Callable[[], Any], Callable[[Any], Any], int], Any]


class _End:
    def __reduce__(self) -> str:
        return "END"


END: Any = _End()


class WorkerTraceback(Exception):
    """The cause of an error that has come from a worker process, whose frames stayed there."""


class Failure:
    """An error on its way to the trainer, who may catch it and go on with the next batch."""

    def __init__(self, error: BaseException, where: str) -> None:
        if isinstance(error, ValueError) and "only works in main thread" in describe(error):
            where += f", which needs a process of its own: {USE_PROCESSES}"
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

    def __getstate__(self) -> tuple[bytes | None, str, str, str]:
        error = self._errors[0]
        try:
            pickled = pickle.dumps(error)
        except Exception:
            pickled = None
        story = "".join(traceback.format_exception(error))
        return pickled, describe(error), story, self._summary

    def __setstate__(self, state: tuple[Any, str, str, str]) -> None:
        pickled, described, story, self._summary = state
        try:
            error = pickle.loads(pickled)
        except Exception:
            error = RuntimeError(described)
        BaseException.__setattr__(error, "__cause__", WorkerTraceback(f"\n{story.rstrip()}"))
        self._errors = [error]

    def noted(self, uncollected: Uncollected | None) -> Failure:
        """Has it printed if the trainer gets no error from this pass. A stop may have caused it."""
        if uncollected is not None and not (
            unhang.cancelled() or _exit.follows_a_stop(self._errors[0])
        ):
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
    key: tuple[int, int],
    batched: bool,
    pack: Pack,
    uncollected: Uncollected | None,
    schedule: Schedule | None = None,
    cancelled: Callable[[], bool] = unhang.cancelled,
) -> Callable[[tuple[int, Any]], tuple[int, Any]]:
    """A function from (batch number, indices) to (batch number, batch or Failure)."""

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
            if schedule is None or type(indices) is not list:
                return number, collate(_load_each(worker, indices, cancelled))
            load = functools.partial(_load_each, worker, indices, cancelled)
            return number, schedule(load, collate, len(indices))
        except BaseException as error:
            if worker.info is None and isinstance(error, KeyboardInterrupt):
                raise
            where = f"by {culprit} {_shown(worker.index)} (batch {number})"
            return number, Failure(error, where).noted(uncollected)

    return fetch


def _load_each(worker: Worker, indices: Any, cancelled: Callable[[], bool]) -> list[Any]:
    dataset, samples = worker.dataset, []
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
