"""Collation on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def collate_on_host(collate: Callable[[Any], Any], samples: Any) -> Any:
    return collate(samples)
