"""Which rank this process is. The core reads the launcher's variables."""

from __future__ import annotations

from dataclasses import dataclass, field

from unhang import _arguments, _native

_UNKNOWN = -1


@dataclass(frozen=True)
class Rank:
    """A process's place in its job. What is not known is None."""

    rank: int
    world_size: int | None = None
    local_rank: int | None = None
    source: str = field(default="", compare=False)
    """The variables that were used, such as "RANK, WORLD_SIZE"."""

    def __post_init__(self) -> None:
        _native.check_rank(*numbers(self))


def rank(
    rank: int | None = None, world_size: int | None = None, local_rank: int | None = None
) -> Rank:
    """This process's rank, world size and local rank. With no launcher it is rank 0 of 1.

    Arguments win, and with `rank` given no variable is read. A wrong variable raises ValueError.
    """
    if rank is not None:
        return Rank(rank, world_size, local_rank)
    found, found_size, found_local, source = _native.detect_rank()
    if world_size is None and found_size != _UNKNOWN:
        world_size = found_size
    if local_rank is None and found_local != _UNKNOWN:
        local_rank = found_local
    return Rank(found, world_size, local_rank, source)


def numbers(given: Rank) -> tuple[int, int, int]:
    """The three numbers as the C API takes them."""
    size, local = given.world_size, given.local_rank
    return (
        _arguments.int32(given.rank, "rank", bools=True),
        _UNKNOWN if size is None else _arguments.int32(size, "world_size", 1, bools=True),
        _UNKNOWN if local is None else _arguments.int32(local, "local_rank", bools=True),
    )
