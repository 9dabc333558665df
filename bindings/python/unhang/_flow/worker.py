"""Makes each of the library's workers look, to the code that it runs, like any Python thread."""

import contextvars
import os
import sys
import threading

from unhang import _exit, _native


def cancelled() -> bool:
    """In a source, a mapped function or a job: whether its work has been cancelled."""
    return _native.cancelled()


def worker_index() -> int | None:
    """The number of the pool worker that calls this, from 0, or None on any other thread."""
    return _native.worker_index()


class Setup:
    """Runs first and last on a worker (ext/worker.c)."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Threads that the user's code starts inherit this, and daemons are cut off at exit.
        self.is_daemon = threading.current_thread().daemon
        self._context = contextvars.copy_context()

    def thread_name(self, index: int) -> str:
        return self.name

    def start(self, index: int) -> str | None:
        """Returns None, or why this worker cannot work."""
        thread = threading.current_thread()
        thread.name = self.thread_name(index)
        vars(thread).update({"_daemonic": self.is_daemon, _exit.WORKER_MARK: True})
        for variable, value in self._context.items():
            variable.set(value)
        # Debuggers, profilers and coverage reach new threads this way.
        if trace := threading.gettrace():
            sys.settrace(trace)
        if profile := threading.getprofile():
            sys.setprofile(profile)
        return None

    def stop(self) -> None:
        # Before Python 3.13, `threading` never forgets a thread that it did not start.
        getattr(threading, "_active", {}).pop(threading.get_ident(), None)


def _mend_main_thread() -> None:
    # Older Pythons keep a forking worker's placeholder as the child's main thread, and fail over it
    # when the child exits.
    private = vars(threading)
    if type(threading.main_thread()) is private.get("_DummyThread"):
        private["_main_thread"] = private["_MainThread"]()


os.register_at_fork(after_in_child=_mend_main_thread)
