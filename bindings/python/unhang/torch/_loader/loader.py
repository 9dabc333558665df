"""PyTorch's loader on threads: the same arguments and order, no processes, and exact resume."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe, Sampler

from unhang import _arguments
from unhang._patches import apply, table

from .history import History
from .iterator import LoaderIterator, LoaderStats
from .worker_group import WorkerGroup

if TYPE_CHECKING:
    from .device import Stage

T_co = TypeVar("T_co", covariant=True)

_USE_PROCESSES = "wrap a stock loader: unhang.prefetch(torch.utils.data.DataLoader(...))"


def _check_device(device: Any) -> None:
    try:
        kind = "cpu" if device is None else torch.device(device).type
    except (RuntimeError, TypeError):
        kind = None
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cuda', 'cuda:N', 'cpu' or None, not {device!r}")


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with threads for workers.

    The workers share a map-style dataset, so its `__getitem__` must be thread-safe. With
    `device="cuda"`, batches arrive on the GPU.
    """

    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        if multiprocessing_context is not None:
            raise ValueError(
                f"multiprocessing_context={multiprocessing_context!r} cannot be honoured, because "
                f"the workers are threads: leave it out, or {_USE_PROCESSES}"
            )
        if isinstance(dataset, IterDataPipe):
            raise TypeError(
                f"a DataPipe ({type(dataset).__name__}) cannot be sharded between threads: "
                f"write it as an IterableDataset, or {_USE_PROCESSES}"
            )
        if pin_memory_device and not pin_memory_device.startswith("cuda"):
            raise ValueError(
                f"pin_memory_device={pin_memory_device!r} cannot be honoured, because memory is "
                f"pinned only for CUDA: leave it out, or {_USE_PROCESSES}"
            )
        _arguments.integer(num_workers, "num_workers", 0)
        if prefetch_factor is not None:
            _arguments.integer(prefetch_factor, "prefetch_factor", 1)
        if timeout > 0 and num_workers == 0:
            raise ValueError(
                f"timeout={timeout} cannot be honoured with num_workers=0, because the trainer's "
                "own thread loads the data: add workers, or leave timeout out"
            )
        if isinstance(device, str):
            device = device.strip().lower()
        _check_device(device)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            None,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.device = device
        self._history = History()
        self._stats = LoaderStats()
        self._worker_group: WorkerGroup | None = None
        self._idle_stage: Stage | None = None
        self._passes: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()

    def check_worker_number_rationality(self) -> None:
        """More threads than cores is no mistake when they wait for storage."""

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        if self.persistent_workers and isinstance(self.dataset, IterableDataset):
            self._end_passes("a newer one has taken its workers")
        self._history.choose_generators()
        # A resumed epoch begins at its first batch: Lightning calls `set_epoch` after `iter`.
        iterator = LoaderIterator(self, lazy=self._history.loaded is not None)
        self._passes.add(iterator)
        return iterator

    @property
    def epoch(self) -> int:
        """The epoch in progress, counted from 0; once it has ended, the next one."""
        return self._history.epoch()

    def stats(self) -> LoaderStats:
        """Whether the trainer waits for data, in the latest epoch."""
        return dataclasses.replace(self._stats)

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch not yet consumed. Read-ahead does not count."""
        if any(each._was_overtaken() for each in list(self._passes)):
            warnings.warn(
                "this DataLoader was iterated again in the middle of an epoch, and its state is "
                "that of the newer pass: use a second loader to evaluate on the same data",
                stacklevel=2,
            )
        return self._history.save(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Makes the next `for` over the loader go on from a saved place.

        With `strict=False`, a sampler that cannot repeat its order is not an error.
        """
        self._history.load(self, state_dict, strict)
        self._stop_workers("a state was loaded")

    def close(self) -> None:
        """Stops every thread and frees the pinned slots. The loader can be iterated again."""
        self._stop_workers("the loader was closed")
        self._idle_stage = None

    def _end_passes(self, why: str) -> None:
        for iterator in list(self._passes):
            iterator._cut_short(why)

    def _stop_workers(self, why: str) -> None:
        group, self._worker_group = self._worker_group, None
        self._end_passes(why)
        if group is not None:
            group.close()

    def _workers_for(self, base_seed: int) -> WorkerGroup:
        if not self.persistent_workers:
            return WorkerGroup(self, base_seed)
        if self._worker_group is None or self._worker_group.pid != os.getpid():
            self._worker_group = WorkerGroup(self, base_seed)
        return self._worker_group

    def __getstate__(self) -> dict[str, Any]:
        unshared = {"_worker_group": None, "_idle_stage": None, "_passes": None}
        return vars(self) | unshared | {"_history": copy.deepcopy(self._history)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _worker_group=None, _passes=weakref.WeakSet())


def _resume_as_lightning_does(load: Callable[..., None]) -> Callable[..., None]:
    """Lightning never asks for the batch after an epoch's last, and resumes at the next epoch."""

    @functools.wraps(load)
    def load_states(combined: Any, *args: Any, **kwargs: Any) -> None:
        load(combined, *args, **kwargs)
        for loader in combined.flattened:
            if isinstance(loader, DataLoader):
                loader._history.skip_spent_epoch(loader)

    return load_states


apply.wrap(table.LIGHTNING_RESUME, _resume_as_lightning_does)
apply.wrap(table.PYTORCH_LIGHTNING_RESUME, _resume_as_lightning_does)
