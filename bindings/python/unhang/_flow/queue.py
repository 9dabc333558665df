"""A stand-in for `queue.Queue` whose waiters can all be woken, with no sentinel item."""

import contextlib
import queue
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, cast

from unhang import _arguments, _native
from unhang._census import Stats
from unhang._errors import Cancelled, Closed

T = TypeVar("T")

if TYPE_CHECKING:
    _Base = _native.Queue
else:

    class _Base(_native.Queue, Generic[T]):
        __slots__ = ()


class _UnlessSet(Generic[T]):
    """A property that gives way to an attribute, as a subclass may have one of that name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        return cast(T, self) if instance is None else self._read(instance)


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
        self.mutex = threading.Lock()  # For its callers alone: `put` and `get` take no lock.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hooks := [name for name in ("_init", "_put", "_get", "_qsize") if name in vars(cls)]:
            warnings.warn(
                f"unhang.Queue never calls {cls.__name__}.{hooks[0]}, as its items are not kept in "
                "Python; override put and get, or derive from queue.Queue",
                RuntimeWarning,
                stacklevel=2,
            )

    @property
    def maxsize(self) -> int:
        """The bound. Setting it wakes the puts that now fit, and drops nothing."""
        return self._maxsize

    @maxsize.setter
    def maxsize(self, maxsize: int) -> None:
        size = _arguments.integer(maxsize, "maxsize")
        self._resize(size)
        self._maxsize = size

    @_UnlessSet
    def is_shutdown(self) -> bool:
        """Whether it takes no more items: after `shutdown`, `close`, `fail` or `cancel`."""
        return self.stats().state != "running"

    @_UnlessSet
    def queue(self) -> "_Contents":
        """For `with q.mutex: q.queue.clear()`, and for `len(q.queue)`."""
        return _Contents(self)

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


class _Contents:
    """As much of `queue.Queue`'s deque as can be had without seeing the items."""

    def __init__(self, owner: Queue[Any]) -> None:
        self._owner = owner

    def __len__(self) -> int:
        return self._owner.qsize()

    def clear(self) -> None:
        """Drops what is queued. As in `queue.Queue`, `join` goes on waiting for those items."""
        with contextlib.suppress(Closed, queue.Empty):
            for _ in range(len(self)):
                self._owner.get_nowait()

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("the items of an unhang.Queue can be seen only by taking them, with get()")
