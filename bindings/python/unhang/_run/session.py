"""The guard of a process under `unhang run`, from before the script to after its atexit handlers.

It has no lifeline until the script makes a process group. A child process gets a guard of its own
only then, so that a data loader's workers never do.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from unhang import _exit, _native
from unhang._errors import Unavailable, describe
from unhang._guard import errors, output
from unhang._guard import guard as _guard
from unhang._guard.options import UNKNOWN
from unhang._patches import async_saves, saves
from unhang._run import children, departures, groups

_CLOSED = re.compile(r"gloo.*Connection (closed|reset) by peer")
_EXPLANATION_SECONDS = 2.0


class _RunGuard(_guard.Guard):
    _connect_later = True
    _needs_excepthook = False  # `watching` sees the error first

    def __init__(self) -> None:
        self.probe: Any = None
        self.world_size = 1
        self._probe = lambda: self.probe() if self.probe else (UNKNOWN, UNKNOWN)
        super().__init__(clean=groups.wait_for_destroy, abort=self._abort_groups)
        self._script = None  # `end` settles this guard, however the script has ended

    def _before_failure(self) -> None:
        async_saves.hold_exit_for_async_saves()

    def _abort_groups(self) -> None:
        if self.probe is not None:
            from unhang.torch._guard.guard import abort_groups

            abort_groups()

    def connect(self) -> None:
        import torch.distributed as dist

        from unhang.torch._guard import probe, store

        self.probe = self.probe or probe.Probe()
        self.world_size = dist.get_world_size()
        if (rendezvous := store.rendezvous()) is not None:
            self._handle.connect((dist.get_rank(), self.world_size, UNKNOWN), rendezvous)
        elif dist.get_backend() == "mpi" and not os.environ.get("UNHANG_RENDEZVOUS"):
            raise Unavailable("the MPI backend has no store; set UNHANG_RENDEZVOUS")


_current: _RunGuard | None = None


def _open_guard() -> _RunGuard | None:
    """None in a forked child, and once the guard has ended."""
    return _current if _current in _guard.open_guards() else None


def start() -> None:
    global _current
    prepare()
    _current = _RunGuard()


@functools.cache
def prepare() -> None:
    """Wraps what the script may come to use. It imports none of it."""
    _exit.after_jobs(end)
    saves.protect_saves()
    async_saves.track_async_saves()
    groups.follow(_on_group, _count)
    children.follow(prepare, end)
    departures.announce()


def _on_group() -> None:
    global _current
    if errors.failed_status() is not None and _open_guard() is None:
        return  # a group made while exiting must not disarm the deadline
    try:
        if _open_guard() is None and not children.may_guard():
            return
        _current = _open_guard() or _RunGuard()
        _current.connect()
    except _guard.PeerFailed:
        raise
    except (ValueError, OSError, RuntimeError) as error:
        print(f"unhang: this rank has no lifeline: {error}", file=sys.stderr)


def _count() -> None:
    if (guard := _open_guard()) and guard.probe is not None:
        guard.probe.count()


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """An error that leaves the block fails the job. Success is left to `end`."""
    try:
        yield
    except BaseException as error:
        if not errors.is_success(error):
            try:
                _wait_for_an_explanation(error)
            finally:
                _guard.fail_all(error)
        raise


def _wait_for_an_explanation(error: BaseException) -> None:
    """A rank that has run out of input destroys its group a moment before it has finished."""
    guard = _open_guard()
    if guard is None or guard.probe is None or not _CLOSED.search(describe(error)):
        return
    limit = time.monotonic() + _EXPLANATION_SECONDS
    while time.monotonic() < limit and errors.failed_status() is None:
        if any(map(_native.guard_rank_finished, range(guard.world_size))):
            return
        time.sleep(0.01)


def end() -> None:
    """After the script's threads and atexit handlers."""
    _guard.finish_all()
    status = errors.failed_status()
    if status is not None and groups.destroy_is_pending():
        # If that thread came back during the interpreter's shutdown, it would abort the process.
        output.exit_without_shutdown(status)
