"""What a trainer marks in its loop: steps, protected sections and labels.

They act on the process's active guard, whichever language made it, and do nothing without one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from unhang import _arguments, _native
from unhang._guard import options

_TEN_MINUTES = options.Default(600.0)

_label = ""


def step() -> bool:
    """`Guard.step` on the active guard. Without one it returns True."""
    return _native.guard_step()


def protect(
    timeout: float | None = _TEN_MINUTES, collective: bool = False
) -> contextlib._GeneratorContextManager[None]:
    """A section, such as a checkpoint, that holds back cancellation, SIGTERM and every rank's exit.

    Use it in `with`, or as a decorator. Without a guard it does nothing.

    Args:
        timeout: How long it may hold the exit, counted from a failure. A healthy job has no limit.
        collective: It needs the other ranks, so it cannot finish after a failure and holds nothing.
    """
    flags = _native.UNHANG_PROTECT_COLLECTIVE if collective else 0
    return _section(options.milliseconds("timeout", timeout), flags)


def surviving_errors() -> contextlib._GeneratorContextManager[None]:
    """A section in the background that needs the other ranks' processes, but not their trainers."""
    flags = _native.UNHANG_PROTECT_COLLECTIVE | _native.UNHANG_PROTECT_BACKGROUND
    return _section(0, flags | _native.UNHANG_PROTECT_SURVIVES_ERRORS)


@contextlib.contextmanager
def _section(limit_ms: int, flags: int) -> Iterator[None]:
    section = _native.guard_protect(limit_ms, flags)
    try:
        yield
    finally:
        _native.guard_end_section(section)


class _Labelled:
    def __init__(self, previous: str) -> None:
        self._previous = previous

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        label(self._previous)


def label(text: str | None) -> contextlib.AbstractContextManager[object]:
    """Says where this rank is, for reports. None clears it. Without a guard it does nothing.

    It applies at once. Used in `with`, the earlier label comes back at the end of the block.
    """
    global _label
    if text is not None and not isinstance(text, str):
        raise TypeError(f"a label must be a string or None, not {text!r}")
    previous, _label = _label, text or ""
    _native.guard_set_label(_arguments.encoded(_label))
    return _Labelled(previous)


def forget_label() -> None:
    global _label
    _label = ""
