"""What a probe returns, field for field as ext/guard_calls.c reads it.

`unhang_call` and `unhang_group` in unhang.h say what each field means.
"""

from __future__ import annotations

from typing import NamedTuple

from unhang._guard.options import UNKNOWN


class Call(NamedTuple):
    operation: int
    number: int
    state: int
    peer: int = UNKNOWN
    tag: int = UNKNOWN
    size: int = 0
    datatype: str = ""
    doubts: int = 0
    site: bytes = b""


class Group(NamedTuple):
    name: str
    entered: int
    awaited: int = 0
    members: bytes = b""
    """An array of int32."""
    rank: int = 0
    doubts: int = 0
    calls: tuple[Call, ...] = ()


# The count of all calls, and the groups.
Probed = tuple[int, list[Group]]
