"""`Pool.map`: which thread reads the source, and how the pool's own endings are raised."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import contextvars
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from unhang import _arguments, _native
from unhang._flow.stream import Stream, closer
from unhang._flow.worker import Setup

T = TypeVar("T")

# These keep no state that is tied to a thread, so the workers take turns at them. Any other source
# gets a thread of its own: it may be a generator, or wait for another map on the same pool.
_EXAMPLES: list[Iterable[object]] = [[], (), "", b"", set(), {}, {}.values(), {}.items(), range(0)]
_EXAMPLES += [range(2**64), itertools.count(), itertools.repeat(None)]
_SHARED_BY_WORKERS = frozenset(type(iter(example)) for example in _EXAMPLES)
_CALL_ITERATOR = type(iter(int, 0))


def _can_be_shared(source: Iterator[object]) -> bool:
    if type(source) is not _CALL_ITERATOR:
        return type(source) in _SHARED_BY_WORKERS
    # `iter(callable, sentinel)` runs any code. Only a deque's methods are known to be safe.
    called = source.__reduce__()[1][0]
    return type(getattr(called, "__self__", None)) is collections.deque


class _Map(Stream[T]):
    _broken: Callable[[], BaseException | None]

    def _explain(self, error: BaseException) -> BaseException:
        if isinstance(error, TimeoutError):
            return concurrent.futures.TimeoutError("the map's results were not ready in time")
        return self._broken() or super()._explain(error)


def start(
    pool: _native.Pool,
    broken: Callable[[], BaseException | None],
    function: Callable[..., T],
    sources: list[Iterator[Any]],
    *,
    name: str,
    in_flight: int,
    ordered: bool,
    timeout: float | None,
) -> Stream[T]:
    """Starts a map whose arguments have been checked. `in_flight=0` is the library's default."""
    if len(sources) == 1:
        source, close, apply = sources[0], closer(sources[0]), function
    else:
        stack = contextlib.ExitStack()
        for each in filter(None, map(closer, sources)):
            stack.callback(each)
        source, close = zip(*sources, strict=False), stack.close
        apply = lambda arguments: function(*arguments)
    is_shared = all(map(_can_be_shared, sources))
    stream: _Map[T] = _Map._start(
        source,
        close,
        None if is_shared else Setup(f"{name}_source"),
        _arguments.encoded(name),
        in_flight,
        pool=pool,
        function=apply,
        context=contextvars.copy_context(),
        ordered=ordered,
        timeout=timeout,
    )
    stream._broken = broken
    return stream
