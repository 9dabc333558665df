"""Counts Gloo's sends and receives, which its flight recorder lacks or soon drops.

Its sequence number counts them too, so only without them is it the same on all of a group's ranks.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from typing import Any, NamedTuple

from unhang import _native
from unhang._guard.options import UNKNOWN
from unhang._patches import table
from unhang._patches.apply import problem_with, wrap
from unhang._patches.imports import when_imported
from unhang._patches.saves import Function

# Each method's operation, and its name for the peer.
_POINT_TO_POINT = {
    table.GROUP_SEND: (_native.UNHANG_OP_SEND, "dstRank"),
    table.GROUP_RECV: (_native.UNHANG_OP_RECEIVE, "srcRank"),
    table.GROUP_RECV_ANY: (_native.UNHANG_OP_RECEIVE, None),
}


class Transfer(NamedTuple):
    operation: int
    peer: int
    tag: int
    number: int
    """Its place, from 1, among those with the same operation and peer."""


class _Ledger:
    def __init__(self) -> None:
        # What they have added to the sequence number. None once a call may have been missed.
        self.total: int | None = 0
        self.last: dict[tuple[int, int], Transfer] = {}
        self.works: weakref.WeakKeyDictionary[Any, Transfer] = weakref.WeakKeyDictionary()


_is_counting = False
_lock = threading.RLock()
_ledgers: weakref.WeakKeyDictionary[Any, _Ledger] = weakref.WeakKeyDictionary()


def _ledger(group: Any) -> _Ledger:
    return _ledgers.get(group) or _ledgers.setdefault(group, _Ledger())


def sends_on(group: Any) -> int | None:
    """Receives count too. None if it is not known."""
    return _ledger(group).total if _is_counting else None


def transfers_on(group: Any) -> dict[Transfer, Any]:
    """Each open one, with its `Work`, and the last of each kind and peer, with None if it ended."""
    with _lock:
        ledger = _ledger(group)
        found, works = dict.fromkeys(ledger.last.values()), list(ledger.works.items())
    return found | {transfer: work for work, transfer in works if not work.is_completed()}


def _gloo(group: Any, device: Any = None) -> Any:
    """The group's backend for that device, by default the CPU, if it is Gloo."""
    torch = sys.modules["torch"]
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device or torch.device("cpu"))
        return backend if backend.name() == "gloo" else None


def named_after(original: Function, wrapper: Any) -> Any:
    # By the frame's name, pybind11 knows not to take this for a subclass's method and call it back.
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return functools.wraps(original)(wrapper)


def _counting(operation: int, peer_name: str | None, transfer: Function) -> Any:
    parameters = ("tensors", peer_name, "tag") if peer_name else ("tensors", "tag")

    def note(group: Any, work: Any, given: dict[Any, Any]) -> None:
        if _gloo(group, given["tensors"][0].device) is None:
            return
        key = (operation, int(given[peer_name]) if peer_name else UNKNOWN)
        with _lock:
            ledger = _ledger(group)
            number = ledger.last[key].number + 1 if key in ledger.last else 1
            ledger.works[work] = ledger.last[key] = Transfer(*key, int(given["tag"]), number)
            if ledger.total is not None:
                ledger.total += 1

    def counted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_noted = False
        try:
            work = transfer(self, *args, **kwargs)
            with contextlib.suppress(Exception):
                note(self, work, dict(zip(parameters, args, strict=False), **kwargs))
                is_noted = True
            return work
        finally:
            if not is_noted:
                _ledger(self).total = None

    return named_after(transfer, counted)


def _discounting(barrier: Function) -> Any:
    """A monitored barrier is made of sends and receives, and more of them on rank 0."""

    def counted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        backend, ledger = _gloo(self), _ledger(self)
        if backend is None or ledger.total is None:
            return barrier(self, *args, **kwargs)
        before, ledger.total = ledger.total - backend._get_sequence_number_for_group(), None
        result = barrier(self, *args, **kwargs)
        ledger.total = before + backend._get_sequence_number_for_group()
        return result

    return named_after(barrier, counted)


def _start(c10d: Any) -> None:
    global _is_counting
    wrappers = {patch: functools.partial(_counting, *it) for patch, it in _POINT_TO_POINT.items()}
    if not hasattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace_json"):
        wrappers[table.GROUP_MONITORED_BARRIER] = functools.partial(_discounting)
    _is_counting = not any(map(problem_with, wrappers))
    for patch, wrapper in wrappers.items():
        wrap(patch, wrapper)
    for group in c10d._world.pg_names:
        if (backend := _gloo(group)) is not None and backend._get_sequence_number_for_group():
            _ledger(group).total = None


@functools.cache
def count_sends() -> None:
    when_imported(table.GROUP_SEND.module, _start)
