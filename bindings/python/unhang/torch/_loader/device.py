"""The last stage: collation, into pinned slots when batches go to a GPU.

A batch takes one slot, with its tensors laid out one after another. The trainer gets copies made
on the GPU, on its own stream, so the slot is free again at once and a kept batch holds nothing up.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as stock
from torch.utils.dlpack import from_dlpack

import unhang
import unhang.cuda

from .collate import Rows, is_plain
from .maps import NAME
from .threads.worker_info import stack_as_the_trainer

_ALIGNMENT = 256
_SPARE_SLOTS = 2  # for batches whose copy out of the slot is still queued on the trainer's stream
_GROWTH = 1.5
_TRAITS = operator.attrgetter("dtype", "requires_grad", "is_cpu")


def resolve(device: torch.device) -> torch.device:
    """The device with its index, which is the trainer's current one unless it was given."""
    if not (torch.cuda.is_available() and unhang.cuda.is_available()):
        raise RuntimeError(
            f"DataLoader(device={str(device)!r}) needs an NVIDIA GPU, its driver and a CUDA build "
            "of PyTorch, and this process lacks one of them: leave `device` out to load on the CPU"
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def on_device(batch: Any, device: torch.device) -> torch.Tensor:
    """The slot's bytes as a tensor. From here on, the current stream waits for the copy."""
    with torch.cuda.device(device):
        return from_dlpack(batch)


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The ordinary way, for the tensors that cannot travel in a slot."""
    return tensor.to(device)


class _Field:
    """Stands in a batch for a tensor that travels in the slot."""

    def __init__(
        self, fill: Callable[..., object], dtype: torch.dtype, shape: tuple[int, ...]
    ) -> None:
        self.fill = fill  # writes the tensor to `out`
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.offset = 0

    def within(self, flat: torch.Tensor) -> torch.Tensor:
        return flat[self.offset : self.offset + self.nbytes].view(self.dtype).view(self.shape)


def _stack_later(samples: Any, *, collate_fn_map: Any) -> Any:
    first = samples[0]
    # Shapes are left to `torch.stack`, which checks them without the GIL.
    alike = is_plain(first) and set(map(type, samples)) == {torch.Tensor}
    if not alike or set(map(_TRAITS, samples)) != {_TRAITS(first)}:
        return stack_as_the_trainer(stock.collate_tensor_fn, samples, collate_fn_map=collate_fn_map)
    fill = functools.partial(torch.stack, samples)
    return _Field(fill, first.dtype, (len(samples), *first.shape))


def _outline(collate: Callable[[Any], Any], samples: Any) -> Any:
    """The batch, with fields for the tensors that can be made right in the slot."""
    if type(samples) is Rows:
        return [
            _Field(
                functools.partial(torch.index_select, tensor, 0, samples.index),
                tensor.dtype,
                (len(samples.index), *tensor.shape[1:]),
            )
            for tensor in samples.tensors
        ]
    if collate is default_collate:
        rules = {**stock.default_collate_fn_map, torch.Tensor: _stack_later}
        return stock.collate(samples, collate_fn_map=rules)
    return collate(samples)


def _copy(tensor: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(tensor)


def _replace(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value`, with its tensors and fields changed, and its containers copied."""
    if isinstance(value, torch.Tensor | _Field):
        return change(value)
    if isinstance(value, MutableMapping):
        clone = copy.copy(value)
        for key in value:
            clone[key] = _replace(value[key], change)
        return clone
    if isinstance(value, Mapping):
        return {key: _replace(part, change) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = [_replace(part, change) for part in value]
        # `_make` skips a named tuple's own checks, which a field would not pass.
        return getattr(value, "_make", type(value))(parts)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(instance, field.name, _replace(getattr(value, field.name), change))
        return instance
    return value


class Stage:
    """Serves one iterator at a time, so that each batch in flight is sure of a slot."""

    def __init__(self, device: torch.device, in_flight: int) -> None:
        self.device = device
        self._slots = in_flight + _SPARE_SLOTS
        self._pid = os.getpid()
        self._feed: unhang.cuda.Feed | None = None
        # Freeing pinned memory waits for every running kernel, and may hold up the launch of the
        # collective that such a kernel is waiting for. So these go only with the stage.
        self._outgrown: list[unhang.cuda.Feed] = []
        self._growing = threading.Lock()

    def serves(self, device: torch.device, in_flight: int) -> bool:
        if (device, in_flight + _SPARE_SLOTS, os.getpid()) != (self.device, self._slots, self._pid):
            return False
        try:
            if self._feed is not None:
                self._feed.acquire(timeout=0).discard()
        except TimeoutError:
            pass
        except Exception:  # cancelled or failed since the last epoch
            return False
        return True

    def pack(self, collate: Callable[[Any], Any], samples: Any) -> tuple[Any, Any]:
        """On a worker: gives the batch with fields for tensors, and the slot that is on its way."""
        fields: list[_Field] = []

        def enlist(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                if not is_plain(leaf):
                    return leaf
                leaf = _Field(functools.partial(_copy, leaf), leaf.dtype, tuple(leaf.shape))
            if fields:
                leaf.offset = -(-(fields[-1].offset + fields[-1].nbytes) // _ALIGNMENT) * _ALIGNMENT
            fields.append(leaf)
            return leaf

        outline = _replace(_outline(collate, samples), enlist)
        if not fields:
            return outline, None
        nbytes = fields[-1].offset + fields[-1].nbytes
        with self._acquire(nbytes) as slot:
            flat = from_dlpack(slot.view("uint8", (nbytes,)))
            for field in fields:
                field.fill(out=field.within(flat))
                del field.fill  # and with it the samples
            return outline, slot.send(nbytes)

    def _acquire(self, nbytes: int) -> Any:
        with self._growing:
            feed = self._feed
            if feed is None or feed.slot_bytes < nbytes:
                size = nbytes if feed is None else int(nbytes * _GROWTH)
                self._outgrown += [] if feed is None else [feed]
                feed = unhang.cuda.Feed(self.device, size, slots=self._slots, name=NAME)
                self._feed = feed
        return feed.acquire()

    def unpack(self, packed: tuple[Any, Any]) -> Any:
        """On the trainer's thread: gives the batch on the device, without waiting for it."""
        outline, batch = packed
        flat = None
        if batch is not None:
            # With no GIL, dropping it would leave its slot held until its worker next runs.
            with batch:
                flat = on_device(batch, self.device)

        def arrive(leaf: Any) -> Any:
            if isinstance(leaf, _Field):
                assert flat is not None
                return leaf.within(flat).clone()
            return move(leaf, self.device)

        return _replace(outline, arrive)
