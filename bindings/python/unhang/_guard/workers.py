"""A stock loader's workers show in their rank's status, and live through a stop signal to the job.

Launchers signal a rank's process group, and the rank needs its workers to reach the stop step.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from unhang import _native
from unhang._errors import Exhausted
from unhang._guard import shown_workers
from unhang._patches import apply, table

# Gives a fork server its signals, as it takes no arguments but the names of modules to import.
SERVER_VARIABLE = "_UNHANG_STOP_SIGNALS"

_expected = 0


def show() -> None:
    """Puts the workers that start from now on into this process's status."""
    apply.wrap(table.PROCESS_START, _preparing)


def shield() -> None:
    """Covers the workers that start from now on, for the stop signals of that moment."""
    show()
    apply.wrap(table.TRACKER_SEND, _blocking)


def expect(signals: Iterable[int]) -> None:
    """Covers them for the signals of a guard that is still to be made too, until the next call."""
    global _expected
    _expected = sum(1 << (number - 1) for number in set(signals))
    shield()


@contextlib.contextmanager
def _blocked(signals: int) -> Iterator[None]:
    numbers = [bit + 1 for bit in range(signals.bit_length()) if signals >> bit & 1]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _blocking(send: Callable[..., None]) -> Callable[..., None]:
    """The first message starts the resource tracker, which ignores only SIGINT and SIGTERM."""

    @functools.wraps(send)
    def send_blocked(*args: Any, **kwargs: Any) -> None:
        with _blocked(_native.stop_signals() | _expected):
            send(*args, **kwargs)

    return send_blocked


def _is_loader_worker(process: Any) -> bool:
    loops = [patch for patch in table.WORKER_LOOPS if patch.module in sys.modules]
    target = getattr(process, "_target", None)
    return target is not None and any(target is apply.original(patch) for patch in loops)


def _preparing(real_start: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(real_start)
    def start(process: Any) -> None:
        if not _is_loader_worker(process):
            return real_start(process)
        signals, name = _native.stop_signals() | _expected, shown_workers.name_of(process)
        method = process._start_method or sys.modules["multiprocessing"].get_start_method()
        if signals and method == "forkserver":
            _start_fork_server(signals)
        process._target = functools.partial(_run_worker, os.getpid(), signals, process._target)
        with _blocked(signals):  # A new worker inherits this until it is in `_run_worker`.
            real_start(process)
        shown_workers.add(process, name)

    return start


def _start_fork_server(signals: int) -> None:
    """Workers end when their server does. One that is running already cannot be changed."""
    from multiprocessing import forkserver

    if (modules := apply.original(table.FORK_SERVER_PRELOAD)) is not None:
        forkserver.set_forkserver_preload([f"{__package__}.fork_server", *modules])
    os.environ[SERVER_VARIABLE] = str(signals)
    try:
        forkserver.ensure_running()
    finally:
        os.environ.pop(SERVER_VARIABLE, None)
        if modules is not None:
            forkserver.set_forkserver_preload(modules)


def _run_worker(
    rank: int, signals: int, loop: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    if signals:
        _ignore_stops(rank, signals)
    _answer()
    apply.wrap(table.WORKER_HANDLERS, functools.partial(_covering_again, rank, signals))
    loop(*args, **kwargs)


def _answer() -> None:
    with contextlib.suppress(Exhausted):  # Its rank then says that it gives no stacks.
        _native.child_answer(_run_worker.__name__)


def _covering_again(
    rank: int, signals: int, set_handlers: Callable[[], None]
) -> Callable[[], None]:
    def set_and_cover() -> None:
        with _blocked(signals):
            set_handlers()
            _native.child_ignore_signals(rank, signals)
        _answer()

    return set_and_cover


def _ignore_stops(rank: int, signals: int) -> None:
    """As a signal no longer ends this worker, it ends with its rank."""
    _native.child_ignore_signals(rank, signals)
    with contextlib.suppress(Exhausted):  # The loader has a slower watchdog of its own.
        _native.child_exit_with(rank)
