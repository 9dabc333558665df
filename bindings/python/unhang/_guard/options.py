"""Checks the guard's arguments, and turns them into what the C API takes."""

from __future__ import annotations

import builtins
import math
import numbers
import os
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Any, Protocol, runtime_checkable

from unhang import _arguments, _native

Hook = Callable[[], object]
Signal = int | str
Path = str | os.PathLike[str]

UNKNOWN = -1
_FOREVER = 2**63 - 1


@runtime_checkable
class Rendezvous(Protocol):
    """Carries one short ASCII card from each rank to the others."""

    def publish(self, card: str, /) -> object:
        """Stores this rank's card, over any that an earlier run left."""

    def lookup(self, rank: int, /) -> str | bytes | None:
        """That rank's card, or None if there is none yet. Called on another thread."""


class Default(float):
    """A default as the signature shows it. Unlike an argument, it gives way to a variable."""


class DefaultWord(str):
    """`Default`, for text."""


def milliseconds(name: str, seconds: float | None) -> int:
    if seconds is None or isinstance(seconds, Default):
        return 0
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}")
    if not seconds >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, or math.inf, not {seconds!r}")
    if seconds * 1000 >= _FOREVER:
        return _FOREVER
    return math.ceil(seconds * 1000) or _native.UNHANG_ZERO


def hook(name: str, function: Hook | None) -> Hook | None:
    if function is not None and not callable(function):
        raise TypeError(f"{name} must be a function that takes no arguments, not {function!r}")
    return function


def switch(name: str, value: bool | None) -> bool:
    if value is not None and not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def deadline_action(word: str | None) -> int:
    if word is None or isinstance(word, DefaultWord):
        return 0
    actions = {"exit": _native.UNHANG_ON_DEADLINE_EXIT, "report": _native.UNHANG_ON_DEADLINE_REPORT}
    problem = f'on_deadline must be "exit" or "report", not {word!r}'
    if not isinstance(word, str):
        raise TypeError(problem)
    if word.strip().lower() not in actions:
        raise ValueError(problem)
    return actions[word.strip().lower()]


def signal_numbers(signals: Iterable[Signal] | Signal | None) -> list[int]:
    """From numbers or names ("SIGTERM", "term"), one or several."""
    if signals is None:
        return []
    if isinstance(signals, str) or not isinstance(signals, Iterable):
        signals = [signals]
    found = set()
    for given in signals:
        if isinstance(given, str):
            name = "SIG" + given.strip().upper().removeprefix("SIG")
            number = int(signal.Signals.__members__.get(name, 0))
        else:
            number = _arguments.int32(given, "each of stop_signals")
        if number not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            raise ValueError(f"stop_signals: {given!r} is no signal that a program can catch")
        found.add(number)
    return sorted(found)


def rank_info(
    rank: int | None, world_size: int | None, local_rank: int | None
) -> tuple[int, int, int] | None:
    if rank is None and world_size is None and local_rank is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("give rank and world_size together, or neither to have them detected")
    rank, world_size = _arguments.int32(rank, "rank"), _arguments.int32(world_size, "world_size", 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, but it is {rank} of {world_size}")
    local = UNKNOWN if local_rank is None else _arguments.int32(local_rank, "local_rank")
    return rank, world_size, local


def path(name: str, value: Any, what: str = "a path") -> bytes | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be {what}, not {value!r}")
    encoded = os.fsencode(value)
    if not encoded or b"\0" in encoded:
        raise ValueError(f"{name} must be {what}, not {value!r}")
    return encoded


def port_range(ports: str | int | range | None) -> bytes | None:
    if isinstance(ports, range) and ports.step == 1:
        ports = f"{ports.start}-{ports.stop - 1}"
    elif type(ports) is int:
        ports = f"{ports}-{ports}"
    return path("ports", ports, 'a range such as "20000-20100"')


def meeting_place(rendezvous: Rendezvous | Path | None) -> tuple[Rendezvous | None, bytes | None]:
    """The callbacks, or else the directory."""
    if isinstance(rendezvous, Rendezvous):
        return rendezvous, None
    what = "a directory, or an object with publish(card) and lookup(rank)"
    return None, path("rendezvous", rendezvous, what)


def interactive() -> bool:
    """Is this a prompt or a notebook? The ranks that one starts are neither."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        return False
    return hasattr(sys, "ps1") or bool(sys.flags.inspect) or "__IPYTHON__" in vars(builtins)
