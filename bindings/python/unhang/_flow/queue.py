"""A stand-in for `queue.Queue` whose waiters can all be woken, with no sentinel item."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar, cast

from unhang import _arguments, _native
from unhang._census import Stats
from unhang._errors import Cancelled, Closed

T = TypeVar("T")

if TYPE_CHECKING:
    _Base = _native.Queue
else:

    class _Base(_native.Queue, Generic[T]):
        __slots__ = ()


class Queue(_Base[T]):
    """`queue.Queue`'s methods and exceptions, plus `close`, `fail`, `cancel` and iteration.

    `maxsize <= 0` means no bound. When the guard takes a job down it leaves a queue alone, as it
    may be carrying a checkpoint, unless `cancel_on_failure` is set.
    """

    __module__ = "unhang"

    def __init__(
        self, maxsize: int = 0, *, name: str | None = None, cancel_on_failure: bool = False
    ) -> None:
        size = _arguments.integer(maxsize, "maxsize")
        self._open(size, _arguments.encoded(_arguments.name_or(name, "queue")), cancel_on_failure)
        self._maxsize = size

    @property
    def maxsize(self) -> int:
        return self._maxsize

    def empty(self) -> bool:
        return self.qsize() == 0

    def full(self) -> bool:
        return self.qsize() >= self._maxsize > 0

    def join(self) -> None:
        """Waits until each item has had its `task_done`. Raises as `put` if failed or cancelled."""
        done = threading.Lock()
        done.acquire()
        if not self._release_when_done(done):
            return
        while not done.acquire(timeout=0.05):
            if self.stats().state in ("cancelled", "failed"):
                self.put_nowait(cast(T, None))  # It is refused, with the reason.
            if _native.cancelled():
                raise Cancelled("the work that runs this code was cancelled")

    def shutdown(self, immediate: bool = False) -> None:
        """As in Python 3.13: `close`, and if `immediate`, drop what is queued and count it done."""
        self.close()
        if immediate:
            with contextlib.suppress(Closed, queue.Empty):
                while self.qsize():
                    self.get_nowait()
                    if self.unfinished_tasks:
                        self.task_done()

    def fail(self, error: BaseException) -> None:
        """Ends the stream with an error. Consumers get what is queued, then `error` is raised."""
        if isinstance(error, StopIteration):
            cause, error = error, RuntimeError("the queue's producer raised StopIteration")
            error.__cause__ = cause
        try:
            self._fail(error)
        except Closed:
            raise Closed("the queue was closed first, so no consumer gets this error") from error

    def stats(self) -> Stats:
        return Stats(*self._stats())

    def __iter__(self) -> Iterator[T]:
        """The items, until the queue is closed and empty."""
        end = object()
        while (item := self._next_or(end)) is not end:
            yield item
            del item

    def __reduce__(self) -> NoReturn:
        raise TypeError("an unhang.Queue is for the threads of one process, and cannot be copied")
