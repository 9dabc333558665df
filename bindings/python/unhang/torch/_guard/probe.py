"""Tells the core how many collectives this rank has started, and whether it waits in vain.

Counts prove nothing, as they include sends and receives. A rank is only said to wait for a finished
one when it is seen in a collective that cannot end without that rank.
"""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from unhang import _native
from unhang._guard.options import UNKNOWN

_TORCH = os.path.dirname(torch.__file__)
_C10D = os.path.join(_TORCH, "distributed", "distributed_c10d.py")
_DDP = os.path.join(_TORCH, "nn", "parallel", "distributed.py")
_WAITING_CODE = (os.path.join(_TORCH, "distributed"), os.path.join(_TORCH, "autograd"), _DDP)

# With no underscores, since the flight recorder and Python spell them differently.
# No member can leave one of these before all have entered it:
_MUTUAL = ("allreduce", "allgather", "reducescatter", "alltoall", "barrier", "monitoredbarrier")
# A member may have done its part of one of these, and finished, while a third is merely slow:
_FROM_ROOT = ("broadcast", "scatter")
_TO_ROOT = ("reduce", "gather")

# Held while a group is destroyed, so that the probe never has the last reference to one.
groups_lock = threading.RLock()
os.register_at_fork(after_in_child=groups_lock._at_fork_reinit)  # type: ignore[attr-defined]


class _Wait(NamedTuple):
    operation: str
    members: list[int]
    source: int | None = None
    in_ddp: bool = False

    def in_vain_for(self) -> int | None:
        operation = self.operation.replace("_", "")
        others = [rank for rank in self.members if rank != dist.get_rank()]
        finished = [rank for rank in others if _native.guard_rank_finished(rank)]
        if not finished or not operation.startswith(_MUTUAL + _FROM_ROOT + _TO_ROOT):
            return None
        if operation.startswith(_FROM_ROOT) and self.source in finished:
            return self.source
        proven = operation.startswith(_MUTUAL) or self.in_ddp or finished == others
        return finished[0] if proven else None


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_names)


def _members(group: Any) -> list[int]:
    group = dist.group.WORLD if group is None else group
    return list(dist.distributed_c10d._world.pg_group_ranks.get(group, ()))


def _wait_in(frame: FrameType) -> _Wait | None:
    """The blocking collective that is this thread's innermost Python call."""
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if file == _C10D and "group" in frame.f_code.co_varnames:
        names = frame.f_locals
        members = _members(names.get("group"))
        root = getattr(names.get("opts"), "rootRank", UNKNOWN)
        return _Wait(function, members, members[root] if 0 <= root < len(members) else None)
    if file == _DDP and function in ("_distributed_broadcast_coalesced", "_pre_forward"):
        # _pre_forward agrees on the gradient buckets, once, in C++.
        group = getattr(frame.f_locals.get("self"), "process_group", None)
        return _Wait("broadcast", _members(group), in_ddp=True)
    return None


def _recorded_waits(frame: FrameType) -> Iterator[_Wait]:
    """The collectives that the flight recorder shows as pending, where torch has one."""
    code = frame.f_code
    # Only a GPU's collective can hold up any line of code.
    may_wait_on_cpu = code.co_filename.startswith(_WAITING_CODE) or "wait" in code.co_names
    dumps = ["_dump_nccl_trace_json", *(["_dump_fr_trace_json"] if may_wait_on_cpu else [])]
    members = {group.group_name: _members(group) for group in _groups()}
    for name in dumps:
        if dump := getattr(torch._C._distributed_c10d, name, None):
            for entry in json.loads(dump(True, True)).get("entries", ()):
                if not entry["is_p2p"] and not entry["retired"]:
                    operation = entry["profiling_name"].partition(":")[2]
                    yield _Wait(operation, members.get(entry["process_group"][0], []))


class Probe:
    """The `probe` hook: gives the count of collectives, and a finished rank that it waits for."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._counts: dict[int, int] = {}
        self._of_destroyed_groups = 0
        self._position: tuple[int, int, int] | None = None

    def __call__(self) -> tuple[int, int]:
        waiting_for = UNKNOWN
        if groups_lock.acquire(blocking=False):
            try:
                self.count()
                if dist.is_initialized() and threading.get_ident() != self._thread:
                    waiting_for = self._waiting_for()
            finally:
                groups_lock.release()
        return self._total(), waiting_for

    def count(self) -> None:
        """The total never goes down, even when groups are destroyed and made anew."""
        counts = {id(group): _sequence_number(group) for group in _groups()}
        for group, before in self._counts.items():
            if counts.get(group, -1) < before:
                self._of_destroyed_groups += before
        self._counts = counts

    def _total(self) -> int:
        return self._of_destroyed_groups + sum(self._counts.values())

    def _waiting_for(self) -> int:
        frame = sys._current_frames().get(self._thread)
        before = self._position
        self._position = (self._total(), id(frame.f_code), frame.f_lasti) if frame else None
        if frame is None or self._position != before:
            return UNKNOWN
        if not any(map(_native.guard_rank_finished, range(dist.get_world_size()))):
            return UNKNOWN
        seen = _wait_in(frame)
        for wait in [*([seen] if seen else []), *_recorded_waits(frame)]:
            if (rank := wait.in_vain_for()) is not None:
                return rank
        return UNKNOWN


def _sequence_number(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # this backend does not count
        return 0
