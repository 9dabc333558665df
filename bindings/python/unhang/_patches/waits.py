"""Puts a frame round `Work.wait`, which shows what a thread waits for, and notes who has waited.

The flight recorder says neither, and forgets a thread along with its entries.
"""

from __future__ import annotations

import contextlib
import threading
from types import CodeType, FrameType
from typing import Any, NamedTuple

from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.saves import Function, saving, this_thread
from unhang._patches.sends import named_after

_code: CodeType | None = None
# The system's name for each thread that has ever waited, by its `get_ident`.
threads: dict[int, str] = {}


class Wait(NamedTuple):
    work: Any
    has_limit: bool


def is_following() -> bool:
    return _code is not None


def wait_in(frame: FrameType) -> Wait | None:
    if frame.f_code is not _code:
        return None
    names = frame.f_locals
    # A timeout of zero is none.
    return Wait(names["self"], any((*names["args"], *names["kwargs"].values())))


def _thread_name() -> str:
    with contextlib.suppress(OSError), open("/proc/thread-self/comm", errors="replace") as file:
        return file.read().strip()
    return ""


def _showing(original: Function) -> Any:
    global _code
    get_ident = threading.get_ident

    def wait(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if get_ident() not in threads:
            threads[get_ident()] = _thread_name()
        if this_thread.collective is False:  # as `saves.giving_way`, with no frame above this one
            with saving(collective=True):
                return original(self, *args, **kwargs)
        return original(self, *args, **kwargs)

    wrapper = named_after(original, wait)
    _code = wrapper.__code__
    return wrapper


def follow_waits() -> None:
    wrap(table.WORK_WAIT, _showing)
