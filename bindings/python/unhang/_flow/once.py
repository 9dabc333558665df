"""Runs an initialiser once, however many threads race for it, with no global lock."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from unhang import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")

_GENERATOR_OR_COROUTINE = 0x20 | 0x80 | 0x200  # inspect's CO_ flags, without its import time


def once(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`function`, run once for each set of arguments. Later calls return that result.

    Threads that come meanwhile wait, and Ctrl-C ends the wait. An exception goes to its own caller,
    and the next one tries again. Initialisers may nest; a cycle among them raises `unhang.Cycle`.
    A forked child keeps the results, and starts afresh whatever was running.
    """
    if not callable(function):
        raise TypeError(f"once() takes a function, not {type(function).__name__}")
    name = getattr(function, "__qualname__", type(function).__name__)
    if getattr(getattr(function, "__code__", None), "co_flags", 0) & _GENERATOR_OR_COROUTINE:
        raise TypeError(
            f"once() cannot share the result of {name}, as a generator or coroutine is used up by "
            "its first caller; wrap a plain function"
        )
    results: dict[Hashable, list[_T]] = {}

    @functools.wraps(function)
    def run_once(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            result = results.setdefault((args, frozenset(kwargs.items())), [])
        except TypeError as why:
            raise TypeError(
                f"{name} runs once for each set of arguments, so they must be hashable: {why}"
            ) from None
        if not result:
            fill(
                name, result, lambda: bool(result), lambda: result.append(function(*args, **kwargs))
            )
        return result[0]

    return run_once


def fill(name: str, owner: object, is_done: Callable[[], bool], run: Callable[[], object]) -> None:
    """Calls `run` unless `is_done`, while no other thread does so for `owner`."""
    _native.run_exclusively(f"{name} at {id(owner):#x}", lambda: is_done() or run())
