"""Tells the core which workers a stock loader has, which one it waits for, and which may end.

It only reads the loader's state, and a loader whose state is unfamiliar runs as ever.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from unhang import _native
from unhang._patches import apply, table

_UNFAMILIAR = (AttributeError, LookupError, TypeError, ValueError)


def name_of(process: Any) -> str:
    """Call it before the start, which drops the arguments."""
    parameters = inspect.signature(process._target).parameters
    arguments = dict(zip(parameters, process._args, strict=False))
    return f"worker {arguments.get('worker_id', process.name)}"


def add(process: Any, name: str) -> None:
    _native.add_worker(process.pid, name)
    # For a loader that fails as it starts, and so never retires its workers.
    weakref.finalize(process, _native.expect_worker_end, process.pid).atexit = False
    for patch, wrapper in (
        (table.GET_DATA, _awaiting),
        (table.STATEFUL_GET_DATA, _awaiting),
        (table.RETIRE_WORKER, _retiring),
        (table.STATEFUL_RETIRE_WORKER, _retiring),
    ):
        if patch.module in sys.modules:
            apply.wrap(patch, wrapper)


# These may run while the interpreter shuts down, so they hold on to what they use.
def _awaiting(get_data: Callable[..., Any]) -> Callable[..., Any]:
    set_awaited, unfamiliar = _native.set_awaited_worker, contextlib.suppress(*_UNFAMILIAR)

    @functools.wraps(get_data)
    def _get_data(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with unfamiliar:
                set_awaited(self._workers[self._task_info[self._rcvd_idx][0]].pid)
            return get_data(self, *args, **kwargs)
        finally:
            set_awaited(0)

    return _get_data


def _retiring(retire: Callable[..., None]) -> Callable[..., None]:
    expect_end, unfamiliar = _native.expect_worker_end, contextlib.suppress(*_UNFAMILIAR)

    @functools.wraps(retire)
    def _mark_worker_as_unavailable(self: Any, worker_id: int, *args: Any, **kwargs: Any) -> None:
        with unfamiliar:
            expect_end(self._workers[worker_id].pid)
        retire(self, worker_id, *args, **kwargs)

    return _mark_worker_as_unavailable
