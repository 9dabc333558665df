"""tqdm's names over `unhang.progress`: rank-aware, and with no semaphore to leak."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, Any, TypeVar

from unhang._progress import progress

_T = TypeVar("_T")

_ARGUMENTS_BEFORE_DISABLE = 10


class _ProcessLock:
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

    def __reduce__(self) -> tuple[type[_ProcessLock], tuple[()]]:
        return _ProcessLock, ()


def _renew_default_lock() -> None:
    _DEFAULT_LOCK._lock = threading.RLock()


_DEFAULT_LOCK = _ProcessLock()
os.register_at_fork(after_in_child=_renew_default_lock)


class tqdm(progress[_T]):
    """Stands in for `tqdm.tqdm` and `tqdm.auto.tqdm`.

    Unlike `unhang.progress` it obeys TQDM_DISABLE, and a bar inherited through fork goes on
    counting in silence, as code that was written for tqdm does not expect an error.
    """

    monitor_interval = 0
    """tqdm's callers set this to stop its monitor thread. There is none here."""

    _raises_after_fork = False
    _lock: Any = _DEFAULT_LOCK

    if not TYPE_CHECKING:

        def __init__(self, *args, **kwargs):
            if os.environ.get("TQDM_DISABLE") and len(args) <= _ARGUMENTS_BEFORE_DISABLE:
                kwargs.setdefault("disable", True)
            super().__init__(*args, **kwargs)

        __init__.__wrapped__ = progress.__init__

    @classmethod
    def get_lock(cls) -> Any:
        """The lock from `set_lock`, or a default. The bars themselves never take it."""
        return cls._lock

    @classmethod
    def set_lock(cls, lock: Any) -> None:
        """Keeps `lock` for `get_lock`."""
        cls._lock = lock


tqdm._own_update()


def trange(*args: int, **kwargs: Any) -> tqdm[int]:
    """`tqdm(range(*args), **kwargs)`."""
    return tqdm(range(*args), **kwargs)
