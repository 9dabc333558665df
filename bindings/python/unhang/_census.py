"""What is alive in this process, and where its time goes."""

import sys
from typing import NamedTuple

from unhang import _native


class Stats(NamedTuple):
    """A snapshot of one object. Times are in seconds."""

    name: str
    kind: str
    """One of queue, pool, prefetch, map, thread, progress and feed."""
    state: str
    """One of running, closed, cancelled, failed and stuck."""
    age: float
    capacity: int
    """The bound on `queued`, or 2**64 - 1 where there is none."""
    queued: int
    produced: int
    consumed: int
    """Items that the consumer has taken: the position to put in a checkpoint."""
    producer_wait: float
    """Time spent waiting for room. If this grows, the consumer is the slow side."""
    consumer_wait: float
    """Time spent waiting for an item. If this grows, the producer is the slow side."""
    threads: int
    pinned_bytes: int
    device_bytes: int
    id: int


def census() -> list[Stats]:
    """Every live queue, pool, prefetcher, map, bar and feed, from any language in this process."""
    return [Stats(*row) for row in _native.census()]


def cancel_all() -> None:
    """Cancels everything in the census, and does not wait. Objects made afterwards work."""
    jobs = sys.modules.get("unhang._flow.jobs")  # Loaded with the first Pool.
    dropped = jobs.unstarted_jobs() if jobs and hasattr(jobs, "unstarted_jobs") else []
    _native.cancel_all()
    for workers, future in dropped:  # Their waiters must not depend on a worker coming free.
        workers.drop(future)
