"""The CUDA feed: workers fill pinned slots in place, and the trainer gets tensors on the GPU.

Copies overlap the trainer's kernels, and a batch stays right for as long as any tensor of it lives.
Importing this module needs no driver and no torch.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeVar

from . import _arguments, _native
from ._dlpack import CPU, CUDA, Shape, View, stream_handle
from ._errors import Closed, Error, Unavailable

__all__ = ["Batch", "Feed", "Slot", "View", "device_count", "is_available"]

_T = TypeVar("_T")


def device_count() -> int:
    """How many GPUs the feed can use. This starts the driver, so fork before it, if at all."""
    try:
        return _native.cuda_device_count()
    except Unavailable:
        return 0


def is_available() -> bool:
    """Whether there is a driver and a GPU. If not, `Feed` raises `Unavailable` with the reason."""
    return device_count() > 0


def _device_index(device: Any) -> int:
    match = re.fullmatch(r"(?:cuda:)?(-?[0-9]{1,9})", str(device).strip().lower())
    if not match:
        raise ValueError(f"device is {device!r}; name one GPU by its number, as 0 or 'cuda:0'")
    return int(match[1])


class Batch:
    """A batch on the GPU, or on its way there. It is itself a DLPack tensor of `nbytes` bytes.

    Its slot goes back to the feed when the batch, its views and their tensors are all gone.
    """

    __slots__ = ("_handle", "device", "info", "nbytes")

    def __init__(self, handle: _native.FeedBatch, device: int, nbytes: int, info: Any) -> None:
        self._handle = handle
        self.device = device
        self.nbytes = nbytes
        self.info = info

    def view(self, dtype: object, shape: Shape, offset: SupportsIndex = 0) -> View:
        """The tensor that starts `offset` bytes in. The stream that takes it waits for the copy."""
        handle, device = self._handle.clone(), self.device
        return View(
            lambda stream, layout: handle.capsule(stream, device, layout),
            (CUDA, device),
            self.nbytes,
            dtype,
            shape,
            offset,
        )

    def address(self, stream: object = 0) -> int:
        """The device address, for work on `stream`. Call it for each stream that uses the batch."""
        return self._handle.address(stream_handle(stream))

    def release(self) -> None:
        """Lets go of the batch now. Views and tensors that were made from it stay right."""
        self._handle.release()

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device

    def __dlpack__(self, **request: Any) -> object:
        return self.view("uint8", self.nbytes).__dlpack__(**request)

    def __enter__(self) -> Batch:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class Slot(_native.FeedSlot):
    """Pinned memory for one batch: a writable buffer, from `Feed.acquire`.

    Once it is sent, submitted or discarded, its views must not be used again.
    """

    __slots__ = ("_feed", "nbytes")
    _feed: Feed | None
    nbytes: int

    def view(self, dtype: object, shape: Shape, offset: SupportsIndex = 0) -> View:
        """The CPU tensor that starts `offset` bytes in."""
        return View(
            lambda _, layout: self._capsule(layout), (CPU, 0), self.nbytes, dtype, shape, offset
        )

    def submit(self, nbytes: SupportsIndex | None = None, info: Any = None) -> None:
        """Starts copying the first `nbytes`, and queues the batch, with `info`, for `Feed.next`."""
        feed, size = self._unsent(nbytes)
        tag = next(feed._tags)
        feed._infos[tag] = info
        try:
            feed._call(self._start_copy, size, tag)
        except (Error, ValueError):
            feed._infos.pop(tag, None)
            raise
        self._feed = None

    def send(self, nbytes: SupportsIndex | None = None, info: Any = None) -> Batch:
        """Starts copying the first `nbytes`, and returns the batch for you to pass on."""
        feed, size = self._unsent(nbytes)
        handle = feed._call(self._start_copy, size, 0)
        self._feed = None
        return Batch(handle, feed.device, size, info)

    def discard(self) -> None:
        """Gives the slot back, if it has not been sent."""
        self._discard()
        self._feed = None

    def _unsent(self, nbytes: SupportsIndex | None) -> tuple[Feed, int]:
        if self._feed is None:
            raise ValueError("this slot has been sent or discarded already; acquire another")
        return self._feed, self.nbytes if nbytes is None else _arguments.integer(
            nbytes, "nbytes", 0, sys.maxsize
        )

    def __enter__(self) -> Slot:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()


class Feed:
    """A fixed ring of `slots` pinned slots and device buffers, each of `slot_bytes`, on one GPU.

    Any thread may call any method. Leaving a `with` block cancels the feed, as does dropping it.
    """

    def __init__(
        self,
        device: object,
        slot_bytes: SupportsIndex,
        *,
        slots: SupportsIndex = 4,
        name: str | None = None,
    ) -> None:
        self.device = _device_index(device)
        self.slot_bytes = _arguments.integer(slot_bytes, "slot_bytes", 1, sys.maxsize)
        self.slots = _arguments.integer(slots, "slots", 1, sys.maxsize)
        self._tags = itertools.count(1)
        self._infos: dict[int, Any] = {}
        # Kept here by message, not in the library, so that the collector sees a cycle through one.
        self._failures: dict[str, BaseException] = {}
        self._handle = _native.Feed(self.device, self.slot_bytes, self.slots, name or "feed")

    @property
    def held(self) -> int:
        """How many batches the consumer holds. Each keeps a slot from the workers."""
        return self._handle.held()

    def acquire(self, timeout: float | None = None) -> Slot:
        """Waits for a slot to fill. Raises `TimeoutError`, `Closed`, `Cancelled` or the failure."""
        slot = self._call(Slot, self._handle, self.slot_bytes, timeout)
        slot._feed, slot.nbytes = self, self.slot_bytes
        return slot

    def next(self, timeout: float | None = None) -> Batch:
        """Waits for the oldest submitted batch, but not for its copy. Raises as `acquire` does."""
        handle, nbytes, tag = self._call(self._handle.next, timeout)
        return Batch(handle, self.device, nbytes, self._infos.pop(tag))

    def close(self) -> None:
        """Ends the stream after the batches that are queued."""
        self._handle.close()

    def fail(self, error: BaseException) -> None:
        """Ends the stream with `error`, which is raised after the batches that are queued.

        Raises `Closed` or `Cancelled` if the feed has ended, so that nobody will see it.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"error is {error!r}; pass an exception")
        message = f"a producer raised {type(error).__name__!a}"
        if isinstance(error, StopIteration | Closed):
            # As it is, it would pass for the clean end of the stream.
            cause, error = error, RuntimeError(message)
            error.__cause__ = cause
        self._failures.setdefault(message, error)
        self._handle.fail(message)

    def cancel(self) -> None:
        """Wakes every waiter and drops what is queued. Batches that were taken stay right."""
        self._handle.cancel()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until the memory is freed: the feed has ended, and all its batches are gone."""
        return self._handle.wait(timeout)

    def _call(self, function: Callable[..., _T], *arguments: object) -> _T:
        """Raises a producer's own exception, outside any `except`, so that it keeps its context."""
        try:
            return function(*arguments)
        except Error as error:
            failure = self._failures.get(str(error))
            if failure is None:
                raise
        raise failure

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Batch:
        try:
            return self.next()
        except Closed:
            raise StopIteration from None

    def __enter__(self) -> Feed:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(Error):  # inherited through fork
            self.cancel()
