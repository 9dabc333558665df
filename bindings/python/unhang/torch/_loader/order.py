"""Draws batches of indices from the sampler, and draws the same ones again on resume.

It runs on the trainer's thread and uses the random generators exactly when the stock loader does,
which is what makes the order the same.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler, Sampler

from .fetch import END
from .randomness import Stream, draw_seed, read_globals, read_own, write_own
from .resplit import split_of
from .state import Position, Start
from .worker import fingerprint


def generator_owners(loader: Any) -> dict[str, object]:
    """Whatever decides the order, each under a stable name: samplers may be wrapped deeply."""
    owners: dict[str, object] = {"loader": loader}
    if isinstance(loader.dataset, IterableDataset):
        owners["dataset"] = loader.dataset
    found = [("sampler", loader._index_sampler)]
    while found:
        path, owner = found.pop(0)
        if owner is not None and not any(owner is known for known in owners.values()):
            owners[path] = owner
            for name, part in getattr(owner, "__dict__", {}).items():
                if isinstance(part, Sampler) or name.endswith("sampler"):
                    found.append((f"{path}.{name}", part))
    return owners


class Order:
    def __init__(self, loader: Any, position: Position, stream: Stream | None) -> None:
        """`stream` stands in for the global generators, in a run that was resumed without them."""
        self._sampler = loader._index_sampler
        self._owners = generator_owners(loader)
        self._split = split_of(loader) if position.resplit else None
        self._position = position
        self._stream = stream
        self._indices: Iterator[Any] = iter(())
        self._again: list[tuple[int, Any]] = []

    def open(self) -> None:
        """Starts a pass over the sampler. The caller has lent the stream."""
        lazy = inspect.isgeneratorfunction(type(self._sampler).__iter__)
        self._position.start = None if lazy else self._start()
        self._indices = iter(self._sampler)

    def replay(self, now: Start, strict: bool) -> None:
        """Brings the sampler back to the position, and keeps the batches that are still owed."""
        position = self._position
        assert position.start is not None
        drawn, owed = position.drawn, position.owed
        position.drawn, position.owed = 0, set()
        write_own(self._owners, position.start.own)
        with Stream(position.start.shared).lent():
            if position.resplit is not None and self._split is not None:
                self._indices = self._split.deal(position.resplit, strict)
            else:
                self._indices = iter(self._sampler)
            while position.drawn < drawn and (task := self._draw()) is not None:
                if task[0] in owed:
                    self._again.insert(0, task)
                else:
                    position.owed.remove(task[0])
            if position.drained:
                self._indices = iter(())  # `now` has the numbers that a sampler draws as it ends
        write_own(self._owners, now.own)
        if strict and position.fingerprint not in (None, fingerprint(position.ends)):
            raise ValueError(
                f"cannot resume at batch {position.consumed}: the sampler does not repeat the "
                "order that it gave before the save. Use the same sampler, and let it draw "
                "from a generator that it keeps as an attribute. To go on from that batch in a "
                "new order, call load_state_dict(state, strict=False)"
            )

    def draw(self) -> tuple[int, Any] | None:
        """The next batch's number and indices, or None at the end."""
        if self._again:
            return self._again.pop()
        return self._draw() if self._stream is None else self._stream.draw(self._draw)

    def _draw(self) -> tuple[int, Any] | None:
        position = self._position
        number = position.drawn
        indices = next(self._indices, END) if number else self._draw_first()
        if indices is END:
            self._indices, position.drained = iter(()), True
            return None
        last = indices
        if type(indices) is list:
            # Some samplers fill the same list again, and some datasets sort it.
            indices, last = indices.copy(), indices.copy()
        position.drawn = number + 1
        position.owed.add(number)
        position.ends = [position.ends[0] if number else last, last]
        return number, indices

    def _draw_first(self) -> Any:
        position = self._position
        position.start = position.start or self._start()
        take = functools.partial(next, self._indices, END)
        inner = self._sampler.sampler if type(self._sampler) is BatchSampler else self._sampler
        if position.resplit or type(inner) is not RandomSampler or inner.generator is not None:
            return take()
        # The sampler would draw this seed itself. Drawn here it is known for certain, even if
        # another loader's workers use the global generator at the same moment.
        if position.shuffle_seed is None:
            position.shuffle_seed = draw_seed(None)
        inner.generator = torch.Generator().manual_seed(position.shuffle_seed)
        try:
            return take()
        finally:
            inner.generator = None

    def _start(self) -> Start:
        return Start(read_globals(), read_own(self._owners))
