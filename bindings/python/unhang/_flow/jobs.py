"""A pool's jobs and their futures. Each future is settled once, whether its job runs or not."""

from __future__ import annotations

import concurrent.futures
import contextvars
import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from unhang import _exit, _native
from unhang._errors import describe
from unhang._flow.worker import Setup

T = TypeVar("T")


def _report(who: str, error: BaseException) -> str:
    place, entry = "", error.__traceback__
    while entry is not None:
        place, entry = f" at {entry.tb_frame.f_code.co_filename}:{entry.tb_lineno}", entry.tb_next
    return f"{who} failed{place}, and nobody collected the error: {describe(error)}"


class Future(concurrent.futures.Future[T]):
    """Its job's error is printed if nobody asks for it."""

    _uncollected: _native.Uncollected | None = None

    def _fail(self, error: BaseException, uncollected: _native.Uncollected) -> None:
        self._uncollected = uncollected
        self.set_exception(error)

    def _collect(self) -> None:
        if self._uncollected is not None and self.done():
            self._uncollected.collect()

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        finally:
            self._collect()
            del self  # The traceback holds this frame.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._collect()
        return error


class Workers(Setup):
    """What a pool's threads share. It never refers to the Pool, so that one can be dropped."""

    def __init__(self, name: str, count: int, initializer: Callable[[], object] | None) -> None:
        super().__init__(name)
        self.is_daemon = False
        self.pid = os.getpid()
        # Each worker takes its own, so that none is left to keep the initializer's owner alive.
        self._initializers = [initializer] * count
        self._error: BaseException | None = None
        self._uncollected = _native.Uncollected()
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
                self._uncollected.note(_report(f'the initializer of pool "{self.name}"', error))
            self.stop()
            return describe(error)
        return None

    def broken(self) -> BaseException | None:
        """The exception to raise if an initializer has failed."""
        if self._error is not None:
            self._uncollected.collect()
        return self._broken()

    def _broken(self) -> BaseException | None:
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
            error = self._broken()
            if error is None:
                future.cancel()
            if future.set_running_or_notify_cancel() and error is not None:
                future._fail(error, self._uncollected)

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

    __slots__ = ("admission", "call", "context", "future", "workers")

    def __init__(self, future: Future[T], call: Callable[[], T], workers: Workers) -> None:
        self.admission = _exit.Admission()
        self.context = contextvars.copy_context()
        self.context.run(_exit.current_admission.set, self.admission)
        self.future: Future[T] | None = future
        self.call = call
        self.workers = workers

    def run(self) -> None:
        future, self.future, admission = self.future, None, self.admission
        if not (future and self.workers.claim(future) and future.set_running_or_notify_cancel()):
            return
        outer = _exit.current_admission.set(admission)  # for the future's callbacks
        try:
            result = self.context.run(self.call)
        except BaseException as error:
            who = f'a job of pool "{self.workers.name}"'
            future._fail(error, _native.Uncollected(_report(who, error)))
            del future, self  # The traceback holds this frame.
        else:
            future.set_result(result)
        finally:
            admission.is_done = True
            _exit.current_admission.reset(outer)

    def release(self) -> None:
        if self.future is not None:
            self.workers.drop(self.future)
