"""The order of things at interpreter exit. No submitted job is lost, and the exit status is kept.

1. When the main thread ends, submitted jobs are finished, as the standard executor's are. The
   script's other threads and its atexit handlers may still submit more.
2. unhang's atexit handler, which runs after those registered later than `import unhang`: jobs are
   finished again, then the callbacks given to `after_jobs` run.
3. After the very last atexit handler: jobs are finished again, read-ahead is cancelled, its threads
   get one shared deadline, the jobs that they submitted are finished, and callbacks into Python
   are refused (ext/native.h).

The core says which job a long wait is for, and where it is. Ctrl-C gives up all the waits.
"""

from __future__ import annotations

import _thread
import atexit
import contextvars
import gc
import io
import os
import sys
import time

from unhang import _native
from unhang._errors import Cancelled, Closed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

STOP_TIMEOUT = 1.0
# An attribute of the `threading.Thread` of each of the library's threads.
WORKER_MARK = "_is_unhang_worker"

_after_jobs: list[Callable[[], object]] = []
_NEVER = float("inf")
_has_begun = False
_stopping_thread: int | None = None
_was_interrupted = False
# When sources and mapped functions, which may be endless, can submit no more jobs.
_last_call = _NEVER


def after_jobs(callback: Callable[[], object]) -> None:
    """Runs `callback` at exit, when submitted jobs are done and workers can still run Python."""
    _after_jobs.append(callback)


def warn(message: str) -> None:
    """Prints a line, if stderr still takes one."""
    try:
        sys.stderr.write(f"unhang: {message}\n")
    except (AttributeError, OSError, RuntimeError, ValueError):  # A signal may come in a write.
        return


def finish_jobs_with_threads(calls: list[Callable[[], object]]) -> None:
    """Asks for step 1, which is also the only one that a `multiprocessing` child always reaches."""
    if _finish_jobs_first not in calls:
        # They run last to first, and a standard executor's job may still submit to a Pool.
        calls.insert(0, _finish_jobs_first)


class Admission:
    """A job's right to run. What the job starts sees it through `current_admission`."""

    __slots__ = ("is_done", "is_last")

    def __init__(self) -> None:
        """Refuses a job that could keep the exit waiting for ever."""
        self.is_done = self.is_last = False
        if not _has_begun:
            return
        import threading

        thread, parent = threading.current_thread(), current_admission.get()
        if not hasattr(thread, WORKER_MARK):
            is_refused = thread.daemon
        elif parent is None or parent.is_done:
            is_refused, self.is_last = time.monotonic() > _last_call, True
        else:
            is_refused, self.is_last = parent.is_last, True
        if is_refused:
            raise Closed("cannot schedule new futures after interpreter shutdown")


current_admission = contextvars.ContextVar[Admission | None]("unhang_admission", default=None)


def _other_threads_go_on() -> bool:
    """Whether the script still runs on a thread that the interpreter will wait for."""
    threading = sys.modules.get("threading")
    return threading is not None and any(
        not (thread.daemon or hasattr(thread, WORKER_MARK) or thread is threading.main_thread())
        for thread in threading.enumerate()
    )


def follows_a_stop(error: BaseException) -> bool:
    """Whether read-ahead failed only as an earlier stage, or the script itself, had ended."""
    has_ended = getattr(sys.modules.get("threading"), "_SHUTTING_DOWN", _has_begun)
    return isinstance(error, Closed | Cancelled) or (has_ended and not _other_threads_go_on())


def _letting_ctrl_c_through(wait: Callable[[], None]) -> None:
    """A handler that only sets a flag for the script's loop would make the wait deaf to Ctrl-C.

    The first one stays that handler's, as it may be a scheduler's notice during a last checkpoint.
    """
    # Not imported: in a program that embeds Python without its handlers, that would install one.
    if (signal := sys.modules.get("_signal")) is None:
        return wait()
    own, has_come = signal.getsignal(signal.SIGINT), False

    def handle(number: int, frame: object) -> None:
        nonlocal has_come
        if has_come:
            raise KeyboardInterrupt
        has_come = True
        own(number, frame)
        warn("the exit still waits for jobs. Another Ctrl-C gives up.")

    def install(handler: object) -> None:
        signal.signal(signal.SIGINT, handler)
        _native.guard_watch_signals()

    if not callable(own) or own is signal.default_int_handler or _native.wait_for_jobs(0):
        return wait()
    try:
        install(handle)
    except ValueError:  # This is not the main thread.
        return wait()
    try:
        wait()
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            install(own)


def _finish_jobs_unless_interrupted(wait: Callable[[], None]) -> None:
    global _has_begun, _was_interrupted
    _has_begun = True
    if not _was_interrupted:  # One Ctrl-C gives up on all the waits.
        _was_interrupted = True
        wait()
        _was_interrupted = False


def _wait_alone() -> None:
    global _last_call
    _last_call = min(_last_call, time.monotonic() + STOP_TIMEOUT)
    _letting_ctrl_c_through(_native.finish_jobs)
    if _stopping_thread is None:  # An atexit handler may have its own use for a map.
        _last_call = _NEVER


def _wait_beside_threads() -> None:
    while _other_threads_go_on():  # Their maps must be left alone.
        if _native.wait_for_jobs(0.05):
            return
    _wait_alone()


def _finish_jobs_first() -> None:
    _finish_jobs_unless_interrupted(_wait_beside_threads)
    if _is_forked_by_multiprocessing() and not _other_threads_go_on():
        _native.print_uncollected()


def _is_forked_by_multiprocessing() -> bool:
    """Such a child leaves by `os._exit`, straight after step 1."""
    module = sys.modules.get("multiprocessing")
    # Another thread may be in the middle of importing it.
    if module is None or not hasattr(module, "parent_process") or not module.parent_process():
        return False
    return bool(module.get_start_method(allow_none=True) != "spawn")


def _ask_for_step_1() -> None:
    if "multiprocessing" in sys.modules:
        finish_jobs_with_threads(getattr(sys.modules.get("threading"), "_threading_atexits", []))


def _finish_jobs() -> None:
    _finish_jobs_unless_interrupted(_wait_alone)


def hold_daemon_thread() -> None:
    """Keeps the exit's cancellation from a daemon thread, which would print it as an error."""
    is_worker = _native.worker_index() is not None or _native.cancelled()
    if _stopping_thread not in (None, _thread.get_ident()) and not is_worker:
        forever = _thread.allocate_lock()
        forever.acquire()
        forever.acquire()


def _keep_readers_open() -> None:
    """Closing a file at shutdown aborts the process if a thread is blocked in a read of it."""
    for each in [sys.stdin, sys.__stdin__, *gc.get_objects()]:
        if type(each) is io.TextIOWrapper:
            try:
                if type(each.buffer) is io.BufferedReader:
                    _native.leak(each)
            except ValueError:  # It was detached.
                continue


def _stop_read_ahead() -> None:
    global _stopping_thread
    _stopping_thread = _thread.get_ident()
    _native.cancel_read_ahead()
    try:
        _native.wait_for_threads(STOP_TIMEOUT)
    except TimeoutError as stuck:
        warn(f"exiting without waiting any longer: {stuck}")
        _keep_readers_open()


def _stop_workers() -> None:
    try:
        _finish_jobs()
        _stop_read_ahead()
        while not _was_interrupted and not _native.refuse_callbacks():
            _finish_jobs()
    finally:
        while not _native.refuses_callbacks():  # Ctrl-C has given the jobs up.
            _keep_readers_open()
            _native.cancel_all()
            _native.refuse_callbacks()


def _start_afresh() -> None:
    global _has_begun, _was_interrupted, _stopping_thread, _last_call
    _has_begun = _was_interrupted = False
    _stopping_thread, _last_call = None, _NEVER
    _ask_for_step_1()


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
if _is_forked_by_multiprocessing():
    _ask_for_step_1()
