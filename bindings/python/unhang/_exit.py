"""The order of things at interpreter exit. No submitted job is lost, and the exit status is kept.

1. When the main thread ends, submitted jobs are finished, as the standard executor's are. The
   script's other threads and its atexit handlers may still submit more.
2. unhang's atexit handler, which runs after those registered later than `import unhang`: jobs are
   finished again, then the callbacks given to `after_jobs` run.
3. After the very last atexit handler: jobs are finished again, read-ahead is cancelled, its threads
   get one shared deadline, and the gate into Python closes (ext/native.h).
"""

from __future__ import annotations

import _thread
import atexit
import contextvars
import os
import sys

from unhang import _native
from unhang._errors import Closed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

STOP_TIMEOUT = 1.0

_after_jobs: list[Callable[[], object]] = []
_is_late_job = contextvars.ContextVar("unhang_is_late_job", default=False)
_has_begun = False
_stopping_thread: int | None = None
_was_interrupted = False


def after_jobs(callback: Callable[[], object]) -> None:
    """Runs `callback` at exit, when submitted jobs are done and workers can still run Python."""
    _after_jobs.append(callback)


def warn(message: str) -> None:
    """Prints a line, if stderr still takes one."""
    try:
        sys.stderr.write(f"unhang: {message}\n")
    except (AttributeError, OSError, ValueError):
        return


def finish_jobs_with_threads() -> None:
    """Asks for step 1, which is also the only one that a `multiprocessing` child always reaches."""
    import threading

    calls = getattr(threading, "_threading_atexits", [])
    if _finish_jobs not in calls:
        # They run last to first, and a standard executor's job may still submit to a Pool.
        calls.insert(0, _finish_jobs)


def context_for_job() -> contextvars.Context:
    """The context variables for a job. Refuses jobs that could keep the exit waiting for ever."""
    context = contextvars.copy_context()
    if _has_begun:
        import threading

        is_worker = _native.worker_index() is not None
        is_refused = _is_late_job.get() if is_worker else threading.current_thread().daemon
        if is_refused or _native.gate_is_closed():
            raise Closed("cannot schedule new futures after interpreter shutdown")
        context.run(_is_late_job.set, is_worker)
    return context


def _finish_jobs() -> None:
    global _has_begun, _was_interrupted
    _has_begun = True
    if not _was_interrupted:  # One Ctrl-C gives up on all three waits.
        _was_interrupted = True
        _native.wait_for_jobs()
        _was_interrupted = False


def hold_daemon_thread() -> None:
    """Keeps the exit's cancellation from a daemon thread, which would print it as an error."""
    if _stopping_thread not in (None, _thread.get_ident()) and not _native.cancelled():
        forever = _thread.allocate_lock()
        forever.acquire()
        forever.acquire()


def _stop_workers() -> None:
    global _stopping_thread
    try:
        _finish_jobs()
        _stopping_thread = _thread.get_ident()
        _native.cancel_read_ahead()
        _native.wait_for_threads(STOP_TIMEOUT)
    except TimeoutError as stuck:
        warn(f"exiting without waiting any longer: {stuck}")
    finally:
        if _was_interrupted:  # Else the library's own exit handler would wait for parked jobs.
            _native.cancel_all()
        _native.close_gate()


def _start_afresh() -> None:
    global _has_begun, _was_interrupted, _stopping_thread
    _has_begun = _was_interrupted = False
    _stopping_thread = None


class _Handler:
    """atexit lets go of its handlers once it has run them all, so `__del__` comes last."""

    called = False

    def __call__(self) -> None:
        self.called = True
        try:
            _finish_jobs()
        finally:
            for callback in _after_jobs:
                callback()

    def __del__(self) -> None:
        if self.called:
            _stop_workers()


atexit.register(_Handler())
os.register_at_fork(after_in_child=_start_afresh)
