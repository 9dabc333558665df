"""A `concurrent.futures.Executor` on the library's pool. Every future that it gives is settled."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from typing import Any, ParamSpec, TypeVar

from unhang import _arguments, _exit, _native
from unhang._census import Stats
from unhang._errors import Closed, Error
from unhang._flow import jobs
from unhang._flow import map as _map
from unhang._flow.jobs import Job, Workers
from unhang._flow.stream import Stream
from unhang._patches import apply, table

T = TypeVar("T")
P = ParamSpec("P")

_MOST_WORKERS = 4096
_LEAST_DEFAULT_BUFFER = 16
_numbers = itertools.count()


class Pool(Executor):
    """A stand-in for `ThreadPoolExecutor` whose `map` is lazy and bounded.

    Its threads all start at once, by default one for each usable core. Submitted jobs are finished
    even if the pool is dropped or the script ends. When the guard takes a job down they are left
    alone, as one may be writing a checkpoint, unless `cancel_on_failure` is set.
    """

    __module__ = "unhang"

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        cancel_on_failure: bool = False,
    ) -> None:
        if max_workers is None:
            max_workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        count = _arguments.integer(max_workers, "max_workers", 1, _MOST_WORKERS)
        name = _arguments.name_or(
            thread_name_prefix, f"pool-{next(_numbers)}", "thread_name_prefix"
        )
        if initializer is not None:
            _arguments.function(initializer, "initializer")
            initializer = functools.partial(initializer, *initargs)
        if (calls := apply.original(table.THREADING_EXIT)) is not None:
            _exit.finish_jobs_with_threads(calls)
        self._max_workers = count
        self._workers = Workers(name, count, initializer)
        self._is_shut_down = False
        self._maps: set[weakref.ref[Stream[Any]]] = set()
        self._handle: _native.Pool | None = _native.Pool(
            count, _arguments.encoded(name), self._workers, cancel_on_failure
        )
        self._last_stats = self._handle.stats()

    def _usable(self) -> _native.Pool:
        handle = self._handle
        if error := self._workers.broken():
            raise error
        if handle is None or self._is_shut_down:
            raise Closed("cannot schedule new futures after shutdown; make a new Pool")
        return handle

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Runs `fn(*args, **kwargs)` on a worker, with a copy of the caller's context variables."""
        _arguments.function(fn, "fn")
        handle = self._usable()
        future: jobs.Future[T] = jobs.Future()
        job = Job(future, functools.partial(fn, *args, **kwargs), self._workers)
        self._workers.unstarted.add(future)
        try:
            handle.submit(job)
        except Error:
            self._workers.unstarted.discard(future)
            self._usable()
            raise
        return future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        ordered: bool = True,
    ) -> Stream[T]:
        """`fn` over the items, at most `buffersize` of them ahead of the consumer.

        Unlike the standard executor's, it stops when its result is dropped: consume it to run every
        item. `ordered=False` gives results as they complete. `timeout` counts from this call.
        `chunksize` has no effect, as in `ThreadPoolExecutor`.
        """
        _arguments.function(fn, "fn")
        _arguments.integer(chunksize, "chunksize", minimum=1)
        if buffersize is None:
            buffersize = max(_LEAST_DEFAULT_BUFFER, 2 * self._max_workers)
        in_flight = _arguments.integer(buffersize, "buffersize", minimum=1)
        if not iterables:
            raise TypeError("map() needs at least one iterable")
        handle = self._usable()
        try:
            results = _map.start(
                handle,
                self._workers.broken,
                fn,
                [iter(_arguments.iterable(each, "each source")) for each in iterables],
                name=f"{self._workers.name}_map",
                in_flight=in_flight,
                ordered=ordered,
                timeout=timeout,
            )
        except Error:
            self._usable()
            raise
        self._maps.add(weakref.ref(results, self._maps.discard))
        return results

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new work. Submitted jobs and live maps go on, unless `cancel_futures` is set.

        `wait` is for the jobs. The threads end when the last map does. One that is still in a
        stopped map's code a second after the stop is reported, and not waited for.
        """
        self._is_shut_down = True
        handle = self._handle
        if handle is None or self._workers.pid != os.getpid():
            return
        handle.close()
        if cancel_futures:
            # Not the library's cancel, which also gives up on the jobs that are running.
            self._workers.drop_unstarted()
            for reference in self._maps.copy():
                if (results := reference()) is not None:
                    results.cancel()
        if wait:
            handle.wait()
            self._last_stats = handle.stats()
            self._handle = None

    def stats(self) -> Stats:
        handle = self._handle
        return Stats(*(self._last_stats if handle is None else handle.stats()))
