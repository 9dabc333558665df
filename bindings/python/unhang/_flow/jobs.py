"""A pool's jobs and their futures. Each future is settled once, whether its job runs or not."""

from __future__ import annotations

import contextvars
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from unhang import _exit
from unhang._errors import describe
from unhang._flow.worker import Setup

T = TypeVar("T")


class Workers(Setup):
    """What a pool's threads share. It never refers to the Pool, so that one can be dropped."""

    def __init__(self, name: str, count: int, initializer: Callable[[], object] | None) -> None:
        super().__init__(name)
        self.is_daemon = False
        self.pid = os.getpid()
        # Each worker takes its own, so that none is left to keep the initializer's owner alive.
        self._initializers = [initializer] * count
        self._error: BaseException | None = None
        self.unstarted: set[Future[Any]] = set()
        _all_workers.add(weakref.ref(self, _all_workers.discard))

    def thread_name(self, index: int) -> str:
        return f"{self.name}_{index}"

    def start(self, index: int) -> str | None:
        super().start(index)
        try:
            if (initializer := self._initializers.pop()) is not None:
                initializer()
        except BaseException as error:
            if self._error is None:
                self._error = error
            self.stop()
            return describe(error)
        return None

    def broken(self) -> BaseException | None:
        """The exception to raise if an initializer has failed."""
        if self._error is None:
            return None
        # Not at the top: this module cannot be imported for the first time once the exit has begun.
        from concurrent.futures.thread import BrokenThreadPool

        error = BrokenThreadPool(f"the initializer of {self.name!r} raised {describe(self._error)}")
        error.__cause__ = self._error
        return error

    def claim(self, future: Future[Any]) -> bool:
        """Whether the caller is the one thread that is to settle `future`."""
        try:
            self.unstarted.remove(future)
        except KeyError:
            return False
        return True

    def drop(self, future: Future[Any]) -> None:
        """Settles the future of a job that will not run, which wakes all its waiters."""
        if self.claim(future):
            error = self.broken()
            if error is None:
                future.cancel()
            if future.set_running_or_notify_cancel():
                future.set_exception(error)

    def drop_unstarted(self) -> None:
        """Needs no worker, as they may all be blocked."""
        for future in self.unstarted.copy():
            self.drop(future)


_all_workers: set[weakref.ref[Workers]] = set()


def unstarted_jobs() -> list[tuple[Workers, Future[Any]]]:
    """Those of every pool of this process."""
    known = [reference() for reference in _all_workers.copy()]
    own = [workers for workers in known if workers and workers.pid == os.getpid()]
    return [(workers, future) for workers in own for future in workers.unstarted.copy()]


class Job(Generic[T]):
    """The library calls `run` unless the job was dropped, and then `release` (ext/pool.c)."""

    __slots__ = ("call", "context", "future", "ticket", "workers")

    def __init__(self, future: Future[T], call: Callable[[], T], workers: Workers) -> None:
        self.ticket = _exit.Ticket()
        self.context = contextvars.copy_context()
        self.context.run(_exit.current_ticket.set, self.ticket)
        self.future: Future[T] | None = future
        self.call = call
        self.workers = workers

    def run(self) -> None:
        future, self.future, ticket = self.future, None, self.ticket
        if not (future and self.workers.claim(future) and future.set_running_or_notify_cancel()):
            return
        outer = _exit.current_ticket.set(ticket)  # for the future's callbacks
        try:
            result = self.context.run(self.call)
        except BaseException as error:
            future.set_exception(error)
            del future, self  # The traceback holds this frame.
        else:
            future.set_result(result)
        finally:
            ticket.is_done = True
            _exit.current_ticket.reset(outer)

    def release(self) -> None:
        if self.future is not None:
            self.workers.drop(self.future)
