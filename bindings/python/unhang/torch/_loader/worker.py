"""The worker that a thread is loading for, and the seeds of the sample that it is at."""

from __future__ import annotations

import hashlib
import operator
import threading
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import survey

T = TypeVar("T")


class Worker:
    """One worker, or the trainer's own thread when there are none (`info` is then None)."""

    __slots__ = ("collate", "dataset", "generator", "index", "info", "key")

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], info: Any = None) -> None:
        self.dataset = dataset
        self.collate = collate
        self.info = info
        self.key = (0, 0)  # the loader's seed, and the epoch
        self.index: Any = None
        self.generator: torch.Generator | None = None

    def owners(self) -> dict[str, object]:
        """The objects whose generators and `epoch` belong in a saved state."""
        return survey.owners({"dataset": self.dataset})


class _Current(threading.local):
    worker: Worker | None = None


current = _Current()


def plain_index(index: Any) -> Any:
    """An index as builtin values whose `repr` is the same in every process."""
    if isinstance(index, str | bytes | float | slice):
        return index
    if hasattr(index, "tolist"):
        return plain_index(index.tolist())
    if isinstance(index, list | tuple | range):
        return [plain_index(part) for part in index]
    if isinstance(index, dict):
        return {key: plain_index(part) for key, part in index.items()}
    if hasattr(index, "__index__"):
        return operator.index(index)
    if hasattr(index, "__dict__"):
        return plain_index(vars(index))
    return type(index).__name__


def fingerprint(ends: list[Any]) -> int:
    return zlib.crc32(repr(plain_index(ends)).encode())


def _loading(caller: str) -> Worker:
    if current.worker is None:
        raise RuntimeError(
            f"unhang.torch.{caller}() was called outside an unhang.torch.DataLoader: call it from "
            "a dataset's __getitem__ or __iter__, or from collate_fn, while that loader runs"
        )
    return current.worker


def sample_seed(index: Any = None) -> int:
    """A 63-bit seed made of the loader's seed, the epoch and the index of the sample being loaded.

    Give `index` to name another sample, as in `__getitems__`, or to get a seed that all workers
    of an iterable dataset share.
    """
    worker = _loading("sample_seed")
    text = repr((worker.key, plain_index(worker.index if index is None else index)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def sample_generator(index: Any = None) -> torch.Generator:
    """A generator seeded with `sample_seed(index)`. Without `index`, one for the whole sample."""
    worker = _loading("sample_generator")
    if index is not None:
        return torch.Generator().manual_seed(sample_seed(index))
    if worker.generator is None:
        worker.generator = torch.Generator().manual_seed(sample_seed())
    return worker.generator


def call_as(worker: Worker, function: Callable[..., T], *arguments: Any) -> T:
    """Loads on the calling thread, which may itself be another loader's worker."""
    outer, current.worker = current.worker, worker
    try:
        return function(*arguments)
    finally:
        current.worker = outer
