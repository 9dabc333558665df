"""One epoch of a map-style dataset on threads: any free one takes the next batch of indices."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from ..fetch import END
from ..indexed import Indexed, Task
from ..maps import take
from ..messages import timed_out
from ..order import Order
from ..state import Position
from .group import ThreadGroup
from .hazards import Watch


class ThreadedIndexed(Indexed):
    def __init__(
        self,
        order: Order,
        position: Position,
        fetch: Callable[[Task], Task],
        group: ThreadGroup,
        loader: Any,
        watch: Watch,
    ) -> None:
        super().__init__(order, position)
        self._timeout = loader.timeout or None
        self._tasks: collections.deque[Task | None] = collections.deque()
        self._watch = watch
        self._drawing = True
        self._topped_up = False
        in_flight = loader.prefetch_factor * loader.num_workers
        for _ in range(in_flight):
            self._top_up()
        # The map never takes more than `in_flight` ahead of the trainer, and `next` adds a task
        # before it makes room for one, so no worker ever finds the deque empty.
        self._results = group.pools[0].map(
            watch.holding(fetch),
            iter(self._tasks.popleft, None),
            buffersize=in_flight,
            ordered=loader.in_order,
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
            if self._watch.is_on:
                result = self._watch.during(lambda: take(self._results, self._timeout))
            else:
                result = take(self._results, self._timeout)
        except TimeoutError:
            raise timed_out(self._timeout, f"batch {min(self._position.owed)}") from None
        self._topped_up = False
        return END if result is END else self._deliver(*result)

    def abandon(self) -> list[Any]:
        self._watch.release()
        return [self._results]
