"""The lifeline's rendezvous, through the store of the default process group.

It never blocks in the store, never uses a connection that the trainer may be blocked in, and keeps
neither the group nor its store alive. C++ ranks use the same keys (unhang/detail/c10d_cards.hpp):

    unhang/job        in the default group's store: a name, chosen by the first rank to arrive
    unhang/NAME/RANK  in the store under all its prefixes: that rank's card
"""

from __future__ import annotations

import secrets
import socket
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

_PATIENCE = timedelta(seconds=5)
_RECHECK_SECONDS = 0.5


def _stores() -> tuple[Any, Any]:
    """The default group's store, and the one under all its prefixes."""
    store = bare = dist.distributed_c10d._get_default_store()
    while isinstance(bare, PrefixStore):
        bare = bare.underlying_store
    return store, bare


def rendezvous() -> StoreRendezvous | None:
    """None for the backends whose store is only a placeholder."""
    return None if dist.get_backend() in ("mpi", "fake") else StoreRendezvous()


class StoreRendezvous:
    """Each rank overwrites one key, so a restart or a new group needs no cleaning up."""

    def __init__(self) -> None:
        self._rank = dist.get_rank()
        self._job = ""
        self._server: tuple[str, int] | None = None
        self._client: Any = None
        self._answered = 0.0

    def publish(self, card: str) -> None:
        if not card:
            return
        store, bare = _stores()
        # Jobs may share a server under prefixes, which Python cannot read. So the first rank to
        # arrive names the job inside the prefix, and a second client can use that name outside it.
        self._job = store.compare_set("unhang/job", "", secrets.token_hex(8)).decode()
        bare.set(f"unhang/{self._job}/{self._rank}", card)
        if isinstance(bare, TCPStore):
            self._server = (bare.host, bare.port)

    def lookup(self, rank: int) -> bytes | None:
        key = f"unhang/{self._job}/{rank}"
        try:
            # The other kinds of store hold no lock while they wait.
            store = self._own_client(*self._server) if self._server else _stores()[1]
            card: bytes | None = store.get(key) if store.check([key]) else None
        except (OSError, RuntimeError, ValueError):
            # The store goes with the group, or with rank 0. That is no failure of the job.
            self._client = None
            return None
        return card

    def _own_client(self, host: str, port: int) -> Any:
        # c10d logs a C++ stack trace for a server that has gone, so ask quietly first.
        if self._client is None or time.monotonic() - self._answered > _RECHECK_SECONDS:
            socket.create_connection((host, port), _PATIENCE.total_seconds()).close()
            self._answered = time.monotonic()
        if self._client is None:
            self._client = TCPStore(host, port, timeout=_PATIENCE, wait_for_workers=False)
        return self._client
