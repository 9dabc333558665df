"""One epoch of a map-style dataset: any free worker takes the next batch of indices."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from .fetch import END, Failure
from .order import Order
from .state import Position
from .worker import Worker, call_as
from .worker_group import WorkerGroup, take, timed_out

Task = tuple[int, Any]


class _Indexed:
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


class InlineIndexed(_Indexed):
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


class ThreadedIndexed(_Indexed):
    def __init__(
        self,
        order: Order,
        position: Position,
        fetch: Callable[[Task], Task],
        group: WorkerGroup,
        loader: Any,
    ) -> None:
        super().__init__(order, position)
        self._timeout = loader.timeout or None
        self._tasks: collections.deque[Task | None] = collections.deque()
        self._drawing = True
        self._topped_up = False
        in_flight = loader.prefetch_factor * loader.num_workers
        for _ in range(in_flight):
            self._top_up()
        # The map never takes more than `in_flight` ahead of the trainer, and `next` adds a task
        # before it makes room for one, so no worker ever finds the deque empty.
        self._results = group.pools[0].map(
            fetch, iter(self._tasks.popleft, None), buffersize=in_flight, ordered=loader.in_order
        )

    def _top_up(self) -> None:
        if self._drawing:
            task = self._order.draw()
            self._tasks.append(task)
            self._drawing = task is not None

    def next(self) -> Any:
        if self._failed is not None:
            self._settle_failure()
        if not self._topped_up:
            self._top_up()
            self._topped_up = True
        try:
            result = take(self._results, self._timeout)
        except TimeoutError:
            raise timed_out(self._timeout, f"batch {min(self._position.owed)}") from None
        self._topped_up = False
        return END if result is END else self._deliver(*result)

    def abandon(self) -> list[Any]:
        return [self._results]
