"""The guard for torch.distributed: destroys the groups on success, aborts them on failure."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from unhang import _native
from unhang._guard.guard import Guard, open_guards
from unhang._patches import async_saves

if dist.is_available():
    from unhang.torch._guard import counts, dumps, probe, store

_HOST = ("gloo", "mpi", "fake")


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _backends() -> list[Any]:
    """Of every group, in the order in which torch shuts them down."""
    names = dist.distributed_c10d._world.pg_names
    groups = sorted(names, key=names.__getitem__, reverse=True)
    return [backend for group in groups for backend in counts.backends_of(group)]


@contextlib.contextmanager
def destroying() -> Iterator[None]:
    """Gloo's destructor waits for pending work. Reached through a group, torch 2.6 runs it with the
    GIL held; reached through the backend, without. So the backends are the last to go."""
    with counts.groups_lock:
        counts.calls()
        backends = _backends()
        try:
            yield
        finally:
            del backends


def handing_over(destroy: Callable[[], object]) -> Callable[[], object]:
    """Has the thread that runs `destroy` free the backends, on a Python with no GIL.

    There an object is freed by the thread that made it, until another thread has dropped one of
    that thread's references, and a collection has merged the counts.
    """
    with counts.unless_destroying(patient=True) as is_free:
        first, last = (_backends(), _backends()) if is_free else ([], [])

    def run() -> None:
        try:
            destroy()
        finally:
            first.clear()
            gc.collect()
            last.clear()

    return run


def leave(group: Any) -> None:
    """Tells the job that this rank makes no more collectives on a group, or with None on any."""
    with counts.groups_lock:
        counts.remembered.clear()
        counts.calls()
        is_default = group is None or group is dist.group.WORLD
        is_group = isinstance(group, dist.ProcessGroup)
        for name in [None] if is_default else counts.names_of(group) if is_group else []:
            _native.guard_leave_group(name)


def abort_groups() -> None:
    """Aborts every group's GPU backend. Gloo's abort would block, so Gloo is left to the exit.

    The groups stay registered, so that a `finally` which destroys them raises nothing new.
    """
    if dist.is_available():
        dumps.write()  # first, as an abort ends what is pending
    if not has_group():
        return
    backends = [b for b in _backends() if hasattr(b, "abort") and b.name().lower() not in _HOST]
    with contextlib.ExitStack() as stack:
        # One NCCL group call round them all: aborted singly, communicators can wait for each other.
        if nccl := next((b for b in backends if hasattr(b, "_group_start")), None):
            nccl._group_start()
            stack.callback(nccl._group_end)
        for backend in reversed(backends):
            stack.callback(backend.abort)


class TorchGuard(Guard):
    """A guard on the default group that exists when it is made."""

    def __init__(self, *, destroy: bool, **options: Any) -> None:
        self._owned: weakref.ref[Any] | None = None
        self._engine_clean = self._destroy if destroy else None
        self._engine_abort = abort_groups
        if dist.is_available():
            self._probe = probe.Probe()
            self._engine_dump = dumps.write
            async_saves.track_async_saves()
        if has_group():
            dumps.expect()
            self._owned = weakref.ref(dist.group.WORLD) if destroy else None
            if options.get("rank") is None and options.get("world_size") is None:
                options.update(rank=dist.get_rank(), world_size=dist.get_world_size())
            if options.get("rendezvous") is None:
                options["rendezvous"] = store.rendezvous()
        super().__init__(**options)

    def _before_finish(self) -> None:
        # Not in `clean`: a save still makes collectives, so the rank has not finished until it has.
        async_saves.wait_for_async_saves()

    def _destroy(self) -> None:
        outer = [g for g in open_guards() if isinstance(g, TorchGuard) and g is not self]
        if has_group() and not any(g._owned and g._owned() is dist.group.WORLD for g in outer):
            with destroying():
                dist.destroy_process_group()


def guard(**options: Any) -> Guard:
    """`unhang.guard` for the default process group. Call it after `init_process_group`.

    The ranks find each other through the group's own store. On success the groups are destroyed,
    once any `async_save` is written and after a `clean` of your own; on failure they are aborted.
    With no group it guards this process alone.

    Args:
        **options: Those of `unhang.guard`.
    """
    return TorchGuard(destroy=True, **options)
