"""Lets workers take turns at samples that are too quick to gain from running side by side.

Nearly every PyTorch call drops the GIL. When another worker is waiting for it, each drop wakes that
thread, which costs more than slicing a tensor does. Taking turns avoids that, and collation still
runs in parallel. A turn is only advice: no worker waits long for one, and a race on these counters
costs nothing but speed.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter, thread_time
from typing import Any

_QUICK_SAMPLE_SECONDS = 40e-6
# Workers that fight over the GIL use about this many times the CPU.
_CONTENTION = 3
_LONGEST_WAIT_SECONDS = 0.02
# Slow batches in a row that end the turns. The trainer can slow any one, by keeping the GIL.
_PATIENCE = 4
_FIRST_PAUSE_BATCHES = 32


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._patience = 0  # above 0 while the workers take turns
        self._pause = _FIRST_PAUSE_BATCHES
        self._batches_until_trial = 0

    def load(self, load: Callable[[Any, Any], Any], worker: Any, indices: Any) -> Any:
        quick = len(indices) * _QUICK_SAMPLE_SECONDS
        if self._patience > 0:
            if self._lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
                began = perf_counter()
                try:
                    return load(worker, indices)
                finally:
                    self._lock.release()
                    self._judge(perf_counter() - began < quick)
            self._judge(False)
        self._batches_until_trial -= 1
        began = thread_time()
        samples = load(worker, indices)
        if self._batches_until_trial < 0 and thread_time() - began < _CONTENTION * quick:
            self._patience = _PATIENCE
        return samples

    def _judge(self, was_quick: bool) -> None:
        if was_quick:
            self._patience, self._pause = _PATIENCE, _FIRST_PAUSE_BATCHES
            return
        self._patience -= 1
        if self._patience == 0:
            # Samples that wait for storage use little CPU too, so they are tried ever more rarely.
            self._batches_until_trial = self._pause
            self._pause *= 4
