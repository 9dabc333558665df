"""Read-ahead that leaves no thread behind: `prefetch`, and the iterator it shares with maps."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Generic, NoReturn, TypeVar

from unhang import _arguments, _exit, _native
from unhang._census import Stats
from unhang._flow.worker import Setup

T = TypeVar("T")

if TYPE_CHECKING:
    _Base = _native.Stream
else:

    class _Base(_native.Stream, Generic[T]):
        __slots__ = ()


class Stream(_Base[T]):
    """The iterator that `prefetch` and `Pool.map` return.

    It stops its threads and closes its source when it ends, fails, is closed or is dropped. A
    worker's exception is raised after the items before it, and again by every later `next`.
    """

    __module__ = "unhang"

    def __init__(self) -> None:
        raise TypeError("a Stream is made by unhang.prefetch() or Pool.map()")

    def close(self, timeout: float | None = _exit.STOP_TIMEOUT) -> None:
        """Stops the workers, and waits `timeout` seconds for them to leave the user's code.

        One that is still there is reported, and closes the source when it returns.
        """
        if not self._stop(timeout) and timeout:
            _exit.warn(
                f"{self.stats().name!r} is still in user code {timeout:g} s after close(); it will"
                " clean up when that returns. Long calls can check unhang.cancelled()."
            )

    def stats(self) -> Stats:
        """Counts, and the time that each side has waited. They can still be read after the end."""
        return Stats(*self._stats())

    def _explain(self, error: BaseException) -> BaseException:
        """What to raise for an ending that came from the library and not from the user's code."""
        _exit.hold_daemon_thread()
        return error

    def __enter__(self) -> Stream[T]:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:  # A slow source must not hold back an error, or Ctrl-C.
            self._stop_briefly()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a running prefetcher or map cannot be copied or pickled")


def closer(iterator: Iterator[object]) -> Callable[[], object] | None:
    """The iterator's `close` method, if it has one. A file is for its opener to close."""
    close = getattr(iterator, "close", None)
    return close if callable(close) and not isinstance(iterator, io.IOBase) else None


def prefetch(
    source: Iterable[T],
    depth: int | None = 16,
    *,
    name: str | None = None,
    interrupt: Callable[[], object] | None = None,
) -> Stream[T]:
    """Reads `source` ahead on a thread of its own: `depth` items queued, and one more in hand.

    `depth=None` means no bound. When the stream stops early, `interrupt` is called on the stopping
    thread, to free the source from a blocking read. The source's iterator is closed on the thread
    that ran it, if it has a `close` method and is not a file.
    """
    limit = -1 if depth is None else _arguments.integer(depth, "depth", minimum=1)
    name = _arguments.name_or(name, "prefetch")
    if interrupt is not None:
        _arguments.function(interrupt, "interrupt")
    items = iter(_arguments.iterable(source, "source"))
    stream: Stream[T] = Stream._start(
        items, closer(items), Setup(name), _arguments.encoded(name), limit, interrupt
    )
    return stream
