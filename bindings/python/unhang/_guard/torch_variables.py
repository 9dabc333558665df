"""What PyTorch's variables ask of its flight recorder. It is known before torch is loaded."""

from __future__ import annotations

import os


def _first_set(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def is_on(*names: str) -> bool | None:
    """By the first of these variables that is set."""
    value = _first_set(*names)
    return None if value is None else value.lower() in ("1", "y", "yes", "t", "true")


def dump_prefix() -> str | None:
    return _first_set("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def wants_dump() -> bool:
    switch = is_on("TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    return dump_prefix() is not None if switch is None else switch
