"""Takes from and stops the maps that carry batches to the trainer, with either kind of worker."""

from __future__ import annotations

import time
from typing import Any

import unhang

from .fetch import END

NAME = "DataLoader"
_STOP_SECONDS = 1.0


def take(results: unhang.Stream[Any], timeout: float | None) -> Any:
    """A map's next result, or END. Raises TimeoutError."""
    if timeout is None:
        return next(results, END)
    try:
        return results.get(timeout)
    except StopIteration:
        return END


def stop_maps(maps: list[unhang.Stream[Any]]) -> None:
    """Signals them all, then waits for them under one deadline."""
    for results in maps:
        results.cancel()
    end = time.monotonic() + _STOP_SECONDS
    for results in maps:
        results.close(max(0.0, end - time.monotonic()))
