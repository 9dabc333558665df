"""The guard of a process under `unhang run`, from before the script to after its atexit handlers.

It has no lifeline until the script makes a process group. A child process gets a guard of its own
only then, so that a data loader's workers never do.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from unhang import _exit, _native
from unhang._errors import PeerFailed, Unavailable
from unhang._guard import errors, output, workers
from unhang._guard import guard as _guard
from unhang._guard.options import UNKNOWN, Rendezvous
from unhang._patches import async_saves, checkpoints, saves, sends, table, waits
from unhang._patches.apply import wrap
from unhang._patches.saves import Function
from unhang._run import children, departures, groups, jax, mpi4py, startup


class _RunGuard(_guard.Guard):
    _connect_later = True

    def __init__(self) -> None:
        self.probe: Any = None
        self._probe = lambda wants: self.probe(wants) if self.probe else (UNKNOWN, [])
        self._engine_dump = self._dump
        self._needs_excepthook = not children.is_watched
        super().__init__(clean=groups.wait_for_destroy, abort=self._abort_groups)
        if children.is_watched:
            self._script = None  # `end` settles this guard, however the script has ended

    def _abort_groups(self) -> None:
        if self.probe is not None:
            from unhang.torch._guard.guard import abort_groups

            abort_groups()

    def _dump(self) -> None:
        if self.probe is not None:
            from unhang.torch._guard import dumps

            dumps.write()

    def connect(self) -> None:
        import torch.distributed as dist

        from unhang.torch._guard import dumps, probe, store

        self.probe = self.probe or probe.Probe()
        self.probe(False)  # which names the new group
        dumps.expect()
        if (rendezvous := store.rendezvous()) is not None:
            self._handle.connect((dist.get_rank(), dist.get_world_size(), UNKNOWN), rendezvous)
        elif dist.get_backend() == "mpi" and not os.environ.get("UNHANG_RENDEZVOUS"):
            raise Unavailable("the MPI backend has no store; set UNHANG_RENDEZVOUS")


_current: _RunGuard | None = None


def open_guard() -> _RunGuard | None:
    """None in a forked child, and once the guard has ended."""
    return _current if _current in _guard.open_guards() else None


def start(*, watched: bool = True) -> None:
    """Without `watched`, the script is running already, and its end is seen as by any guard."""
    children.is_watched |= watched
    prepare()
    enter()


def enter() -> _RunGuard:
    global _current
    _current = open_guard() or _RunGuard()
    return _current


def connect_to_running_engines() -> None:
    """For a guard that comes later than the engine."""
    if _has_group():
        _on_group()
    jax.connect(_on_ranks)
    mpi4py.connect(_on_mpi)


@functools.cache
def prepare() -> None:
    """Wraps what the script may come to use. It imports none of it."""
    _exit.after_jobs(end)
    saves.protect_saves()
    checkpoints.protect_checkpoints()
    async_saves.track_async_saves()
    groups.follow(_on_group)
    jax.follow(_on_ranks)
    mpi4py.follow(_on_mpi)
    children.follow(prepare, end)
    workers.show()
    departures.announce()
    sends.count_sends()
    waits.follow_waits()
    wrap(table.SIGNAL, _telling_the_guard)


def _on_group() -> None:
    _on_engine(_RunGuard.connect)


def _on_ranks(rank: int, world_size: int, rendezvous: Rendezvous) -> None:
    _on_engine(lambda guard: guard._handle.connect((rank, world_size, UNKNOWN), rendezvous))


def _on_mpi() -> None:
    # An engine that came first has connected the ranks, by its own numbers.
    if not (_has_group() or jax.is_running()):
        _on_engine(lambda _: _native.guard_process())


def _has_group() -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and dist.is_initialized()


def _on_engine(connect: Callable[[_RunGuard], None]) -> None:
    if errors.failed_status() is not None and open_guard() is None:
        return  # a group made while exiting must not disarm the deadline
    try:
        if open_guard() is None and not children.may_guard():
            return
        connect(enter())
    except PeerFailed:
        raise
    except (ValueError, OSError, RuntimeError) as error:
        print(f"unhang: this rank has no lifeline: {error}", file=sys.stderr)


def _telling_the_guard(set_handler: Function) -> Function:
    @functools.wraps(set_handler)
    def signal(*args: Any, **kwargs: Any) -> Any:
        previous = set_handler(*args, **kwargs)
        _native.guard_watch_signals()
        return previous

    return signal


def end() -> None:
    """After the script's threads and atexit handlers."""
    startup.wait_until_told()
    if children.is_watched:
        _guard.finish_all()
    if (status := errors.failed_status()) is None:
        return
    mpi4py.abort_at_exit(status)
    if groups.destroy_is_pending() or jax.is_running():
        # A thread of theirs that came back during Python's shutdown would abort the process.
        output.exit_without_shutdown(status)
