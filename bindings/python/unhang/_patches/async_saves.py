"""Follows PyTorch's `async_save`: no destroy or error cuts one short, and none fails unseen."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import threading
import weakref
from typing import Any

from unhang import _native
from unhang._errors import describe
from unhang._guard.marks import surviving_errors
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.saves import Function, needs_other_ranks, protected

_in_flight: set[concurrent.futures.Future[Any]] = set()
_saves: weakref.WeakSet[_Save] = weakref.WeakSet()
_this_thread = threading.local()
# The kernel's ids of the threads that are saving.
_writers: set[int] = set()
_SILENT_SECONDS = 4
os.register_at_fork(after_in_child=_writers.clear)
os.register_at_fork(after_in_child=_in_flight.clear)


class _Save(concurrent.futures.Future[Any]):
    """Knows whether its error has been read."""

    # A list, so that it can be emptied: the error's traceback holds it too, often in a cycle.
    _unread: list[_native.Uncollected]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        for uncollected in self._unread:
            uncollected.collect()
        return error

    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # or its error's traceback would keep it alive

    def report(self) -> None:
        """Has the core print the error now, and not at exit, if it is still unread."""
        if self.done():
            self._unread.clear()

    __del__ = report


def is_async_save() -> bool:
    return getattr(_this_thread, "is_async", False)


def _run_async(
    unread: list[_native.Uncollected], function: Function, /, *args: Any, **kwargs: Any
) -> Any:
    _this_thread.is_async = True
    _writers.add(threading.get_native_id())
    try:
        return function(*args, **kwargs)
    except BaseException as error:
        unread[0].note(f"an async_save failed, and nothing read its future: {describe(error)}")
        raise
    finally:
        _writers.discard(threading.get_native_id())


def _holding_while_it_writes(all_reduce: Function) -> Function:
    """A save plans with all ranks, and then writes inside this call, which an error lets finish."""

    @functools.wraps(all_reduce)
    def write(*args: Any, **kwargs: Any) -> Any:
        with surviving_errors() if is_async_save() else contextlib.nullcontext():
            return all_reduce(*args, **kwargs)

    return write


def _tracking(executor: Any) -> Any:
    """`async_save` hands its work to a new executor, under whichever name it was imported."""

    class Tracking(executor):  # type: ignore[misc]
        def submit(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
            for earlier in list(_saves):
                earlier.report()
            unread = [_native.Uncollected()]
            save = protected(function, needs_other_ranks(kwargs))
            future = super().submit(_run_async, unread, save, *args, **kwargs)
            future.__class__, future._unread = _Save, unread
            _saves.add(future)
            _in_flight.add(future)
            future.add_done_callback(_in_flight.discard)
            return future

    return Tracking


def track_async_saves() -> None:
    for executor in (table.ASYNC_SAVE, table.ASYNC_THREAD, table.ASYNC_PROCESS):
        wrap(executor, _tracking)
    wrap(table.DCP_WRITE, _holding_while_it_writes)


def wait_for_async_saves() -> None:
    """Destroying the group under one would lose the checkpoint, with no error."""
    silence: int | None = _SILENT_SECONDS
    while running := [future for future in list(_in_flight) if not future.done()]:
        if concurrent.futures.wait(running, silence).not_done:
            heading = f"this rank has waited {silence} s for an async_save. Ctrl-C gives up."
            for thread in _writers.copy():
                _native.print_stack(heading, thread)
            silence = None
