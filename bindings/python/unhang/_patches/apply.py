"""Makes the changes that the table lists. One that cannot be made costs one warning."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

from unhang import _exit
from unhang._patches import table
from unhang._patches.imports import when_imported
from unhang._patches.table import Patch

_asked: dict[Patch, object] = {}
# Each function that was replaced in its own module, and what stands there now.
_replaced: list[tuple[Any, Any]] = []


def wrap(patch: Patch, wrapper: Callable[[Any], Any]) -> None:
    """Once in a process, puts `wrapper(original)` in the target's place when its module is there.

    A wrapper that changes the original itself returns it.
    """
    if _asked.setdefault(patch, first := object()) is not first:
        return
    when_imported(patch.module, lambda _: _replace(patch, wrapper))
    if parent := patch.module.rpartition(".")[0]:
        when_imported(parent, lambda _: _look_for_module(patch))
    if patch.package != "python":
        wrap(table.DYNAMO_SKIP, _skip_wrappers)


def rebind(names: dict[str, Any]) -> None:
    """For a module that took functions by `from ... import` before they were wrapped."""
    wrappers = {id(old): new for old, new in _replaced}
    names.update(
        {name: wrappers[id(it)] for name, it in names.copy().items() if id(it) in wrappers}
    )


def original(patch: Patch, owner: object = None) -> Any:
    """The target, for a change that `wrap` cannot make. None, with the warning, if it is unfit.

    Its module must be loaded. Give `owner` where the method of one object is to be changed.
    """
    if (problem := problem_with(patch, owner)) is not None:
        _warn(patch, problem)
        return None
    return getattr(*_place(patch, owner))


def problem_with(patch: Patch, owner: object = None) -> str | None:
    try:
        target = getattr(*_place(patch, owner))
    except (AttributeError, KeyError):
        return "is missing"
    if not patch.parameters:
        return None
    try:
        found = list(inspect.signature(target).parameters)
    except (TypeError, ValueError):  # native code that does not say
        return None
    first, _, others = (part.split() for part in patch.parameters.partition("*"))
    fits = found[: len(first)] == first and set(others) <= set(found)
    return None if fits else f"has other parameters ({', '.join(found)})"


def is_expected(patch: Patch) -> bool:
    """Whether the loaded release should have the target, and needs it changed."""
    release = tuple(map(int, re.findall(r"\d+", _version(patch))[:2]))
    return not release or (patch.since <= release and not (patch.until and release >= patch.until))


def _version(patch: Patch) -> str:
    if patch.package == "python":
        return sys.version.split()[0]
    return str(getattr(sys.modules.get(patch.package), "__version__", ""))


def _place(patch: Patch, owner: object = None) -> tuple[Any, str]:
    *path, name = patch.target.partition(":")[2].split(".")
    if owner is None:
        owner = functools.reduce(getattr, path, sys.modules[patch.module])
    return owner, name


def _replace(patch: Patch, wrapper: Callable[[Any], Any]) -> None:
    if (old := original(patch)) is None:
        return
    owner, name = _place(patch)
    new = wrapper(old)
    package = sys.modules.get(patch.module.rpartition(".")[0])
    setattr(owner, name, new)
    if inspect.isfunction(old) and old.__module__ == patch.module:
        _replaced.append((old, new))
    if package is not None and vars(package).get(name) is old:
        setattr(package, name, new)


def _look_for_module(patch: Patch) -> None:
    """A module that has moved is never imported, so only its package can give that away."""
    parent = sys.modules[patch.module.rpartition(".")[0]]
    if patch.module not in sys.modules and not (
        hasattr(parent, "__path__") and importlib.util.find_spec(patch.module)
    ):
        _warn(patch, "is missing")


@functools.cache
def _warn(patch: Patch, problem: str) -> None:
    # Not `warnings`, which a program may have turned into errors.
    if is_expected(patch):
        release = f"{patch.package} {_version(patch)}".strip()
        _exit.warn(
            f"{patch.target.replace(':', '.')} {problem} in {release}, so {patch.lost}. "
            f"unhang is tested with {patch.package} {table.TESTED[patch.package]}."
        )


def _skip_wrappers(add: Callable[[str], None]) -> Callable[[str], None]:
    """Dynamo passes over torch's own functions in silence, but would trace into their wrappers."""
    for package in ("unhang._guard", "unhang._patches", "unhang._run"):
        add(package)
    return add
