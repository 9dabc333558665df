"""Other threads' frames, in a form that is safe to read whether or not there is a GIL.

Without one, following `f_back` or reading `f_locals` while that thread runs can crash the process.
"""

from __future__ import annotations

import sys
from types import FrameType, SimpleNamespace
from typing import Any

from unhang import _native

# A wait's own frame, and its caller's.
_WITH_VARIABLES = 2


def innermost(thread: int) -> FrameType | None:
    """Where the thread with that `get_ident` is. Only the first two frames may have `f_locals`."""
    if not hasattr(_native, "frame_chain"):
        return sys._current_frames().get(thread)
    copy: Any = None
    for frame, line, instruction, names in reversed(_native.frame_chain(thread, _WITH_VARIABLES)):
        copy = SimpleNamespace(
            f_code=frame.f_code, f_lineno=line, f_lasti=instruction, f_locals=names, f_back=copy
        )
    return copy  # type: ignore[no-any-return]


def outermost(thread: int) -> FrameType | None:
    """The frame that the thread started in, itself and not a copy."""
    if hasattr(_native, "frame_chain"):
        # No variable holds the chain: this call's own frame may be in it, which would be a cycle.
        return next((row[0] for row in _native.frame_chain(thread, 0)[-1:]), None)
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    return frame
