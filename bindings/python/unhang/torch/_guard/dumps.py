"""Writes the flight recorder's dump when the job fails, if the user has asked PyTorch for dumps.

PyTorch writes one at its own timeout, which a job that the guard ends never reaches.
"""

from __future__ import annotations

import contextlib
import os
import threading

import torch.distributed as dist

from unhang import _exit
from unhang._guard.errors import failed_status
from unhang._guard.torch_variables import dump_prefix, is_on, wants_dump
from unhang.torch._guard import counts, recorder

_lock = threading.Lock()
# This rank and its recorders, while a dump is owed. A `finally` may destroy the groups before it.
_owed: tuple[int, list[str | None]] | None = None


def expect() -> None:
    """Call it once there is a default group."""
    global _owed
    if wants_dump():
        backends = counts.backends_of(dist.group.WORLD)
        # A rank has one file, and a GPU's calls matter more.
        sources = sorted(map(recorder.source_of, backends), key=lambda source: source == "gloo")
        _owed = (dist.get_rank(), [it for it in sources if it is None or recorder.RECORDS_GLOO])


def write() -> None:
    """Once. A second caller waits for the first."""
    global _owed
    if _owed is None or failed_status() is None:
        return
    with _lock:
        owed, _owed = _owed, None
        try:
            if owed is not None and owed[1]:
                _write(*owed)
        except Exception as error:
            _exit.warn(f"the flight recorder's dump was not written: {error}")


def _write(rank: int, sources: list[str | None]) -> None:
    source = next((each for each in sources[:-1] if recorder.read(each)), sources[-1])
    wants_stacks = is_on("TORCH_INCLUDE_STACK_TRACE") is not False
    if wants_stacks and not recorder.are_stacks_cheap():  # the process may end meanwhile
        _write_file(rank, source, stacks=False)
    _write_file(rank, source, stacks=wants_stacks)


def _write_file(rank: int, source: str | None, *, stacks: bool) -> None:
    only_open = bool(is_on("TORCH_INCLUDE_ONLY_ACTIVE"))
    prefix = dump_prefix()
    if prefix is None and source is not None and hasattr(recorder.native, "_dump_fr_trace_file"):
        recorder.native._dump_fr_trace_file(rank, True, stacks, only_open, source)
        return
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = f"{prefix or os.path.join(cache, 'torch', 'comm_lib_trace_rank_')}{rank}"
    dump = recorder.pickled(source, stacks=stacks, only_open=only_open)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    # PyTorch's analyser reads every file with that prefix, so the unfinished one has another.
    draft = os.path.join(os.path.dirname(path), f".unhang-{os.getpid()}-{rank}")
    with open(draft, "wb") as file:
        file.write(dump)
    os.replace(draft, path)
