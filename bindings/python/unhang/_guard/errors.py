"""How an exception is described to the job. A traceback is printed only once."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from unhang import _native
from unhang._errors import describe
from unhang._guard.options import interactive
from unhang._guard.output import ExitAfterAtexit

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]

# The core knows Gloo's and NCCL's wording. A DistBackendError may well be this rank's own fault.
_ENGINE_ERRORS = {"DistNetworkError", "DistStoreError"}
# Hooks that add nothing to the traceback that the guard has printed.
_PLAIN_HOOK_MODULES = {"sys", "apport_python_hook", "exceptiongroup._formatting"}
_LAUNCHER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_run", "")


def failed_status() -> int | None:
    """What this rank should exit with, or None if the job has not failed."""
    return _native.guard_failed_status()


def is_success(error: BaseException | None) -> bool:
    return error is None or _native.exit_status(error) == 0


def reason(error: BaseException) -> BaseException:
    """The error behind an `except: sys.exit(1)`, which says more than the exit does."""
    if isinstance(error, SystemExit) and isinstance(error.code, int) and error.__context__:
        return error.__context__
    return error


def _is_a(error: BaseException, *names: str) -> bool:
    """By name, for classes whose packages may not be loaded."""
    return any(kind.__name__ in names for kind in type(error).__mro__)


def _leaves(error: Any) -> list[BaseException]:
    if not _is_a(error, "BaseExceptionGroup"):
        return [error]
    return [leaf for each in error.exceptions for leaf in _leaves(each)]


def message(error: BaseException) -> str:
    """What the other ranks hear. A group's own text says only that there were errors."""
    leaves = _leaves(error)
    if leaves[0] is error:
        return describe(error) + _complaint(error)
    return f"{'; '.join(dict.fromkeys(map(describe, leaves)))} (in {describe(error)})"


def _complaint(error: BaseException) -> str:
    """argparse prints what is wrong, and raises only its exit status."""
    for frame, _ in traceback.walk_tb(error.__traceback__ if type(error) is SystemExit else None):
        if frame.f_globals.get("__name__") == "argparse" and frame.f_code.co_name == "error":
            return f" ({frame.f_locals.get('message')})"
    return ""


def from_engine(error: BaseException) -> bool:
    return all(_is_a(leaf, *_ENGINE_ERRORS) for leaf in _leaves(error))


def full_traceback(error: BaseException) -> str | None:
    """What Python would print, had the error already left the script."""
    if isinstance(error, SystemExit):
        return None
    try:
        report = traceback.TracebackException.from_exception(error)
        caller = error.__traceback__.tb_frame.f_back if error.__traceback__ else None
        frames = [*(traceback.extract_stack(caller) if caller else []), *report.stack]
        ours = [i for i, frame in enumerate(frames) if frame.filename == _LAUNCHER + "script.py"]
        report.stack[:] = frames[max(ours, default=-1) + 1 :]
        return "".join(report.format())
    except Exception:  # out of memory or of stack: the message alone must still get out
        return None


def _only_prints(hook: object) -> bool:
    while getattr(hook, "__name__", "") == "_distributed_excepthook":
        function: Any = hook
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        hook = cells["old_hook"].cell_contents if "old_hook" in cells else None
    if isinstance(hook, Uncaught):
        return _only_prints(hook.previous)
    return getattr(hook, "__module__", None) in _PLAIN_HOOK_MODULES


# Not the error itself: its frames may hold the memory that a retry needs.
_printed: tuple[int, str] | None = None


def mark_printed(error: BaseException) -> None:
    global _printed
    _printed = (id(error), describe(error))


def _ends_with_status_1(error: BaseException) -> bool:
    trace = error.__traceback__
    left_script = trace is not None and trace.tb_frame.f_back is None
    return left_script and not isinstance(error, KeyboardInterrupt) and not interactive()


class Uncaught(functools.partial[object]):
    """A `sys.excepthook` that first fails `guards`, in C. The program's own hook always runs."""

    previous: ExceptHook

    @classmethod
    def install(cls, guards: object) -> None:
        if not isinstance(sys.excepthook, cls):
            then = functools.partial(_report_uncaught, sys.excepthook)
            hook = cls(_native.guard_excepthook, guards, then)
            hook.previous, sys.excepthook = sys.excepthook, hook

    @classmethod
    def remove_if_unneeded(cls) -> None:
        if _printed is None and isinstance(sys.excepthook, cls):
            sys.excepthook = sys.excepthook.previous


def _report_uncaught(
    hook: ExceptHook, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    # Ctrl-C must end the process by its signal, which only the interpreter's exit does.
    is_uncaught = getattr(sys, "last_value", None) is error
    if is_uncaught and "torch" in sys.modules and _ends_with_status_1(error):
        atexit.register(ExitAfterAtexit())
    if _printed != (id(error), describe(error)) or not _only_prints(hook):
        hook(kind, error, trace)
