"""What a loader carries from epoch to epoch, and from a saved state into a new process.

The order of later epochs comes from the global generators, as with the stock loader. A trainer that
restores those on resume gets just that. For one that does not, the loader goes on from their saved
states in private, so the new process's random state never decides the order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset

import unhang

from . import libraries, resplit, survey
from .messages import warn
from .order import Order, generator_owners
from .randomness import States, Stream, draw_seed, read_globals, read_own, write_own
from .reader import UNREPEATED, Plan, load_between_epochs, state_between_epochs
from .state import Position, Resplit, Saved, Share, Start, check_fits, decode, encode, pack
from .worker import fingerprint


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _world_size() -> int:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    with contextlib.suppress(ValueError):  # the launcher's variables are no concern of the loader's
        return unhang.rank().world_size or 1
    return 1


def _replicas(loader: Any) -> int | None:
    if resplit.is_sharded(loader.batch_sampler):
        return int(loader.batch_sampler.num_processes)
    owners = generator_owners(loader).values()
    return next((it.num_replicas for it in owners if isinstance(it, DistributedSampler)), None)


def _layout(loader: Any) -> dict[str, Any]:
    iterable = _is_iterable(loader)
    batch_size = getattr(loader.batch_sampler, "batch_size", None)
    return {
        "dataset kind": "iterable" if iterable else "map-style",
        "dataset size": _length(loader.dataset),
        "batch_size": batch_size if isinstance(batch_size, int) else None,
        "num_workers": loader.num_workers if iterable else None,
        "num_replicas": _replicas(loader),
        "world size": 1 if loader._history.reads_for_all_ranks else _world_size(),
        "in_order": bool(loader.in_order or not loader.num_workers),
    }


def _owners(loader: Any) -> dict[str, object]:
    inside = survey.owners({"dataset": loader.dataset}) if _is_iterable(loader) else {}
    return generator_owners(loader) | inside


def _published_epoch(dataset: Any) -> States:
    """An `epoch` that is a property, as that of a `datasets` stream."""
    is_property = isinstance(getattr(type(dataset), "epoch", None), property)
    if is_property and hasattr(dataset, "set_epoch") and type(dataset.epoch) is int:
        return {"dataset.epoch": dataset.epoch}
    return {}


def _fit_samples(saved: Saved, position: Position, loader: Any, layout: dict[str, Any]) -> None:
    """Makes a place in a map-style epoch one for this loader's ranks and batch size."""
    was, names = saved.layout, ("num_replicas", "batch_size")
    if was["world size"] is None and resplit.is_sharded(loader.batch_sampler):
        was["num_replicas"] = layout["num_replicas"]  # version 1 did not count such ranks
    if all(was[name] == layout[name] for name in names):
        return
    split = resplit.split_of(loader)
    is_in_step = was["in_order"] is not False and min(position.owed, default=position.drawn) == (
        position.consumed
    )
    is_distributed = was["num_replicas"] or layout["num_replicas"]
    if split is None or not is_in_step or not is_distributed:
        return check_fits(saved, layout, *names)
    if position.start is not None:
        ranks = was["num_replicas"] or 1
        is_split = getattr(loader.batch_sampler, "split_batches", False)
        size = (was["batch_size"] or 1) // (ranks if is_split else 1)
        rank = was.get("replica", saved.rank) % ranks
        earlier = position.resplit or Resplit([], rank, position.drawn, position.fingerprint)
        earlier.parts.append([ranks, size, position.consumed])
        saved.position = Position(start=position.start, resplit=earlier)
        saved.position.shuffle_seed = position.shuffle_seed
    was |= {name: layout[name] for name in names}


def _check_shuffles(saved: Saved, dataset: Any) -> None:
    if not libraries.shuffles_by_the_clock(dataset):
        return
    if saved.layout["world size"] is not None:
        raise ValueError(UNREPEATED)
    # Version 1 gave no warning as it saved.
    warn(
        "this epoch drops and repeats samples, as WebDataset's shuffle() has no seed and does not "
        "repeat the order that it gave before the save: write shuffle(size, seed=...)"
    )


def _fit_ranks(saved: Saved, layout: dict[str, Any], strict: bool) -> None:
    if (was := saved.layout["world size"]) in (None, layout["world size"]):
        return
    if strict:
        raise ValueError(
            f"the loader's state was saved in mid-epoch by one of {was} ranks, and the rest of an "
            f"iterable dataset cannot be dealt to {layout['world size']}. To begin that epoch "
            "again, call load_state_dict(state, strict=False)"
        )
    saved.position, saved.workers = None, []


def _fit_stream(saved: Saved, layout: dict[str, Any], strict: bool) -> None:
    """A stream is split between ranks and workers in a way that only the dataset knows."""
    was = saved.layout
    _fit_ranks(saved, layout, strict)
    if saved.position is None:
        return
    check_fits(saved, layout, "dataset size", "batch_size")
    if not (was["num_workers"] and layout["num_workers"]):
        check_fits(saved, layout, "num_workers")
    elif was["num_workers"] != layout["num_workers"]:
        warn(
            f"the loader's state was saved in mid-epoch with {was['num_workers']} workers, each "
            "with its own part of an iterable dataset. That many finish the epoch, and "
            f"{layout['num_workers']} begin the next"
        )


class History:
    # Where the trainer is, while a framework has taken batches that it has not passed on.
    held: tuple[Position, States] | None = None
    _dataset_state: Any = None  # an iterable dataset's own, as the epoch began
    _states_before: Sequence[Any] = ()  # see `Plan`
    _is_resumed = False
    _expected_batches = 0  # after a dataset's own state from an epoch's end was loaded
    reads_for_all_ranks = False  # so their number does not matter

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
        position = self.held[0] if self.held else self.position
        return self._number + (position is not None and position.finished)

    def key(self) -> tuple[int, int]:
        assert self._seed is not None
        return self._seed, self._number

    def check_ranks(self, loader: Any) -> None:
        """A state may be loaded before there is a process group to say how many there are."""
        saved = self.loaded
        if saved is not None and saved.position is not None and _is_iterable(loader):
            _fit_ranks(saved, _layout(loader), self._strict)

    def end_epoch(self) -> None:
        position, expected, self._expected_batches = self.position, self._expected_batches, 0
        if position is not None and position.consumed < expected:
            warn(
                f"this epoch had {position.consumed} batches, and the one before the save had "
                f"{expected}. If the dataset took its state from that epoch's end for a place in "
                "this one, samples were lost: have state_dict() then give the next epoch's start"
            )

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
        self._is_resumed = saved is not None
        self._expected_batches = 0
        if saved is not None:
            self._dataset_state = saved.now.state
            if self._states_before or any(it.state is not None for it in saved.workers):
                self._expected_batches = saved.layout.get("batches of the last epoch", 0)
        elif _is_iterable(loader):
            self._dataset_state = self._state_for_next_epoch(loader)
            if loader._worker_group is not None and not self._was_whole(loader):
                loader._worker_group.carried = [None] * loader.num_workers
            self._states_before = self._states_before if loader.num_workers else []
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

    def plan(self, loader: Any) -> Plan:
        strict = self._strict or not self._is_resumed
        options = (loader.batch_size, loader.drop_last, loader.replay, strict)
        return Plan(
            self.key(), self.rank(), *options, loader.persistent_workers, self._states_before
        )

    def _was_whole(self, loader: Any) -> bool:
        """After a `break`, only the dataset knows whether its next pass goes on from there."""
        position = self.position
        return position is None or position.finished or position.consumed == _length(loader)

    def _state_for_next_epoch(self, loader: Any) -> Any:
        is_known = loader.num_workers or self._was_whole(loader)
        return state_between_epochs(loader.dataset) if is_known else None

    def place(self, loader: Any) -> tuple[Position, States] | None:
        """For `held`. It is cheap, so that it can be taken before every batch."""
        if self.position is None or self.loaded is not None or self.position.finished:
            return None
        return self.position.copy(), read_own(generator_owners(loader))

    def follow(self, other: History) -> None:
        """For a loader that is made in another's place."""
        self._seed = other._seed

    def count_from(self, epoch: int, seed: int) -> None:
        """For a framework that counts the epochs itself, and makes a new loader to resume."""
        if self.loaded is None:
            self._number = epoch - (self.position is not None)
            self._seed = seed if self._seed is None else self._seed

    def save(self, loader: Any) -> dict[str, Any]:
        if self.loaded is not None:
            return encode(self.loaded)
        position, own = self.held or (self.position, {})
        position = None if position is None or position.finished else position
        shared = read_globals() | (self.stream.states if self.stream else {})
        now = Start(shared, read_own(_owners(loader)) | own)
        layout = _layout(loader)
        if (split := resplit.split_of(loader)) is not None:
            layout["replica"] = split.rank
        if position is not None:
            position.fingerprint = fingerprint(position.ends) if position.drawn else None
        if _is_iterable(loader):
            if position is None and self.position is not None:
                layout["batches of the last epoch"] = self.position.consumed
            now.own |= _published_epoch(loader.dataset)
            now.state = self._dataset_state if position else self._state_for_next_epoch(loader)
            if position is not None and position.shares:
                self._check_stream(loader, position, layout)
        saved = Saved(self.epoch(), layout, self.rank(), self._seed, self.base_seed, now, position)
        # Their generators move on from epoch to epoch, which new workers' would not. In
        # mid-epoch, the shares say where they began.
        is_inside = position and position.shares and position.consumed != _length(loader)
        if loader._worker_group is not None and not is_inside:
            saved.workers = loader._worker_group.standing()
        return encode(saved)

    @staticmethod
    def _check_stream(loader: Any, position: Position, layout: dict[str, Any]) -> None:
        layout["num_workers"] = len(position.shares) if loader.num_workers else 0
        if position.consumed and libraries.shuffles_by_the_clock(loader.dataset):
            warn(
                "this state cannot resume its epoch, as WebDataset's shuffle() has no seed and "
                "will not repeat its order: write shuffle(size, seed=...)"
            )

    def load(self, loader: Any, state: Any, strict: bool, has_ended: bool = False) -> None:
        """With `has_ended`, what is left of the state's epoch is not wanted."""
        saved, layout = decode(state), _layout(loader)
        if has_ended and saved.position is not None:
            self._leave_epoch(loader, saved, saved.position.consumed == _length(loader))
        check_fits(saved, layout, "dataset kind")
        if layout["world size"] == 1 and not (dist.is_available() and dist.is_initialized()):
            layout["world size"] = saved.layout["world size"]  # `check_ranks` will know
        is_other_world = saved.layout["world size"] not in (None, layout["world size"])
        if not (_is_iterable(loader) and is_other_world):  # its size may be that of a rank's part
            check_fits(saved, layout, "dataset size")
        was_distributed = saved.layout["num_replicas"] is not None
        if saved.position is not None and _is_iterable(loader):
            if strict and saved.position.consumed:
                _check_shuffles(saved, loader.dataset)
            _fit_stream(saved, layout, strict)
        elif saved.position is not None:
            _fit_samples(saved, saved.position, loader, layout)
        is_sharded = resplit.is_sharded(loader.batch_sampler)
        if (was_distributed or is_sharded) and (split := resplit.split_of(loader)) is not None:
            resplit.carry_generator_over(saved, loader, split)
        if saved.rank != self.rank():
            is_resplit = saved.position is not None and saved.position.resplit is not None
            saved.forget_generators(keep_order=is_resplit or is_sharded)
            if layout["num_replicas"] is None and not self.reads_for_all_ranks:
                warn(
                    f"rank {self.rank()} is loading the loader state of rank {saved.rank}, and "
                    "takes only the epoch and the counts from it: save one for each rank"
                )
        self._load_dataset(loader, saved, is_other_world)
        write_own(_owners(loader), saved.now.own)
        self.loaded, self._strict, self.held = saved, strict, None

    def _load_dataset(self, loader: Any, saved: Saved, is_other_world: bool) -> None:
        workers = len(saved.workers) if any(it.state is not None for it in saved.workers) else 0
        lost = workers not in (0, loader.num_workers if loader.persistent_workers else 0)
        if lost or (is_other_world and (workers or saved.now.state is not None)):
            warn(
                "the dataset's own state is left out, as it was saved with another number of ranks "
                "or of persistent workers: its next epoch begins as a new dataset's would"
            )
            saved.workers, saved.now.state = [], None
        if saved.now.state is not None:
            with contextlib.suppress(TypeError):
                if pack(state_between_epochs(loader.dataset)) == pack(saved.now.state):
                    return
            self._states_before = load_between_epochs(loader.dataset, saved.now.state)

    def batches_left(self, loader: Any) -> int | None:
        """Of a loaded epoch that is dealt anew, whose length is not the loader's."""
        position = self.loaded and self.loaded.position
        if not position or not position.resplit or not (split := resplit.split_of(loader)):
            return None
        return split.batches_left(position.resplit) - position.consumed

    def skip_spent_epoch(self, loader: Any, limit: float) -> None:
        """Moves a loaded state that has no batch left in its epoch to the start of the next."""
        saved, left = self.loaded, self.batches_left(loader)
        if not saved or (position := saved.position) is None:
            return
        is_whole = position.consumed == _length(loader) if left is None else left == 0
        if is_whole or position.consumed >= limit:
            self._leave_epoch(loader, saved, is_whole)
            self._load_dataset(loader, saved, is_other_world=False)

    @staticmethod
    def _leave_epoch(loader: Any, saved: Saved, is_whole: bool) -> None:
        position, saved.position = saved.position, None
        saved.epoch += 1
        if position is not None and is_whole:
            saved.layout["batches of the last epoch"] = position.consumed
        if position is not None and position.shares and not loader.num_workers:
            saved.now.state = position.shares[0].state if is_whole else None
