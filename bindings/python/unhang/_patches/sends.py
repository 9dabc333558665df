"""Counts sends and receives where Gloo has no flight recorder.

Its sequence number counts them too, so only without them is it the same on all of a group's ranks.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from typing import Any

from unhang._patches import table
from unhang._patches.apply import problem_with, wrap
from unhang._patches.imports import when_imported
from unhang._patches.saves import Function

_POINT_TO_POINT = (table.GROUP_SEND, table.GROUP_RECV, table.GROUP_RECV_ANY)

_is_counting = False
_lock = threading.Lock()
# None for a group whose count is not known.
_sends: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def sends_on(group: Any) -> int | None:
    return _sends.get(group, 0) if _is_counting else None


def _gloo(group: Any, device: Any = None) -> Any:
    """The group's backend for that device, by default the CPU, if it is Gloo."""
    torch = sys.modules["torch"]
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(device or torch.device("cpu"))
        return backend if backend.name() == "gloo" else None


def _named_after(original: Function, wrapper: Any) -> Any:
    # By the frame's name, pybind11 knows not to take this for a subclass's method and call it back.
    wrapper.__code__ = wrapper.__code__.replace(co_name=original.__name__)
    return functools.wraps(original)(wrapper)


def _counting(transfer: Function) -> Any:
    def counted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            work = transfer(self, *args, **kwargs)
        except BaseException:
            _sends[self] = None
            raise
        tensors = args[0] if args else kwargs["tensors"]
        if _gloo(self, tensors[0].device if tensors else None) is not None:
            with _lock:
                if (before := _sends.get(self, 0)) is not None:
                    _sends[self] = before + 1
        return work

    return _named_after(transfer, counted)


def _discounting(barrier: Function) -> Any:
    """A monitored barrier is made of sends and receives, and more of them on rank 0."""

    def counted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        backend, before = _gloo(self), _sends.get(self, 0)
        if backend is None or before is None:
            return barrier(self, *args, **kwargs)
        before -= backend._get_sequence_number_for_group()
        _sends[self] = None
        result = barrier(self, *args, **kwargs)
        _sends[self] = before + backend._get_sequence_number_for_group()
        return result

    return _named_after(barrier, counted)


def _start(c10d: Any) -> None:
    global _is_counting
    if hasattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace_json"):
        return
    _is_counting = not any(map(problem_with, (*_POINT_TO_POINT, table.GROUP_MONITORED_BARRIER)))
    for patch in _POINT_TO_POINT:
        wrap(patch, _counting)
    wrap(table.GROUP_MONITORED_BARRIER, _discounting)
    for group in c10d._world.pg_names:
        if (backend := _gloo(group)) is not None and backend._get_sequence_number_for_group():
            _sends[group] = None


@functools.cache
def count_sends() -> None:
    when_imported(table.GROUP_SEND.module, _start)
