"""How many collectives this rank has entered on each group, and what is recorded of them.

A count is given only where it is the same on every member that made the same calls.

| Backend             | Entered                                      | Entries                |
|---------------------|----------------------------------------------|------------------------|
| NCCL, the older one | its sequence number                          | its own recorder       |
| Gloo before 2.8     | its sequence number, less sends and receives | none                   |
| any other           | the flight recorder's last entry             | the flight recorder    |
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C import _distributed_c10d as native

from unhang._patches.sends import sends_on
from unhang.torch._guard import recorder

Entries = list[recorder.Entry]
# The entries of a backend's recorder, by its name, or None for the older NCCL's.
Recorders = Callable[[str | None], Entries]

_PATIENCE_SECONDS = 0.5

# Held while a group is destroyed, so that the probe never has the last reference to one.
groups_lock = threading.RLock()
os.register_at_fork(after_in_child=groups_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Count(NamedTuple):
    group: Any
    name: str
    entered: int
    backends: list[Any]
    entries: Entries


class _Seen:
    def __init__(self, name: str) -> None:
        self.name = name
        self.calls = 0


_seen: weakref.WeakKeyDictionary[Any, _Seen] = weakref.WeakKeyDictionary()
_uses_of_name: collections.Counter[str] = collections.Counter()
_calls = 0
# What had been entered on the groups that were last destroyed with an error in flight.
remembered: dict[str, int] = {}


def _world() -> Any:
    return dist.distributed_c10d._world


@contextlib.contextmanager
def unless_destroying(*, patient: bool) -> Iterator[bool]:
    """Whether the groups may be looked at. Patience outlasts another look, but not a destroy."""
    is_free = groups_lock.acquire(timeout=_PATIENCE_SECONDS if patient else 0)
    try:
        yield is_free
    finally:
        if is_free:
            groups_lock.release()


def backends_of(group: Any) -> list[Any]:
    found = [group._get_backend(device) for device in group._device_types]
    return list({id(backend): backend for backend in found}.values())


def calls() -> int:
    """Sends and receives may count too. It never goes down, even when groups are made anew."""
    global _calls
    for group in list(_world().pg_names):
        if group not in _seen:
            _seen[group] = _Seen(_new_name(group))
        seen, now = _seen[group], _sequence_number(group) or 0
        _calls += max(0, now - seen.calls)
        seen.calls = now
    return _calls


def _new_name(group: Any) -> str:
    """Torch uses a name again after a destroy, and may give one name to each part of a split."""
    world = _world()
    default, name = _seen.get(world.default_pg or group), world.pg_names[group]
    place = (default and default.name, name, list(world.pg_group_ranks.get(group, ())))
    digest = hashlib.blake2s(repr(place).encode(), digest_size=8).hexdigest()
    _uses_of_name[digest] += 1
    return f"{name[:16]}#{digest}.{_uses_of_name[digest]}"


def _sequence_number(counter: Any) -> int | None:
    try:
        return int(counter._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # this backend does not count
        return None


def names_of(group: Any) -> list[str]:
    """Every name under which `exact` may list this group."""
    return [_seen[group].name + suffix for suffix in ("", "/nccl")] if group in _seen else []


def exact() -> Iterator[Count]:
    """Slow, as it reads the recorders. Call `calls` first."""
    recorders = functools.cache(recorder.read)
    for group in list(_world().pg_names):
        if not (names := names_of(group)):
            continue
        others = []
        for backend in backends_of(group):
            if (source := recorder.source_of(backend)) is not None:
                others.append(backend)
            elif (entered := _sequence_number(backend)) is not None:
                yield Count(group, names[1], entered, [backend], _of(group, recorders(source)))
        count = _recorded if recorder.RECORDS_GLOO else _unrecorded
        if others and (found := count(group, others, recorders)) is not None:
            yield Count(group, names[0], found[0], others, found[1])


def remember(group: Any) -> None:
    """An engine's error reaches the core only after the `finally` that destroys its group."""
    with contextlib.suppress(Exception), unless_destroying(patient=True) as is_free:
        if is_free:
            calls()
            remembered.clear()
            is_default = group is None or group is dist.group.WORLD
            ending = (count for count in exact() if is_default or count.group is group)
            remembered.update((count.name, count.entered) for count in ending)


def _recorded(group: Any, backends: list[Any], recorders: Recorders) -> tuple[int, Entries] | None:
    """A group's backends may number their calls together, so they have one count."""
    entries: Entries = []
    for backend in backends:
        if (number := _sequence_number(backend)) == 0:
            continue
        found = _of(group, recorders(backend.name()))
        if not found and (number is None or number != sends_on(group)):
            return None  # the recorder is off, or has dropped them
        entries += found
    return max((entry.collectives for entry in entries), default=0), entries


def _unrecorded(
    group: Any, backends: list[Any], recorders: Recorders
) -> tuple[int, Entries] | None:
    if [type(backend) for backend in backends] != [getattr(native, "ProcessGroupGloo", None)]:
        return None
    sends, number = sends_on(group), _sequence_number(backends[0])
    return None if sends is None or number is None else (number - sends, [])


def _of(group: Any, entries: Entries) -> Entries:
    """Those of a destroyed group that had the same name are left out."""
    name = _world().pg_names[group]
    named = [entry for entry in entries if entry.group == name]
    return [entry for entry in named if entry.group_id == named[-1].group_id]
