"""A running checksum of a worker's samples, which tells whether a replay gives them again.

It is the same in every process. It looks at a few values of a few samples, so it costs next to
nothing, and may miss a difference, but never finds one that is not there.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .collate import is_plain
from .randomness import numpy

_ALL_OF_THE_FIRST = 64
_THEN_ONE_IN = 16
_VALUES = 16
_DEPTH = 4


def has_a_key(sample: Any) -> bool:
    """WebDataset names its samples, and no transform changes the name."""
    return type(sample) is dict and "__key__" in sample


def _glance(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in (int, float, bool):
        return value
    if kind in (str, bytes):
        return len(value), value[:64], value[-64:]
    if is_plain(value):
        return value.flatten()[:: value.numel() // _VALUES + 1].tolist()
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        some = value.flat[:: value.size // _VALUES + 1]
        return some.tolist() if value.dtype.kind in "biufSU" else value.shape
    if depth and isinstance(value, list | tuple):
        return len(value), [_glance(part, depth - 1) for part in value[:_VALUES]]
    if depth and isinstance(value, Mapping):
        # The order of the keys may come from a set.
        keys = sorted(key for key in itertools.islice(value, 256) if type(key) is str)
        return [_glance(value[key], depth - 1) for key in keys[:_VALUES]]
    return tuple(value.shape) if kind is torch.Tensor and not value.is_nested else kind.__name__


def marked(mark: int, place: int, sample: Any) -> int:
    """`mark`, moved on by the sample at that place in the worker's stream."""
    if place >= _ALL_OF_THE_FIRST and place % _THEN_ONE_IN:
        return mark
    try:
        seen = ascii(_glance(sample["__key__"] if has_a_key(sample) else sample, _DEPTH))
    except Exception:  # a sample that cannot be looked at can still be trained on
        return mark
    return zlib.crc32(seen.encode(), mark)
