"""Says goodbye before `os._exit(0)` or an exec, as a rank that goes without a word is lost."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from unhang._guard.guard import leave_all
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.saves import Function


class _SaysGoodbye:
    """No function, so that like the built-in one it takes no `self` when a class holds it."""

    __name__: str

    def __init__(self, is_success: Callable[..., bool], leave: Function) -> None:
        functools.update_wrapper(self, leave)
        self.__module__ = "os"  # where pickle will look for it
        self._is_success, self._leave = is_success, leave
        if leave in os.supports_fd:
            os.supports_fd.add(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_success = False
        with contextlib.suppress(Exception):  # the real one has its own words for a bad argument
            is_success = self._is_success(*args, **kwargs)
        if is_success:
            leave_all()
        return self._leave(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__


def _is_zero(status: Any) -> bool:
    return bool(status.__index__() == 0)


def _can_execute(path: Any, argv: Any, env: Any = None) -> bool:
    """execvp tries each folder of PATH in turn, and most of those calls fail."""
    return bool(argv[0]) and (
        isinstance(path, int) or (os.path.isfile(path) and os.access(path, os.X_OK))
    )


def announce() -> None:
    wrap(table.OS_EXIT, functools.partial(_SaysGoodbye, _is_zero))
    for patch in (table.OS_EXECV, table.OS_EXECVE):
        wrap(patch, functools.partial(_SaysGoodbye, _can_execute))
