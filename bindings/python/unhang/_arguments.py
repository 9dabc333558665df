"""Checks of arguments, made at the call so that no worker fails over them later."""

import operator
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def integer(
    value: Any,
    name: str,
    minimum: int | None = None,
    maximum: int | None = None,
    *,
    bools: bool = True,
) -> int:
    """`value` as an int in that range. Beyond what a C size holds, it is the nearest that fits."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or (isinstance(value, bool) and not bools):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be {minimum} or more, not {number}")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be {maximum} or less, not {number}")
    return max(-sys.maxsize, min(number, sys.maxsize))


def int32(value: Any, name: str, minimum: int = 0, *, bools: bool = False) -> int:
    """A rank, a process id or a signal's number."""
    return integer(value, name, minimum, 2**31 - 1, bools=bools)


def name_or(value: object, default: str, name: str = "name") -> str:
    """A name given by the user, or `default` for None or ""."""
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value or default


def encoded(text: str) -> bytes:
    """Text as the library takes it."""
    return text.replace("\0", "\\x00").encode(errors="backslashreplace")


def function(value: object, name: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")


def iterable(source: Iterable[T], name: str) -> Iterable[T]:
    if not hasattr(type(source), "__iter__") and not hasattr(type(source), "__getitem__"):
        cure = "; call it, and pass the result" if callable(source) else ""
        raise TypeError(f"{name} must be iterable, not {source!r}{cure}")
    return source
