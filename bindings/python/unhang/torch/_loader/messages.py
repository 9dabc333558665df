"""How the loader warns: at the user's own line, and with the cure."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

USE_PROCESSES = 'pass multiprocessing_context="fork" for worker processes'


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("unhang."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def timed_out(seconds: float | None, what: str) -> RuntimeError:
    return RuntimeError(
        f"DataLoader timed out after {seconds} seconds, waiting for {what}: "
        "raise `timeout`, or pass timeout=0 to wait for as long as it takes"
    )
