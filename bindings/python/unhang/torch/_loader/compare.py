"""Runs the same batches on threads and on processes, and says whether threads will do."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import pickle
import warnings
from collections.abc import Mapping
from multiprocessing.context import BaseContext
from time import perf_counter
from typing import Any

import torch

from unhang import _arguments
from unhang._errors import describe

from . import accelerate, survey
from .loader import DataLoader
from .order import generator_owners
from .randomness import Stream, numpy, read_globals, read_own, write_own


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare_workers` found. Print it for the advice."""

    batches: int
    same: bool
    """Whether threads gave the batches that processes gave."""
    difference: str
    """The first one, or the error that threads met."""
    repeatable: bool
    """False if two runs on processes differ too, so that `same` says nothing of threads."""
    thread_seconds: float
    """For each batch after the first. Infinite if threads failed."""
    process_seconds: float
    warnings: tuple[str, ...]
    """Those that only the run on threads gave."""

    @property
    def faster(self) -> bool:
        return self.thread_seconds < self.process_seconds

    def __str__(self) -> str:
        if not self.repeatable:
            verdict = (
                f"Even two runs on processes differ ({self.difference}), so threads cannot be "
                "checked: seed the dataset, or use processes."
            )
        elif not self.same:
            verdict = f"Use processes: threads differ ({self.difference})."
        else:
            choice = "threads" if self.faster and not self.warnings else "processes"
            speed = "faster" if self.faster else "slower"
            verdict = (
                f"Use {choice}: threads gave the same {self.batches} batches, and are {speed}."
            )
        times = (
            f"A batch takes {self.thread_seconds * 1e3:.3g} ms on threads, and "
            f"{self.process_seconds * 1e3:.3g} ms on processes."
        )
        return "\n".join([verdict, times, *(f"Warning: {text}" for text in self.warnings)])


def _arrays_match(one: Any, other: Any) -> bool:
    if one.shape != other.shape or one.dtype != other.dtype:
        return False
    if isinstance(one, torch.Tensor) and one.is_nested:
        return all(map(_arrays_match, one.unbind(), other.unbind()))
    if isinstance(one, torch.Tensor):
        one, other = one.to_dense(), other.to_dense()
    return bool(((one == other) | ((one != one) & (other != other))).all())


def _difference(one: Any, other: Any, path: str) -> str:
    """The path of the first part that differs, or nothing."""
    if type(one) is not type(other):
        return path
    if isinstance(one, torch.Tensor) or (numpy is not None and isinstance(one, numpy.ndarray)):
        return "" if _arrays_match(one, other) else path
    if isinstance(one, list | tuple):
        one, other = dict(enumerate(one)), dict(enumerate(other))
    elif not isinstance(one, Mapping) and not callable(one) and survey.attributes(one):
        # What pickle would send, so an image's pixels too.
        return _difference(one.__reduce_ex__(2)[1:3], other.__reduce_ex__(2)[1:3], path) and path
    if not isinstance(one, Mapping):
        return "" if one == other or pickle.dumps(one) == pickle.dumps(other) else path
    if one.keys() != other.keys():
        return path
    return next(filter(None, (_difference(one[k], other[k], f"{path}[{k!r}]") for k in one)), "")


def _first_difference(one: list[Any], other: list[Any]) -> str:
    for number, pair in enumerate(zip(one, other, strict=False)):
        if path := _difference(*pair, "batch"):
            return f"{path} of batch {number}"
    return "" if len(one) == len(other) else f"{len(one)} batches against {len(other)}"


def _run(source: Any, count: int, context: Any) -> tuple[list[Any], float, list[str]]:
    """Leaves every random generator as it was, so each run starts alike, and so does training."""
    collate = source.collate_fn
    collate = copy.copy(collate) if survey.attributes(collate) else collate
    options = {"collate_fn": collate, "multiprocessing_context": context, "in_order": True}
    loader = DataLoader.from_loader(
        source, **options, persistent_workers=False, pin_memory=False, device=None
    )
    roots = {"dataset": loader.dataset, "collate_fn": collate}
    owners = generator_owners(loader) | survey.owners(roots, through_code=True)
    before, batches, times = read_own(owners), [], []
    try:
        with Stream(read_globals()).lent(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            began = perf_counter()
            with iter(loader) as passing:
                for batch in itertools.islice(passing, count):
                    batches.append(batch)
                    times.append(perf_counter())
    finally:
        write_own(owners, before)
    if not batches:
        raise ValueError("compare_workers() needs a loader that gives at least one batch")
    seconds = (times[-1] - times[0]) / (len(times) - 1) if times[1:] else times[0] - began
    said = [str(it.message) for it in caught if issubclass(it.category, UserWarning)]
    return batches, seconds, list(dict.fromkeys(said))


def compare_workers(
    loader: torch.utils.data.DataLoader[Any],
    batches: int = 32,
    multiprocessing_context: str | BaseContext | None = None,
) -> Comparison:
    """Loads the first batches on threads and on processes, and compares their values and speed.

    `loader` is a stock loader or unhang's, with workers. Its place and its random generators stay
    as they were. The processes start as `multiprocessing_context` says, or else as the loader's.
    """
    _arguments.integer(batches, "batches", 1)
    if accelerate.is_prepared(loader):
        loader = loader.base_dataloader  # type: ignore[attr-defined]
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"compare_workers() takes a DataLoader, not {type(loader).__name__}")
    if not loader.num_workers:
        raise ValueError("compare_workers() needs a loader with workers, but num_workers is 0")
    context = multiprocessing_context or loader.multiprocessing_context or "fork"
    # Processes go first, as threads may change the dataset.
    expected, process_seconds, said_anyway = _run(loader, batches, context)
    unrepeated = _first_difference(expected, _run(loader, batches, context)[0])
    try:
        found, thread_seconds, said = _run(loader, batches, None)
        difference = _first_difference(found, expected)
    except Exception as error:
        thread_seconds, said, difference = float("inf"), [], describe(error)
    return Comparison(
        batches=len(expected),
        same=not (difference or unrepeated),
        difference=unrepeated or difference,
        repeatable=not unrepeated,
        thread_seconds=thread_seconds,
        process_seconds=process_seconds,
        warnings=tuple(text for text in said if text not in said_anyway),
    )
