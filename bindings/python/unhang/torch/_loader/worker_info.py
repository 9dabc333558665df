"""Makes `get_worker_info()` answer on a worker's thread as it would in a worker process.

A dataset that got None there would give every sample once for each worker. That holds for the
threads which an iterable dataset starts too, so they get the answer of their starter.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils import worker as stock_worker


class Identity:
    """One worker's answer. Threads refer to it weakly, as they may outlive the loader."""

    def __init__(self, info: Any) -> None:
        self.info = info
        self.process_info = stock_worker._worker_info

    def assume(self) -> None:
        """Makes the calling thread this worker's own."""
        _own.identity = self
        pass_on_to_new_threads()


class _Own(threading.local):
    identity: Identity | None = None


_own = _Own()
_passed_on: contextvars.ContextVar[weakref.ref[Identity]] = contextvars.ContextVar("unhang_worker")


def pass_on_to_new_threads() -> None:
    """On a worker, for the threads that it starts from within the current context."""
    if _own.identity is not None:
        _passed_on.set(weakref.ref(_own.identity))


def _run_for(
    starter: weakref.ref[Identity], thread: threading.Thread, run: Callable[[], None]
) -> None:
    del vars(thread)["run"]
    _passed_on.set(starter)
    run()


@functools.cache
def reach_plain_threads() -> None:
    """unhang's threads get their starter's context variables. Those of `threading` do not."""
    real_start = threading.Thread.start

    @functools.wraps(real_start)
    def start(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        if (starter := _passed_on.get(None)) is not None:
            vars(thread)["run"] = functools.partial(_run_for, starter, thread, thread.run)
        real_start(thread, *args, **kwargs)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]


def _thread_info(process_info: Any) -> Any:
    identity = _own.identity
    if identity is None and (starter := _passed_on.get(None)) is not None:
        identity = starter()
    # They differ in the worker process of a stock loader that this worker has started.
    if identity is None or identity.process_info is not process_info:
        return process_info
    # `default_collate` and its imitators ask only to choose shared memory, which is of no use here.
    return None if "_new_shared" in sys._getframe(2).f_code.co_names else identity.info


def _get_worker_info() -> Any:
    # This code runs among the globals of PyTorch's worker module.
    return _unhang_thread_info(_worker_info)  # type: ignore[name-defined]  # noqa: F821


def make_per_thread() -> None:
    """Changes the function's code, not its name, to reach those who have already imported it."""
    vars(stock_worker)["_unhang_thread_info"] = _thread_info
    stock_worker.get_worker_info.__code__ = _get_worker_info.__code__
