"""Turns one group's entries and transfers into calls, none of them blocked yet.

A call has a size or a type only where c10d requires it to be equal on all members.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
import sysconfig
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from unhang import _native
from unhang._arguments import encoded
from unhang._guard.options import UNKNOWN
from unhang._guard.probed import Call
from unhang._patches import sends
from unhang.torch._guard.counts import Count
from unhang.torch._guard.recorder import Entry, Stack

TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (TORCH, os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep, "<")
_LIBRARIES = (*_PLUMBING, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

_RECENT = 8
_INPUT, _OUTPUT = "input", "output"
# By how the name starts, without its underscores: the operation, the tensors whose total size is
# equal, and whether their type is. The first that fits counts.
_OPERATIONS = (
    ("allreducebarrier", _native.UNHANG_OP_BARRIER, None, False),
    ("barrier", _native.UNHANG_OP_BARRIER, None, False),
    ("allreduce", _native.UNHANG_OP_ALL_REDUCE, _INPUT, True),
    ("reducescatter", _native.UNHANG_OP_REDUCE_SCATTER, _INPUT, True),
    ("reduceoop", _native.UNHANG_OP_OTHER, None, False),
    ("broadcastoop", _native.UNHANG_OP_OTHER, None, False),
    ("reduce", _native.UNHANG_OP_REDUCE, _INPUT, True),
    ("broadcast", _native.UNHANG_OP_BROADCAST, _INPUT, False),
    ("allgather", _native.UNHANG_OP_ALL_GATHER, _OUTPUT, False),
    ("gather", _native.UNHANG_OP_GATHER, _INPUT, False),
    ("scatter", _native.UNHANG_OP_SCATTER, _OUTPUT, False),
    ("alltoall", _native.UNHANG_OP_ALL_TO_ALL, None, False),
    ("", _native.UNHANG_OP_OTHER, None, False),
)
# By the recorder's names, in lower case.
_TYPES = {name.lower(): it for name, it in vars(torch).items() if isinstance(it, torch.dtype)}
_TYPES |= {"byte": torch.uint8, "char": torch.int8}
_TRANSFER = re.compile(r"\w+:(send|recv) \d+(?:->|<-)(\d+)")


@dataclasses.dataclass(eq=False)
class Made:
    """A call, and what tells whether the trainer waits for it."""

    call: Call
    entry: Entry | None = None
    work: Any = None

    @property
    def is_open(self) -> bool:
        return self.call.state != _native.UNHANG_CALL_DONE

    @property
    def is_collective(self) -> bool:
        return self.call.operation not in (_native.UNHANG_OP_SEND, _native.UNHANG_OP_RECEIVE)

    @property
    def is_on_gpu(self) -> bool:
        return self.entry is not None and self.entry.is_on_gpu


class Record:
    def __init__(self, count: Count) -> None:
        self.count = count
        self.doubts = 0
        self.has_gloo = any(backend.name() == "gloo" for backend in count.backends)
        self.made = [*_collectives(count), *self._transfers()]
        if _is_timeout_short(count):
            self.doubts |= _native.UNHANG_DOUBT_SHORT_TIMEOUT
        # Members may take turns between a group's backends differently, and so differ in numbers.
        if len({entry.is_on_gpu for entry in count.entries}) > 1:
            self.doubts |= _native.UNHANG_DOUBT_INCOMPLETE

    def collective(self, number: int) -> Made:
        """It is added, with no name, if nothing is recorded of it."""
        found = (it for it in self.made if it.is_collective and it.call.number == number)
        if (made := next(found, None)) is None:
            made = Made(Call(_native.UNHANG_OP_OTHER, number, _native.UNHANG_CALL_DONE))
            self.made.append(made)
        return made

    def _transfers(self) -> list[Made]:
        group, entries = self.count.group, self.count.entries
        recorded = [entry for entry in entries if entry.is_transfer and entry.is_open]
        if not self.has_gloo:
            made, total = [], None
        else:
            made = [
                Made(Call(it.operation, it.number, _state(work), it.peer, it.tag), work=work)
                for it, work in sends.transfers_on(group).items()
            ]
            total = sends.sends_on(group)
        counted = max((entry.transfers for entry in entries), default=0)
        if total is None or counted not in (0, total):
            self.doubts |= _native.UNHANG_DOUBT_UNCOUNTED
        for entry in recorded:
            if entry.is_on_gpu and (parts := _TRANSFER.match(entry.fields["profiling_name"])):
                kind = _native.UNHANG_OP_SEND if parts[1] == "send" else _native.UNHANG_OP_RECEIVE
                call = Call(kind, 0, _state(True), int(parts[2]), site=site_of(entry.stack))
                made.append(Made(call, entry))
        if len(recorded) > sum(each.is_open for each in made):
            self.doubts |= _native.UNHANG_DOUBT_INCOMPLETE
        return made


def site_of(stack: Stack) -> bytes:
    """The program's innermost line, or else the innermost that is not torch's."""
    for hidden in (_LIBRARIES, _PLUMBING):
        for file, line in stack:
            if not file.startswith(hidden):
                return encoded(f"{os.path.basename(file)}:{line}")
    return b""


def _state(is_open: object) -> int:
    return _native.UNHANG_CALL_PENDING if is_open else _native.UNHANG_CALL_DONE


def _collectives(count: Count) -> list[Made]:
    by_number: dict[int, list[Entry]] = {}
    for entry in count.entries:
        is_wanted = entry.is_open or entry.collectives > count.entered - _RECENT
        if is_wanted and not entry.is_transfer and 1 <= entry.collectives <= count.entered:
            by_number.setdefault(entry.collectives, []).append(entry)
    made = []
    for number, entries in by_number.items():
        entry = max(entries, key=lambda each: each.is_open)
        # Several with one number are a batch.
        name = entry.fields["profiling_name"].partition(":")[2] if len(entries) == 1 else ""
        call = _described(name, number, entry.fields)._replace(site=site_of(entry.stack))
        if entry.is_open:
            doubts = call.doubts | _hidden_limit(call, entry.stack)
            call = call._replace(state=_state(True), doubts=doubts)
        made.append(Made(call, entry))
    return made


def _hidden_limit(call: Call, stack: Stack) -> int:
    """No recorder shows a call's own timeout. `dist.barrier` and a group's methods can take one."""
    if not stack:
        return _native.UNHANG_DOUBT_INCOMPLETE
    may_have = call.operation == _native.UNHANG_OP_BARRIER or not stack[0][0].startswith(TORCH)
    return _native.UNHANG_DOUBT_OWN_LIMIT if may_have else 0


def _described(name: str, number: int, fields: dict[str, Any]) -> Call:
    plain = name.replace("_", "")
    _, operation, side, is_typed = next(row for row in _OPERATIONS if plain.startswith(row[0]))
    call = Call(operation, number, _native.UNHANG_CALL_DONE)
    shapes, names = fields.get(f"{side}_sizes", []), fields.get(f"{side}_dtypes", [])
    lengths = list(map(math.prod, shapes))
    # Members that exchange nothing need not wait for each other.
    if operation == _native.UNHANG_OP_ALL_TO_ALL or 0 in lengths:
        return call._replace(doubts=_native.UNHANG_DOUBT_MAY_NOT_WAIT)
    types = {_TYPES.get(name.lower()) for name in names}
    if "coalesced" in name or len(types) != 1 or (kind := types.pop()) is None:
        return call
    datatype = str(kind).removeprefix("torch.") if is_typed else ""
    return call._replace(size=sum(lengths) * kind.itemsize, datatype=datatype)


def as_called(made: Made, frame: FrameType) -> Call:
    """The call, with what is known from the frame of the c10d function that is making it."""
    names, call = frame.f_locals, made.call
    if made.entry is None:
        fields = {}
        if isinstance(tensor := names.get("tensor"), torch.Tensor):
            kind = str(tensor.dtype).removeprefix("torch.")
            fields = {"input_sizes": [tensor.shape], "input_dtypes": [kind]}
        call = _described(frame.f_code.co_name, call.number, fields)
        if not call.size and call.operation != _native.UNHANG_OP_BARRIER:  # it may be empty
            call = call._replace(doubts=_native.UNHANG_DOUBT_MAY_NOT_WAIT)
    doubts = call.doubts & _native.UNHANG_DOUBT_MAY_NOT_WAIT
    if names.get("timeout") is not None:
        doubts |= _native.UNHANG_DOUBT_OWN_LIMIT
    return call._replace(peer=getattr(names.get("opts"), "rootRank", UNKNOWN), doubts=doubts)


def _is_timeout_short(count: Count) -> bool:
    """A backend that does not give its timeout counts as having a short one."""
    defaults: Any = dist.constants
    for backend in count.backends:
        nccl = "nccl" in backend.name() and defaults.default_pg_nccl_timeout
        default = (nccl or defaults.default_pg_timeout).total_seconds()
        limits = [
            entry.fields["timeout_ms"] / 1000
            for entry in count.entries
            if entry.is_open and entry.is_on_gpu == ("ccl" in backend.name())
        ]
        with contextlib.suppress(AttributeError, RuntimeError, TypeError):
            limits.append(backend.options._timeout.total_seconds())
        if min(limits, default=0) < default:
            return True
    return False
