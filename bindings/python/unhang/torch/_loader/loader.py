"""PyTorch's loader on threads or on processes: the same arguments and order, and exact resume."""

from __future__ import annotations

import copy
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import Dataset, IterableDataset, IterDataPipe, Sampler

from unhang import _arguments

from . import accelerate, lightning
from .history import History
from .iterator import LoaderIterator, LoaderStats
from .processes.group import ProcessGroup
from .threads.group import ThreadGroup

if TYPE_CHECKING:
    from .device import Stage

T_co = TypeVar("T_co", covariant=True)

_USE_STOCK = "wrap a stock loader: unhang.prefetch(torch.utils.data.DataLoader(...))"
# The arguments that a loader keeps as it got them, and the two that only this one has.
_KEPT = ["num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator"]
_KEPT += [
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
]
_OWN = ("device", "replay")


def _check_device(device: Any) -> None:
    try:
        kind = "cpu" if device is None else torch.device(device).type
    except (RuntimeError, TypeError):
        kind = None
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cuda', 'cuda:N', 'cpu' or None, not {device!r}")


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, which resumes exactly and leaves no worker behind.

    The workers are processes if `multiprocessing_context` is given. Otherwise they are threads,
    which share a map-style dataset, so its `__getitem__` must be thread-safe. With
    `device="cuda"`, batches arrive on the GPU. With `replay=True`, a resume reads an iterable
    dataset again rather than trust its own state.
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
        multiprocessing_context: str | BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: torch.device | str | int | None = None,
        replay: bool | None = None,
    ) -> None:
        if replay not in (None, True, False):
            raise TypeError(f"replay must be True, False or None, not {replay!r}")
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing_context.strip().lower()
        if isinstance(dataset, IterDataPipe):
            raise TypeError(
                f"a DataPipe ({type(dataset).__name__}) cannot be sharded between these workers: "
                f"write it as an IterableDataset, or {_USE_STOCK}"
            )
        if pin_memory_device and not pin_memory_device.startswith("cuda"):
            raise ValueError(
                f"pin_memory_device={pin_memory_device!r} cannot be honoured, because memory is "
                f"pinned only for CUDA: leave it out, or {_USE_STOCK}"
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
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self.device = device
        self.replay = replay
        self._was_watched = False
        self._history = History()
        self._stats = LoaderStats()
        self._worker_group: ThreadGroup | ProcessGroup | None = None
        self._idle_stage: Stage | None = None
        self._passes: weakref.WeakSet[LoaderIterator] = weakref.WeakSet()

    @staticmethod
    def from_loader(loader: Any, **changes: Any) -> Any:
        """This kind of loader, with the arguments of a stock one and then with `changes`.

        A loader that Accelerate has prepared keeps its wrapper, and is changed in place.
        """
        if accelerate.is_prepared(loader):
            return accelerate.adopt(
                loader, DataLoader.from_loader(loader.base_dataloader, **changes)
            )
        if not isinstance(loader, torch.utils.data.DataLoader):
            raise TypeError(f"from_loader() takes a DataLoader, not {type(loader).__name__}")
        names = [*_KEPT, *(_OWN if isinstance(loader, DataLoader) else ())]
        if isinstance(loader.dataset, IterableDataset):
            names += ["batch_size", "drop_last"]
        elif loader.batch_size is None and loader.batch_sampler is not None:
            names += ["batch_sampler"]
        else:
            names += ["sampler", "batch_size", "drop_last"]
        arguments = {name: getattr(loader, name) for name in ("dataset", *names)}
        return DataLoader(**arguments | changes)

    def check_worker_number_rationality(self) -> None:
        """More workers than cores is no mistake when they wait for storage."""

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        is_iterable = isinstance(self.dataset, IterableDataset)
        if self.persistent_workers and (is_iterable or self.multiprocessing_context is not None):
            self._end_passes("a newer one has taken its workers")
        self._history.held = None
        self._history.check_ranks(self)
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

        With `strict=False`, an epoch that cannot be resumed exactly is not an error.
        """
        self._history.load(self, state_dict, strict)
        self._stop_workers("a state was loaded")

    def close(self) -> None:
        """Stops every worker and frees the pinned slots. The loader can be iterated again."""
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

    def _workers_for(self, count: int, base_seed: int) -> ThreadGroup | ProcessGroup:
        kind = ThreadGroup if self.multiprocessing_context is None else ProcessGroup
        if not self.persistent_workers or count != self.num_workers:
            return kind(self, count, base_seed)
        if self._worker_group is not None and not self._worker_group.can_serve():
            self._worker_group.close()
            self._worker_group = None
        if self._worker_group is None:
            self._worker_group = kind(self, count, base_seed)
        return self._worker_group

    def __getstate__(self) -> dict[str, Any]:
        unshared = {"_worker_group": None, "_idle_stage": None, "_passes": None}
        return vars(self) | unshared | {"_history": copy.deepcopy(self._history)}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(replay=None, _was_watched=False)  # for one that release 0.1.0 pickled
        vars(self).update(attributes, _worker_group=None, _passes=weakref.WeakSet())


accelerate.install(DataLoader.from_loader)
lightning.install()
