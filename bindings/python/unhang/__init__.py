"""Stops training jobs properly: nothing hangs, nothing leaks, the first error is never lost."""

from unhang import _exit, _lazy, _native  # noqa: F401
from unhang._errors import (
    Cancelled,
    Closed,
    Cycle,
    Error,
    Exhausted,
    Forked,
    PeerFailed,
    Unavailable,
)
from unhang._paths import get_cmake_dir, get_include, get_library

__version__ = _native.version()

__all__ = [
    "Answer",
    "Cancelled",
    "Closed",
    "Cycle",
    "Error",
    "Exhausted",
    "Forked",
    "Guard",
    "PeerFailed",
    "Pool",
    "Queue",
    "Rank",
    "Stats",
    "Stream",
    "Unavailable",
    "cancel_all",
    "cancelled",
    "census",
    "current_guard",
    "get_cmake_dir",
    "get_include",
    "get_library",
    "guard",
    "guarded",
    "install",
    "label",
    "once",
    "prefetch",
    "progress",
    "protect",
    "rank",
    "status",
    "step",
    "worker_index",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unhang._census import Stats, cancel_all, census
    from unhang._flow.once import once
    from unhang._flow.pool import Pool
    from unhang._flow.queue import Queue
    from unhang._flow.stream import Stream, prefetch
    from unhang._flow.worker import cancelled, worker_index
    from unhang._guard.guard import Guard, current_guard, guard
    from unhang._guard.marks import label, protect, step
    from unhang._progress import progress
    from unhang._rank import Rank, rank
    from unhang._run.launched import guarded, install
    from unhang._status import Answer, status
else:
    _HOMES = {
        **dict.fromkeys(["Stats", "cancel_all", "census"], "_census"),
        **dict.fromkeys(["Guard", "current_guard", "guard"], "_guard.guard"),
        **dict.fromkeys(["label", "protect", "step"], "_guard.marks"),
        **dict.fromkeys(["Rank", "rank"], "_rank"),
        **dict.fromkeys(["Answer", "status"], "_status"),
        **dict.fromkeys(["Stream", "prefetch"], "_flow.stream"),
        **dict.fromkeys(["cancelled", "worker_index"], "_flow.worker"),
        **dict.fromkeys(["guarded", "install"], "_run.launched"),
        "once": "_flow.once",
        "Pool": "_flow.pool",
        "progress": "_progress",
        "Queue": "_flow.queue",
        "compat": "compat",
        "cuda": "cuda",
    }
    __getattr__ = _lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
