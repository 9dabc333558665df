"""Tells the core this rank's groups and calls, with every doubt. It concludes nothing."""

from __future__ import annotations

import array

import torch.distributed as dist

from unhang import _native
from unhang._guard.probed import Group, Probed
from unhang._patches import waits
from unhang.torch._guard import counts
from unhang.torch._guard.calls import Record
from unhang.torch._guard.trainer import Trainer

_MOST_CALLS = 256
# These threads run a backward pass while their caller waits.
_AUTOGRAD_THREADS = "pt_autograd"


class Probe:
    """The `probe` hook, for the trainer on the thread that makes it."""

    def __init__(self) -> None:
        self._trainer = Trainer()
        self._calls = 0
        self._threads: dict[str, str] = {}

    def __call__(self, wants_groups: bool) -> Probed:
        groups = {name: Group(name, entered) for name, entered in counts.remembered.items()}
        with counts.unless_destroying(patient=wants_groups) as is_free:
            if is_free:
                self._calls = counts.calls()
                self._trainer.look(self._calls)
                if wants_groups:
                    groups |= {group.name: group for group in self._groups()}
        return self._calls, list(groups.values()) if wants_groups else []

    def _groups(self) -> list[Group]:
        records = [Record(count) for count in counts.exact()]
        place = self._trainer.place(counts.calls())  # last, so that it is no older than the records
        doubts = 0
        if place is not None:
            place.mark_blocked(records)
        if not waits.is_following() or (place is not None and place.is_joining):
            doubts |= _native.UNHANG_DOUBT_INCOMPLETE
        if self._has_other_threads(records):
            doubts |= _native.UNHANG_DOUBT_OTHER_THREAD
        return [_listed(record, doubts) for record in records]

    def _has_other_threads(self, records: list[Record]) -> bool:
        for record in records:
            for entry in record.count.entries:
                if thread := entry.fields.get("thread_id"):
                    self._threads[thread] = entry.fields.get("thread_name", "")
        self._threads |= {str(ident): name for ident, name in waits.threads.copy().items()}
        return any(
            ident != str(self._trainer.ident) and not name.startswith(_AUTOGRAD_THREADS)
            for ident, name in self._threads.items()
        )


def _listed(record: Record, doubts: int) -> Group:
    count = record.count
    made = sorted(record.made, key=lambda each: -each.call.state)
    if len(made) > _MOST_CALLS:
        doubts |= _native.UNHANG_DOUBT_INCOMPLETE | _native.UNHANG_DOUBT_UNCOUNTED
    awaited = (
        each.call.number
        for each in made
        if each.is_collective and each.call.state == _native.UNHANG_CALL_BLOCKED
    )
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(count.group, {})
    return Group(
        count.name,
        count.entered,
        awaited=next(awaited, 0),
        members=array.array("i", sorted(ranks, key=ranks.__getitem__)).tobytes(),
        rank=count.group.rank(),
        doubts=record.doubts | doubts,
        calls=tuple(each.call for each in made[:_MOST_CALLS]),
    )
