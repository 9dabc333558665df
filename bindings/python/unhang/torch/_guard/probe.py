"""Tells the core this rank's counts, and the collective that the trainer is blocked on.

Whether that wait is in vain is for the core to say. One that is only queued is not awaited.
"""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from unhang._guard.options import Probed
from unhang.torch._guard import counts

_TORCH = os.path.dirname(torch.__file__)
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
_DDP = os.path.join(_TORCH, "nn", "parallel", "distributed.py")
_WAITING_CODE = (os.path.join(_TORCH, "distributed"), os.path.join(_TORCH, "autograd"), _DDP)
_COLLECTIVES = ("all_", "barrier", "broadcast", "gather", "reduce", "scatter")


def _group_called(frame: FrameType) -> Any:
    """The group of the blocking collective that is this thread's innermost Python call."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file == _C10D and function.startswith(_COLLECTIVES) and "group" in frame.f_code.co_varnames:
        names = frame.f_locals
        return None if names.get("async_op") else names.get("group") or dist.group.WORLD
    if file == _DDP and function in ("_distributed_broadcast_coalesced", "_pre_forward"):
        # _pre_forward agrees on the gradient buckets, once, in C++.
        return getattr(frame.f_locals.get("self"), "process_group", None)
    return None


def _may_wait_on_cpu(frame: FrameType) -> bool:
    # Torch has no hook on `Work.wait`, so the names in the caller's code are all there is to go by.
    code = frame.f_code
    if code.co_filename == _C10D:  # a send or a receive
        return False
    return code.co_filename.startswith(_WAITING_CODE) or "wait" in code.co_names


def _awaited(count: counts.Count, frame: FrameType) -> int:
    called = _group_called(frame)
    # A GPU's collective can hold up any line of code.
    pending = list(count.pending_on_gpu)
    if called is count.group or (called is None and _may_wait_on_cpu(frame)):
        pending += count.pending_on_cpu
    return min([count.entered, *pending]) if pending or called is count.group else 0


class Probe:
    """The `probe` hook, for the trainer on the thread that makes it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._calls = 0
        self._position: tuple[int, int, int] | None = None

    def __call__(self, wants_groups: bool) -> Probed:
        groups = {name: (entered, 0) for name, entered in counts.remembered.items()}
        with counts.unless_destroying(patient=wants_groups) as is_free:
            if is_free:
                self._calls = counts.calls()
                groups |= self._look(wants_groups)
        return self._calls, [(name, *found) for name, found in groups.items() if wants_groups]

    def _look(self, wants_groups: bool) -> dict[str, tuple[int, int]]:
        found = list(counts.exact()) if wants_groups else []
        frame = self._frame_if_still()  # last, so that it is no older than the counts
        return {each.name: (each.entered, _awaited(each, frame) if frame else 0) for each in found}

    def _frame_if_still(self) -> FrameType | None:
        """The trainer's frame, if it has not moved since the last probe."""
        is_other = threading.get_ident() != self._thread  # its own frame would make a cycle
        frame = sys._current_frames().get(self._thread) if is_other else None
        if frame is None:
            self._position = None
            return None
        before, self._position = self._position, (counts.calls(), id(frame.f_code), frame.f_lasti)
        return frame if self._position == before else None
