"""Stops training jobs properly: nothing hangs, nothing leaks, the first error is never lost."""

from unhang import _exit, _lazy, _native  # noqa: F401
from unhang._errors import Cancelled, Closed, Cycle, Error, Exhausted, Forked, Unavailable
from unhang._paths import get_cmake_dir, get_include, get_library

__version__ = _native.version()

__all__ = [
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
    "label",
    "once",
    "prefetch",
    "progress",
    "protect",
    "rank",
    "step",
    "worker_index",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unhang._census import Stats, cancel_all, census
    from unhang._guard import Guard, PeerFailed, current_guard, guard
    from unhang._guard_marks import label, protect, step
    from unhang._once import once
    from unhang._pool import Pool
    from unhang._progress import progress
    from unhang._queue import Queue
    from unhang._rank import Rank, rank
    from unhang._stream import Stream, prefetch
    from unhang._worker import cancelled, worker_index
else:
    _HOMES = {
        **dict.fromkeys(["Stats", "cancel_all", "census"], "_census"),
        **dict.fromkeys(["Guard", "PeerFailed", "current_guard", "guard"], "_guard"),
        **dict.fromkeys(["label", "protect", "step"], "_guard_marks"),
        **dict.fromkeys(["Rank", "rank"], "_rank"),
        **dict.fromkeys(["Stream", "prefetch"], "_stream"),
        **dict.fromkeys(["cancelled", "worker_index"], "_worker"),
        "once": "_once",
        "Pool": "_pool",
        "progress": "_progress",
        "Queue": "_queue",
        "compat": "compat",
        "cuda": "cuda",
    }
    __getattr__ = _lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
