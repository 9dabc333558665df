"""What `tqdm.get_lock` gives: a lock of this process, which names nothing in the system."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """A lock for this process's threads. It can be passed to a worker, which gets a fresh one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[type[ProcessLock], tuple[()]]:
        return ProcessLock, ()


def _renew_default() -> None:
    DEFAULT._lock = threading.RLock()


DEFAULT = ProcessLock()
os.register_at_fork(after_in_child=_renew_default)
