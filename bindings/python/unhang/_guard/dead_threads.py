"""Tells the core of each thread that dies of an exception. The program's own hook always runs."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any

from unhang import _native
from unhang._arguments import encoded
from unhang._errors import describe
from unhang._patches import table
from unhang._patches.apply import wrap


def follow() -> None:
    wrap(table.THREAD_EXCEPTHOOK, _noting)


def _noting(hook: Callable[[Any], object]) -> Callable[[Any], object]:
    def excepthook(death: threading.ExceptHookArgs, /) -> object:
        with contextlib.suppress(Exception):
            _note(death)
        return hook(death)

    return excepthook


def _note(death: threading.ExceptHookArgs) -> None:
    if death.exc_value is None or isinstance(death.exc_value, SystemExit):
        return
    place = ""
    for frame, line in traceback.walk_tb(death.exc_traceback):
        place = f"{os.path.basename(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"
    name = (death.thread or threading.current_thread()).name
    summary = describe(death.exc_value).partition("\n")[0]
    _native.guard_thread_died(encoded(name), encoded(summary), encoded(place))
