"""One epoch on worker processes. Each gets the batches that it would from the stock loader.

So a worker's random numbers go to the same samples, in a resumed epoch too.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any

from ..fetch import END, Failure, Pack
from ..indexed import Indexed
from ..maps import take
from ..messages import timed_out
from ..order import Order
from ..reader import Plan, Read
from ..state import Position, Share, Start
from ..streamed import Streamed
from .child import Begin, Reply
from .group import ProcessGroup

_LOOK_FOR_DEATHS_SECONDS = 0.1


class Mail:
    """The replies of one pass. Each worker's come in the order of its tasks."""

    def __init__(
        self, group: ProcessGroup, position: Position, loader: Any, pack: Pack, uncollected: Any
    ) -> None:
        self.group = group
        self.in_order = loader.in_order
        self.depth = loader.prefetch_factor
        self._position = position
        self._uncollected = uncollected
        self._timeout = loader.timeout or None
        self._unread = [collections.deque[Reply]() for _ in range(group.count)]
        self._next_look = 0.0
        self._starting = set(range(group.count))
        self._is_resumed = len(position.shares) == group.count
        self.replies = group.begin_pass(pack, uncollected, (self.depth + 1) * group.count)

    def begin(self, plan: Plan) -> None:
        group, position = self.group, self._position
        for index in range(group.count):
            group.send(index, Begin(plan, position.shares[index] if self._is_resumed else None))
        if not self._is_resumed:
            position.shares = [Share(Start({}, {}, state)) for state in group.carried]
        if group.pass_number > 1:
            # A state that is saved before their first batches must know where they began.
            self._wait(lambda: not self._starting, None, "the workers to end their last epoch")

    def _wait(self, is_done: Callable[[], object], worker: int | None, what: str) -> None:
        if not self.group.can_serve():
            self.group.check()
        end = self._timeout and time.monotonic() + self._timeout
        self.group.awaiting(worker)
        try:
            while not is_done():
                left = end - time.monotonic() if end else _LOOK_FOR_DEATHS_SECONDS
                try:
                    reply = take(self.replies, max(0.0, min(left, _LOOK_FOR_DEATHS_SECONDS)))
                except TimeoutError:
                    self.group.check()
                    if left <= 0:
                        raise timed_out(self._timeout, what) from None
                else:
                    self._sort(reply)
        finally:
            self.group.awaiting(None)

    def _sort(self, reply: Any) -> None:
        if type(reply) is not Reply:
            self.group.check(EOFError("the pass was stopped") if reply is END else reply)
        index = reply.worker
        if index not in self._starting:
            self._unread[index].append(reply)
        elif reply.read is not None:
            self._uncollected.collect()
            self.group.fail(f"worker_init_fn failed in worker {index}")
            reply.read.batch.throw()
        else:
            self._starting.remove(index)
            share, at = self._position.shares[index], reply.generators
            self.group.generators[index] = share.now or at
            if not self._is_resumed:
                share.start = Start(at.shared, at.own, share.start.state)

    def take(self, workers: list[int], what: str) -> Reply:
        """The next reply of the first of these workers, or of any of them if order is free."""
        # The other workers may never keep the trainer waiting long enough to look.
        if not self.in_order and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_FOR_DEATHS_SECONDS
            self.group.check()
        due = workers[:1] if self.in_order else workers
        self._wait(lambda: any(self._unread[index] for index in due), due[0], what)
        return next(self._unread[index] for index in due if self._unread[index]).popleft()

    def note_generators(self, reply: Reply) -> None:
        """Call it once the reply's batch counts as consumed."""
        if reply.generators is not None:
            self.group.generators[reply.worker] = reply.generators
            if reply.read is not None and reply.read.batch is not END:
                self._position.shares[reply.worker].now = reply.generators


class _Epoch:
    _mail: Mail
    _unsettled: Reply | None = None  # a failed batch, which a resume would load again

    def _note(self, reply: Reply | None) -> None:
        if self._unsettled is not None:
            self._mail.note_generators(self._unsettled)
        is_failure = reply and reply.read and type(reply.read.batch) is Failure
        self._unsettled = reply if is_failure else None
        if reply is not None and not is_failure:
            self._mail.note_generators(reply)

    def abandon(self) -> list[Any]:
        return [self._mail.replies]


class ProcessIndexed(Indexed, _Epoch):
    def __init__(self, order: Order, position: Position, mail: Mail) -> None:
        super().__init__(order, position)
        self._mail = mail
        self._due: list[int] = []  # the worker of each batch in flight
        self._taken: Reply | None = None  # outlives an error of the sampler's
        for _ in range(mail.depth * mail.group.count):
            self._top_up(None)

    def _top_up(self, worker: int | None) -> None:
        if (task := self._order.draw()) is not None:
            worker = task[0] % self._mail.group.count if worker is None else worker
            self._mail.group.send(worker, task)
            self._due.append(worker)

    def next(self) -> Any:
        self._settle_failure()
        self._note(None)
        if not self._due:
            return END
        what = f"batch {min(self._position.owed)}"
        reply = self._taken = self._taken or self._mail.take(self._due, what)
        assert reply.number is not None and reply.read is not None
        self._top_up(None if self._mail.in_order else reply.worker)
        self._due.remove(reply.worker)
        self._taken = None
        self._note(reply)
        return self._deliver(reply.number, reply.read.batch)


class ProcessStreamed(Streamed, _Epoch):
    def __init__(self, position: Position, mail: Mail) -> None:
        super().__init__(position, mail.group.carried)
        self._mail = mail
        self._live = self._turns()
        for index in self._live * mail.depth:
            mail.group.send(index, None)

    def next(self) -> Any:
        self._settle_failure()
        self._note(None)
        while live := self._live:
            reply = self._mail.take(live, f"a batch from worker {live[0]}")
            read: Read = reply.read  # type: ignore[assignment]
            live.remove(reply.worker)
            if read.batch is not END:
                live.append(reply.worker)
                self._mail.group.send(reply.worker, None)
            self._note(reply)
            if (batch := self._deliver(reply.worker, read)) is not END:
                return batch
        return END
