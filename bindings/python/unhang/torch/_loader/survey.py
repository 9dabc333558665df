"""Lists the objects that a dataset or a `collate_fn` is made of. It runs none of their code.

The walk is bounded, so it takes about a millisecond however large the dataset is. An object has
the same path in every process that has built the dataset alike.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .randomness import is_epoch, is_own_generator

_MOST_PARTS = 1000
_MOST_ITEMS = 32  # of one list or dict
_ATOMS = {str, bytes, int, float, bool, type(None)}
_OPAQUE = (type, types.ModuleType, types.BuiltinFunctionType, logging.Logger, torch.Tensor)
_ENTRIES = ("__getitem__", "__getitems__", "__iter__", "__call__")


def attributes(part: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(part, "__dict__"))
    except (AttributeError, TypeError):
        return {}


def _used_by(function: Any) -> Iterator[tuple[Any, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents
    yield from enumerate(function.__defaults__ or ())
    # The globals of libraries would crowd out the user's.
    if "-packages" not in code.co_filename and not str(function.__module__).startswith("unhang"):
        yield from ((name, function.__globals__.get(name)) for name in code.co_names)


def _inside(part: Any, through_code: bool) -> Iterator[tuple[Any, Any]]:
    kind = type(part)
    if kind in (list, tuple):
        yield from enumerate(part[:_MOST_ITEMS])
    elif issubclass(kind, dict):
        with contextlib.suppress(RuntimeError):  # a worker is filling it
            items = list(itertools.islice(dict.items(part), _MOST_ITEMS))
            yield from (item for item in items if type(item[0]) in (str, int))
    elif kind is types.FunctionType:
        yield from _used_by(part) if through_code else ()
    elif kind is types.MethodType:
        yield from {"self": part.__self__, "function": part.__func__}.items()
    elif kind is functools.partial:
        yield from {"function": part.func, "args": part.args, "keywords": part.keywords}.items()
    else:
        yield from attributes(part).items()
        yield from ((name, getattr(kind, name, None)) for name in _ENTRIES if through_code)


def parts(roots: Mapping[str, object], through_code: bool = False) -> dict[str, Any]:
    """By path, the nearest first. `through_code` adds the globals and closures that they use."""
    found: dict[str, Any] = {}
    seen = set()
    waiting = collections.deque(roots.items())
    while waiting and len(found) < _MOST_PARTS:
        path, part = waiting.popleft()
        if type(part) in _ATOMS or id(part) in seen or issubclass(type(part), _OPAQUE):
            continue
        seen.add(id(part))
        found[path] = part
        waiting += ((f"{path}.{name}", inner) for name, inner in _inside(part, through_code))
    return found


def owners(roots: Mapping[str, object], through_code: bool = False) -> dict[str, object]:
    """The parts that hold a generator or an `epoch`, for `read_own` and `write_own`."""
    found, holders = parts(roots, through_code), dict(roots)
    for path, part in found.items():
        above, _, name = path.rpartition(".")
        if not is_own_generator(part):
            if any(is_epoch(part, *item) for item in attributes(part).items()):
                holders[path] = part
        elif attributes(found.get(above)).get(name) is part:
            holders[above] = found[above]
        else:
            holders[path] = types.SimpleNamespace(generator=part)
    return holders
