"""Typed, shaped views of a slot or a batch, which any DLPack consumer takes without a copy.

A view never reaches outside the memory that it was made from.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import SupportsIndex

from unhang import _arguments

CPU, CUDA = 1, 2

# DLPack's code for each type, and its size in bits.
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (32, 64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
}

Shape = SupportsIndex | Iterable[SupportsIndex]
Layout = tuple[int, int, int, tuple[int, ...], bool]


def _type_name(dtype: object) -> str:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    name = name.strip().lower().removeprefix("torch.")
    if name not in _TYPES:
        raise ValueError(f"dtype is {dtype!r}; pass one of {', '.join(_TYPES)}")
    return name


class View:
    """Part of a slot or a batch as a C-contiguous tensor. Pass it to `torch.from_dlpack`."""

    __slots__ = ("_device", "_export", "_offset", "_shape", "_type")

    def __init__(
        self,
        export: Callable[[int, Layout], object],
        device: tuple[int, int],
        available: int,
        dtype: object,
        shape: Shape,
        offset: SupportsIndex,
    ) -> None:
        name = _type_name(dtype)
        given = shape if isinstance(shape, Iterable) else [shape]
        lengths = tuple(_arguments.integer(length, "each length of shape") for length in given)
        start, item_bytes = _arguments.integer(offset, "offset"), _TYPES[name][1] // 8
        if any(length < 0 for length in lengths):
            raise ValueError(f"shape is {lengths}; pass lengths that are not negative")
        if start < 0 or start % item_bytes:
            raise ValueError(
                f"offset is {start}; for {name} pass 0 or a positive multiple of {item_bytes}"
            )
        end = start + math.prod(lengths) * item_bytes
        if end > available:
            raise ValueError(
                f"{name} of shape {lengths} at offset {start} needs {end} bytes of {available}"
            )
        self._export, self._device = export, device
        self._type, self._shape, self._offset = _TYPES[name], lengths, start

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError(
                "a feed's memory is shared, never copied; take the tensor, then copy that"
            )
        versioned = max_version is not None and max_version[0] >= 1
        # -1 names no stream. The copy may still be running, so the default stream has to do.
        handle = 0 if stream is None or stream == -1 else stream_handle(stream)
        return self._export(handle, (self._offset, *self._type, self._shape, versioned))


def stream_handle(stream: object) -> int:
    """The address of a stream that is given as a number, or as an object of PyTorch's or CuPy's."""
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(f"stream is {stream!r}; pass a CUDA stream or its address")
    # No stream lives in the first page, and the driver would crash on such an address.
    if handle < 0 or 2 < handle < 4096:
        raise ValueError(
            f"stream is {handle}; pass a stream's address, or 0 for the default stream"
        )
    return handle
