"""Says goodbye before `os._exit(0)` or an exec, as a rank that goes without a word is lost.

Neither runs an exit handler, so the errors that nobody has collected are printed too.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from unhang import _native
from unhang._guard.guard import leave_all
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.saves import Function


class _SaysGoodbye:
    """No function, so that like the built-in one it takes no `self` when a class holds it."""

    __name__: str

    def __init__(self, status_of: Callable[..., int | None], leave: Function) -> None:
        functools.update_wrapper(self, leave)
        self.__module__ = "os"  # where pickle will look for it
        self._status_of, self._leave = status_of, leave
        if leave in os.supports_fd:
            os.supports_fd.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        status = None
        with contextlib.suppress(Exception):  # the real one has its own words for a bad argument
            status = self._status_of(*args, **kwargs)
        if status is not None:
            _native.print_uncollected()
        if status == 0:
            leave_all()
        return self._leave(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def _status_of_exit(status: Any) -> int:
    return int(status.__index__())


def _status_of_exec(path: Any, argv: Any, env: Any = None) -> int | None:
    """None if it will return: execvp tries each folder of PATH in turn, and most calls fail."""
    can_execute = isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))
    return 0 if argv[0] and can_execute else None


def announce() -> None:
    wrap(table.OS_EXIT, functools.partial(_SaysGoodbye, _status_of_exit))
    for patch in (table.OS_EXECV, table.OS_EXECVE):
        wrap(patch, functools.partial(_SaysGoodbye, _status_of_exec))
