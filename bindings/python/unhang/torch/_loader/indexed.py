"""One epoch of a map-style dataset: a batch is owed until it has reached the trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .fetch import END, Failure
from .order import Order
from .state import Position
from .worker import Worker, call_as

Task = tuple[int, Any]


class Indexed:
    def __init__(self, order: Order, position: Position) -> None:
        self._order = order
        self._position = position
        self._failed: int | None = None

    def _settle_failure(self) -> None:
        """A batch that failed stays owed, for a resume, until the trainer goes on without it."""
        if self._failed is not None:
            self._position.owed.remove(self._failed)
            self._position.consumed += 1
            self._failed = None

    def _deliver(self, number: int, batch: Any) -> Any:
        if type(batch) is Failure:
            self._failed = number
        else:
            self._position.owed.remove(number)
            self._position.consumed += 1
        return batch


class InlineIndexed(Indexed):
    """With no workers, the trainer's own thread loads each batch when it is asked for."""

    def __init__(
        self, order: Order, position: Position, fetch: Callable[[Task], Task], worker: Worker
    ) -> None:
        super().__init__(order, position)
        self._fetch = fetch
        self._worker = worker
        self._task: Task | None = None  # outlives a KeyboardInterrupt

    def next(self) -> Any:
        self._settle_failure()
        self._task = self._task or self._order.draw()
        if self._task is None:
            return END
        number, batch = call_as(self._worker, self._fetch, self._task)
        self._task = None
        return self._deliver(number, batch)

    def abandon(self) -> list[Any]:
        return []
