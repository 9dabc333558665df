"""Lets workers take turns at samples that are too quick to gain from running side by side.

Nearly every PyTorch call drops the GIL. When another worker is waiting for it, each drop wakes that
thread, which costs more than slicing a tensor does. Taking turns avoids that; large batches are
still collated in parallel. A turn is only advice: no worker waits long for one, and a race on these
counters costs nothing but speed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any

_QUICK_SAMPLE_SECONDS = 40e-6
_QUICK_COLLATION_SECONDS = 300e-6
# Workers that fight over the GIL use about this many times the CPU.
_CONTENTION = 3
_LONGEST_WAIT_SECONDS = 0.02
# Slow batches in a row that end the turns. The trainer can slow any one, by keeping the GIL.
_PATIENCE = 4
_FIRST_PAUSE_BATCHES = 32


def share_a_gil() -> bool:
    """Where it is off, even quick samples gain from running side by side."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._patience = 0  # above 0 while the workers take turns
        self._pause = _FIRST_PAUSE_BATCHES
        self._batches_until_trial = 0
        self._collation_is_quick = False

    def run(self, load: Callable[[], Any], collate: Callable[[Any], Any], count: int) -> Any:
        """`collate(load())`, for a batch of `count` samples."""
        quick = count * _QUICK_SAMPLE_SECONDS
        if self._patience > 0:
            if self._lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
                try:
                    began = perf_counter()
                    samples = load()
                    self._judge(perf_counter() - began < quick)
                    if self._collation_is_quick:
                        return self._timed(collate, samples)
                finally:
                    self._lock.release()
                return self._timed(collate, samples)
            self._judge(False)
        self._batches_until_trial -= 1
        began = thread_time()
        samples = load()
        if self._batches_until_trial < 0 and thread_time() - began < _CONTENTION * quick:
            self._patience = _PATIENCE
        return collate(samples)

    def _timed(self, collate: Callable[[Any], Any], samples: Any) -> Any:
        began = perf_counter()
        batch = collate(samples)
        self._collation_is_quick = perf_counter() - began < _QUICK_COLLATION_SECONDS
        return batch

    def _judge(self, was_quick: bool) -> None:
        if was_quick:
            self._patience, self._pause = _PATIENCE, _FIRST_PAUSE_BATCHES
            return
        self._patience -= 1
        if self._patience == 0:
            # Samples that wait for storage use little CPU too, so they are tried ever more rarely.
            self._batches_until_trial = self._pause
            self._pause *= 4
