"""Connects the ranks of `jax.distributed`, and keeps its shutdown from hiding an error.

The shutdown is a barrier. A failed rank leaves it out. With an exception in flight it runs on
another thread, as a `finally` on the way out looks the same as an `except` that will recover.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from unhang._guard import errors, marks
from unhang._guard.options import Rendezvous
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.saves import Function
from unhang._run.groups import PATIENCE_SECONDS

OnRanks = Callable[[int, int, Rendezvous], None]

_pending: threading.Thread | None = None


class _Cards:
    """The rendezvous in the coordinator's store. It never waits for a key, and keeps no client."""

    # Held while the client is in use here, so that no shutdown begins under a lookup.
    lock = threading.Lock()
    is_shutting_down = False

    def __init__(self, state: Any) -> None:
        self._state = state

    def publish(self, card: str) -> None:
        if card:
            key = f"unhang/{self._state.process_id}"
            self._state.client.key_value_set(key, card, allow_overwrite=True)

    def lookup(self, rank: int) -> str | None:
        with _Cards.lock:
            if _Cards.is_shutting_down or self._state.client is None:
                return None
            try:
                return str(self._state.client.key_value_try_get(f"unhang/{rank}"))
            except RuntimeError:  # The key is not there yet, or the store has gone with rank 0.
                return None


def _state() -> Any:
    return getattr(sys.modules.get(table.JAX_INITIALIZE.module), "global_state", None)


def is_running() -> bool:
    return getattr(_state(), "client", None) is not None


def connect(on_ranks: OnRanks) -> None:
    if is_running():
        on_ranks(_state().process_id, _state().num_processes, _Cards(_state()))


def follow(on_ranks: OnRanks) -> None:
    wrap(table.JAX_INITIALIZE, functools.partial(_announcing, on_ranks))
    wrap(table.JAX_SHUTDOWN, _never_blocking_an_error)


def _wait_for_shutdown() -> None:
    if _pending is not None:
        _pending.join()


def _announcing(on_ranks: OnRanks, real_initialize: Function) -> Function:
    @functools.wraps(real_initialize)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        _wait_for_shutdown()
        result = real_initialize(*args, **kwargs)
        _Cards.is_shutting_down = False
        connect(on_ranks)
        return result

    return initialize


def _never_blocking_an_error(real_shutdown: Function) -> Function:
    def shut_down(state: Any, earlier: threading.Thread | None) -> None:
        if earlier is not None:
            earlier.join()
        with _Cards.lock:
            _Cards.is_shutting_down = True
        real_shutdown(state)

    @functools.wraps(real_shutdown)
    def shutdown(state: Any) -> None:
        global _pending
        if errors.failed_status() is not None:
            return
        if errors.is_success(sys.exc_info()[1]):
            with marks.label("jax.distributed.shutdown"):
                shut_down(state, _pending)
            return
        _pending = threading.Thread(
            target=shut_down, args=(state, _pending), name="unhang-shutdown", daemon=True
        )
        _pending.start()
        _pending.join(PATIENCE_SECONDS)

    return shutdown


def _forget_parent() -> None:
    global _pending
    _pending, _Cards.lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
