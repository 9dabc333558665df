"""What a loader carries from epoch to epoch, and from a saved state into a new process.

The order of later epochs comes from the global generators, as with the stock loader. A trainer that
restores those on resume gets just that. For one that does not, the loader goes on from their saved
states in private, so the new process's random state never decides the order.
"""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

from .order import Order, fingerprint, generator_owners
from .randomness import Stream, draw_seed, read_globals, read_own, write_own
from .state import Position, Saved, Share, Start, check_fits, decode, encode


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _layout(loader: Any) -> dict[str, Any]:
    iterable = isinstance(loader.dataset, IterableDataset)
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    return {
        "dataset kind": "iterable" if iterable else "map-style",
        "dataset size": _length(loader.dataset),
        "batch_size": batch_size if isinstance(batch_size, int) else None,
        "num_workers": loader.num_workers if iterable else None,
        "num_replicas": getattr(_distributed_sampler(loader), "num_replicas", None),
    }


def _distributed_sampler(loader: Any) -> object | None:
    owners = generator_owners(loader).values()
    return next((owner for owner in owners if isinstance(owner, DistributedSampler)), None)


def _persistent_workers(loader: Any, position: Position | None) -> list[Start]:
    """Their generators move on from epoch to epoch, which new workers' would not."""
    group = loader._worker_group
    if group is None or not isinstance(loader.dataset, IterableDataset):
        return []
    if position is not None and position.shares and position.consumed != _length(loader):
        return []  # in mid-epoch, the shares say where they began
    return [
        Start(stream.states if group.draws_globally else {}, read_own(worker.owners()))
        for worker, stream in zip(group.workers, group.streams, strict=True)
    ]


class History:
    def __init__(self) -> None:
        self.position: Position | None = None
        self.base_seed: int | None = None
        self.stream: Stream | None = None
        self.loaded: Saved | None = None  # until its epoch begins
        self._number = 0  # the epoch that `position` is in
        self._seed: int | None = None
        self._strict = True
        self._trainer_seed = 0

    @staticmethod
    def rank() -> int:
        return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0

    def epoch(self) -> int:
        if self.loaded is not None:
            return self.loaded.epoch
        return self._number + (self.position is not None and self.position.finished)

    def key(self) -> tuple[int, int]:
        assert self._seed is not None
        return self._seed, self._number

    def choose_generators(self) -> None:
        """Decides whether the coming epoch draws on the global generators or a private stream."""
        if self.loaded is not None:
            now, saved = read_globals(), self.loaded.now.shared
            unrestored = {name: state for name, state in saved.items() if now.get(name) != state}
            self.stream = Stream(unrestored) if unrestored else None
        elif torch.initial_seed() != self._trainer_seed:
            self.stream = None  # the trainer has seeded them, and so takes them back
        self._trainer_seed = torch.initial_seed()

    def begin_epoch(self, loader: Any) -> Order:
        saved, self.loaded = self.loaded, None
        if saved is not None:
            self._number, self._seed, self.base_seed = saved.epoch, saved.seed, saved.base_seed
        elif self.position is not None:
            self._number += 1
        resumed = saved and saved.position
        self.position = resumed or Position()
        if saved and loader.persistent_workers and len(saved.workers) == loader.num_workers:
            self.position.shares = self.position.shares or [Share(at) for at in saved.workers]
        order = Order(loader, self.position, self.stream)
        if self.stream is not None:
            self.stream.wake()
        if saved is not None and self.position.start is not None:
            order.replay(saved.now, self._strict)
            return order
        with self.stream.lent() if self.stream else contextlib.nullcontext():
            # The stock loader's own steps, in its order, since each may draw a random number.
            if not resumed and not (loader.persistent_workers and self.base_seed is not None):
                order.open()
                self.base_seed = draw_seed(loader.generator)
                self._seed = self.base_seed if self._seed is None else self._seed
                if not loader.num_workers:
                    return order
            order.open()
        return order

    def save(self, loader: Any) -> dict[str, Any]:
        if self.loaded is not None:
            return encode(self.loaded)
        position = None if self.position is None or self.position.finished else self.position
        if position is not None:
            position.fingerprint = fingerprint(position.ends)
        shared = read_globals() | (self.stream.states if self.stream else {})
        now = Start(shared, read_own(generator_owners(loader)))
        layout = _layout(loader)
        saved = Saved(self.epoch(), layout, self.rank(), self._seed, self.base_seed, now, position)
        saved.workers = _persistent_workers(loader, position)
        return encode(saved)

    def load(self, loader: Any, state: Any, strict: bool) -> None:
        saved = decode(state)
        check_fits(saved, _layout(loader))
        if saved.rank != self.rank():
            saved.forget_generators()
            if _distributed_sampler(loader) is None:
                warnings.warn(
                    f"rank {self.rank()} is loading the loader state of rank {saved.rank}, and "
                    "takes only the epoch and the counts from it: save one for each rank",
                    stacklevel=3,
                )
        write_own(generator_owners(loader), saved.now.own)
        self.loaded, self._strict = saved, strict

    def skip_spent_epoch(self, loader: Any) -> None:
        """Moves a loaded state that has no batch left in its epoch to the start of the next."""
        saved = self.loaded
        if saved and saved.position is not None and saved.position.consumed == _length(loader):
            saved.epoch, saved.position = saved.epoch + 1, None
