"""Gives each worker the dataset that a forked process would see, without repeating its bulk."""

from __future__ import annotations

import copy
import ctypes
import gc
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch

from ..collate import is_plain
from ..messages import USE_PROCESSES
from ..randomness import numpy

_ATOMS = {str, bytes, int, float, bool, type(None)}
_OPAQUE = (type, types.FunctionType, types.BuiltinFunctionType, types.GeneratorType)
_BETWEEN_PROCESSES = {
    f"multiprocessing.{name}"
    for name in ("heap", "managers", "queues", "shared_memory", "sharedctypes", "synchronize")
}
_LONG_LIST = 256
_LARGE_TENSOR_BYTES = 1 << 20


def _is_flat(items: list[Any]) -> bool:
    kinds = set(map(type, items))
    if kinds == {tuple}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return kinds <= _ATOMS


def _is_shared(value: Any) -> bool:
    """Whether forked processes would all see the same object too, or cannot change it."""
    if isinstance(value, torch.Tensor):
        return (
            value.layout == torch.strided and value.is_cpu and value.untyped_storage().is_shared()
        )
    if numpy is not None and isinstance(value, numpy.ndarray):
        return not value.flags.writeable or getattr(value, "mode", None) in ("r+", "w+")
    # Locks, queues and values of `multiprocessing`. A RawValue is a ctypes object over its heap.
    owner = vars(value).get("_wrapper", value) if _is_ctypes(value) else value
    return isinstance(value, types.ModuleType) or type(owner).__module__ in _BETWEEN_PROCESSES


def _is_ctypes(value: Any) -> bool:
    return isinstance(value, ctypes._SimpleCData | ctypes.Array) and hasattr(value, "__dict__")


def _shortcuts(dataset: Any) -> dict[int, Callable[[], Any]]:
    """For the parts that `deepcopy` would copy slowly or needlessly, a better way, by id."""
    found: dict[int, Callable[[], Any]] = {}
    seen = set()
    parts = [dataset]
    while parts:
        part = parts.pop()
        if type(part) in _ATOMS or id(part) in seen or isinstance(part, _OPAQUE):
            continue
        seen.add(id(part))
        if _is_shared(part):
            found[id(part)] = itertools.repeat(part).__next__
        elif is_plain(part) and part.nbytes >= _LARGE_TENSOR_BYTES:
            # Copy-on-write, from a copy: the user's own tensor must stay an ordinary one.
            found[id(part)] = part.clone()._lazy_clone
        elif type(part) is list and len(part) >= _LONG_LIST and _is_flat(part):
            found[id(part)] = part.copy
        else:
            parts += gc.get_referents(part)
    return found


def copy_for_workers(dataset: Any, count: int, why: str) -> list[Any]:
    try:
        shortcuts = _shortcuts(dataset)
        copies = [
            copy.deepcopy(dataset, {key: make() for key, make in shortcuts.items()})
            for _ in range(count)
        ]
        if hasattr(dataset, "__dict__") and copies[0] is dataset:
            raise TypeError("its __deepcopy__ gives back the same object")
    except Exception as error:
        raise TypeError(
            f"each worker needs its own copy of {why}, but this {type(dataset).__name__} cannot be "
            f"copied ({error}). Open files, locks and connections in __iter__ or worker_init_fn "
            "and not in __init__, or give the class a __deepcopy__, or pass num_workers=0, or "
            + USE_PROCESSES
        ) from error
    return copies


def rebound(function: Any, dataset: Any, own: Any) -> Any:
    """`function`, moved to a worker's copy if it is a method of the dataset."""
    if isinstance(function, types.MethodType) and function.__self__ is dataset:
        return types.MethodType(function.__func__, own)
    return function


def run_on_copy(function: Callable[[], None], dataset: Any, own: Any) -> None:
    """Moves the attributes that `function` sets on the dataset, as after a fork, to the copy."""
    attributes = getattr(dataset, "__dict__", {})
    before = dict(attributes)
    try:
        function()
    finally:
        for name, value in list(attributes.items()):
            if name not in before or before[name] is not value:
                vars(own)[name] = value
                del attributes[name]
        attributes.update(before)
