"""Horovod's `AsyncDataLoaderMixin`, with a close that returns promptly at any queue size."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from unhang import _arguments
from unhang._errors import Cancelled
from unhang._flow.stream import Stream, prefetch

_END_OF_EPOCH = object()


class _NotAskedFor(Cancelled):
    """Carries the error of an epoch that no loop has begun, so that it is never printed."""


class AsyncDataLoaderMixin:
    """Mix in ahead of a loader that has `_iterate()`, `_process_batch(batch)` and `__len__`.

    From the first batch on, a thread runs `_iterate()` epoch after epoch, up to
    `async_loader_queue_size` batches ahead. A loop that was left with `break` is carried on by the
    next one. With a size of 0 or less there is no thread.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = _arguments.integer(
            async_loader_queue_size, "async_loader_queue_size"
        )
        self.debug_data_loader = debug_data_loader
        self.__stream: Stream[Any] | None = None
        self.__epochs_ended = 0
        self.__latest_begun = 0
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate() if self.async_loader_queue_size <= 0 else self.__epoch():
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """Stops the thread, if it has started. A blocked source is closed when it returns."""
        if self.__stream is not None:
            self.__stream._stop_briefly()
            self.__debug("closed")

    def __epoch(self) -> Iterator[Any]:
        if self.__stream is None:
            self.__stream = prefetch(
                self.__all_epochs(), self.async_loader_queue_size, name=type(self).__name__
            )
            self.__debug(f"reading up to {self.async_loader_queue_size} batches ahead")
        self.__latest_begun = self.__epochs_ended
        try:
            for batch in self.__stream:
                if batch is _END_OF_EPOCH:
                    self.__epochs_ended += 1
                    return
                yield batch
        except _NotAskedFor as carrier:
            error = carrier.args[0]
        else:
            return
        raise error

    def __all_epochs(self) -> Iterator[Any]:
        for epoch in itertools.count():
            try:
                yield from self._iterate()
            except Exception as error:
                if epoch > self.__latest_begun:
                    raise _NotAskedFor(error) from None
                raise
            yield _END_OF_EPOCH

    def __debug(self, message: str) -> None:
        if self.debug_data_loader:
            print(f"{type(self).__name__}: {message}")
