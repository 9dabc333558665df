"""Which of its calls the trainer is blocked in, from where its thread is.

A call is blocked with no doubt only if the thread cannot make another before that one ends.

| The thread is                            | Blocked in          | With no doubt         |
|------------------------------------------|---------------------|-----------------------|
| in `Work.wait`, for a send or a receive  | that one            | yes                   |
| in `Work.wait`, under a blocking call    | the group's last    | yes                   |
| in `torch.cuda.synchronize()`            | each group's oldest | yes                   |
| asleep in DDP's or autograd's C++        | the oldest open one | if that code made all |
| asleep in `wait_tensor`                  | the oldest open one | if there is no other  |
| in any other code that looks like a wait | the oldest open one | no                    |
| on one line, with a GPU's call open      | each group's oldest | no                    |
"""

from __future__ import annotations

import contextlib
import dis
import os
import threading
import time
import traceback
from types import FrameType
from typing import Any

import torch.distributed as dist

from unhang import _frames, _native
from unhang._patches import waits
from unhang.torch._guard import calls
from unhang.torch._guard.calls import TORCH, Made, Record
from unhang.torch._guard.recorder import uses_gpu

_C10D = os.path.join(TORCH, "distributed", "distributed_c10d.py")
_DDP = os.path.join(TORCH, "nn", "parallel", "distributed.py")
_AUTOGRAD = os.path.join(TORCH, "autograd", "graph.py")
_CUDA = os.path.join(TORCH, "cuda", "__init__.py")
_JOIN = os.path.join(TORCH, "distributed", "algorithms", "join.py")
# Their C++ waits for every collective that it starts.
_SYNCHRONOUS_CODE = (_AUTOGRAD, _DDP, os.path.join(TORCH, "distributed", "utils.py"))
_WAITING_CODE = (os.path.join(TORCH, "distributed"), os.path.join(TORCH, "autograd"), _DDP)
_DISPATCHER = (os.path.join(TORCH, "_ops.py"), os.path.join(TORCH, "_library"))
_COLLECTIVES = ("all_", "_all_", "barrier", "broadcast", "gather", "reduce", "_reduce_", "scatter")
_UNSURE = _native.UNHANG_DOUBT_NOT_WAITED_FOR


class Trainer:
    """The thread that makes it."""

    def __init__(self) -> None:
        self.ident = threading.get_ident()
        self._stat = f"/proc/self/task/{threading.get_native_id()}/stat"
        self._clock = time.pthread_getcpuclockid(self.ident)
        self._position: tuple[int, int, int] | None = None
        self._cpu = 0
        self.is_still = self._has_run = False

    def _frame(self) -> FrameType | None:
        is_other = threading.get_ident() != self.ident  # its own frame would make a cycle
        return _frames.innermost(self.ident) if is_other else None

    def _cpu_time(self) -> int:
        with contextlib.suppress(OSError):
            return time.clock_gettime_ns(self._clock)
        return 0

    def look(self, count: int) -> None:
        """Notes where it is, having made `count` calls, and whether it was there the last time."""
        frame = self._frame()
        position = None if frame is None else (count, id(frame.f_code), frame.f_lasti)
        self.is_still = position is not None and position == self._position
        cpu = self._cpu_time()
        self._has_run = self.is_still and cpu != self._cpu
        self._position, self._cpu = position, cpu

    def place(self, count: int) -> Place | None:
        """None if it has moved since `look`."""
        is_asleep = False
        with contextlib.suppress(OSError), open(self._stat, "rb") as file:
            is_asleep = file.read().rpartition(b")")[2].startswith(b" S")
        frame = self._frame()
        if frame is None or self._position != (count, id(frame.f_code), frame.f_lasti):
            return None
        is_asleep = is_asleep and not self._has_run and self._cpu_time() == self._cpu
        return Place(frame, is_asleep=is_asleep, is_still=self.is_still)


class Place:
    def __init__(self, frame: FrameType, *, is_asleep: bool, is_still: bool) -> None:
        self._stack = tuple((f.f_code.co_filename, line) for f, line in traceback.walk_stack(frame))
        self._wait = waits.wait_in(frame)
        self._frame = (self._wait and frame.f_back) or frame
        self._file = self._frame.f_code.co_filename
        self._is_asleep, self._is_still = is_asleep, is_still

    @property
    def is_joining(self) -> bool:
        """A rank that has joined makes whatever calls the others turn out to need."""
        return any(file == _JOIN for file, _ in self._stack)

    def mark_blocked(self, records: list[Record]) -> None:
        pending = [made for record in records for made in record.made if made.is_open]
        wait = self._wait
        if wait and (own := next((it for it in pending if it.work is wait.work), None)):
            self._block(own)
        elif (group := self._group_called()) is not None and (wait or self._is_still):
            self._in_collective([it for it in records if it.count.group is group])
        elif on_cpu := [it for it in pending if it.is_collective and not it.is_on_gpu]:
            self._on_cpu(on_cpu, records)
        elif self._is_asleep and self._file in _SYNCHRONOUS_CODE:
            self._without_recorder(records)
        states = {made.call.state for record in records for made in record.made}
        if _native.UNHANG_CALL_BLOCKED not in states:
            self._on_gpu(records)

    def _block(self, made: Made, doubts: int = 0) -> None:
        if self._wait and self._wait.has_limit:
            doubts |= _native.UNHANG_DOUBT_OWN_LIMIT
        call = made.call
        made.call = call._replace(
            state=_native.UNHANG_CALL_BLOCKED,
            doubts=call.doubts | doubts,
            site=call.site or calls.site_of(self._stack),
        )

    def _group_called(self) -> Any:
        """The group of the blocking collective that is the thread's innermost Python call."""
        code = self._frame.f_code
        if self._file != _C10D or not code.co_name.startswith(_COLLECTIVES):
            return None
        names = self._frame.f_locals
        if "group" not in names or names.get("async_op", True):
            return None
        return names["group"] or dist.group.WORLD

    def _in_collective(self, records: list[Record]) -> None:
        used = [record for record in records if record.count.entered]
        for record in used:
            made = record.collective(record.count.entered)
            if self._wait and len(used) == 1:
                made.call = calls.as_called(made, self._frame)
                self._block(made)
            elif made.is_open or (made.entry is None and len(used) == 1):
                self._block(made, _UNSURE)  # it may not have made this call yet

    def _on_cpu(self, on_cpu: list[Made], records: list[Record]) -> None:
        pending = [made for record in records for made in record.made if made.is_open]
        oldest = min(on_cpu, key=lambda made: made.entry.fields["record_id"] if made.entry else 0)
        if self._wait:  # nothing ties a `Work` to an entry, and it may be another engine's
            self._block(oldest, _UNSURE)
        elif self._is_asleep and self._is_in_wait_tensor():
            is_all_known = len(records) == len(dist.distributed_c10d._world.pg_names) and not any(
                entry.has_lost_older for record in records for entry in record.count.entries[:1]
            )
            self._block(oldest, 0 if is_all_known and len(pending) == 1 else _UNSURE)
        elif self._is_asleep and self._file in _SYNCHRONOUS_CODE:
            own = [it for it in on_cpu if it.entry and it.entry.stack == self._stack]
            groups = {it.entry.group for it in own if it.entry}
            # With a GPU, this thread also sleeps while autograd's own threads compute.
            is_alone = self._file != _AUTOGRAD or not uses_gpu()
            is_sure = is_alone and len(own) == len(pending) and len(groups) == 1
            self._block(own[0] if own else oldest, 0 if is_sure else _UNSURE)
        elif self._is_asleep and self._looks_like_a_wait():
            self._block(oldest, _UNSURE)

    def _without_recorder(self, records: list[Record]) -> None:
        """DDP's C++ is likely to be in the last collective, if it is clear on which group."""
        used = [record for record in records if record.count.entered]
        if self._file == _DDP:
            group = getattr(self._frame.f_locals.get("self"), "process_group", None)
            used = [record for record in used if record.count.group is group]
        if len(used) == 1 and not used[0].count.entries and used[0].has_gloo:
            self._block(used[0].collective(used[0].count.entered), _UNSURE)

    def _on_gpu(self, records: list[Record]) -> None:
        """A GPU's call returns once it is queued, and can hold up any later line."""
        is_sure = (
            self._file == _CUDA
            and self._frame.f_code.co_name == "synchronize"
            and self._frame.f_locals.get("device") is None
        )
        for record in records if is_sure or self._is_still else ():
            if queued := [made for made in record.made if made.is_open and made.is_on_gpu]:
                self._block(queued[0], 0 if is_sure else _UNSURE)

    def _is_in_wait_tensor(self) -> bool:
        """An operator has no frame of its own, so it is told by the line that called it."""
        frame = self._frame
        while frame.f_code.co_filename.startswith(_DISPATCHER) and frame.f_back:
            frame = frame.f_back
        return frame is not self._frame and bool(_names(frame) & {"wait_tensor", "wait_tensors"})

    def _looks_like_a_wait(self) -> bool:
        is_waiting_code = self._file != _C10D and self._file.startswith(_WAITING_CODE)
        return is_waiting_code or "wait" in _names(self._frame)


def _names(frame: FrameType) -> set[str]:
    """Those on its current line."""
    code = frame.f_code
    spans = [range(start, end) for start, end, line in code.co_lines() if line == frame.f_lineno]
    steps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    return {step.argval for step in steps if any(step.offset in span for span in spans)}
