"""Reads PyTorch's flight recorders. Each backend has its own, and holds only its latest calls."""

from __future__ import annotations

import json
import pickle
import threading
from typing import Any, NamedTuple

import torch
from torch._C import _distributed_c10d

from unhang._guard.torch_variables import is_on

native: Any = _distributed_c10d

RECORDS_GLOO = hasattr(native, "_dump_fr_trace_json")
_WITH_STACKS = 64

# A file and a line for each frame, the innermost first.
Stack = tuple[tuple[str, int], ...]


class Entry(NamedTuple):
    group: str
    group_id: int
    collectives: int
    """How many the group had entered, with this call."""
    transfers: int
    is_transfer: bool
    is_open: bool
    is_on_gpu: bool
    has_lost_older: bool
    stack: Stack
    """Only of the open calls and the latest, while any is open, and where it is cheap to get."""
    fields: dict[str, Any]


def source_of(backend: Any) -> str | None:
    """The name of its recorder. The older NCCL's has none."""
    return None if type(backend) is getattr(native, "ProcessGroupNCCL", None) else backend.name()


def _dump(form: str, source: str | None, *arguments: bool) -> Any:
    if source is None:
        return getattr(native, f"_dump_nccl_trace{form}")(*arguments)
    which = {} if source == "gloo" else {"backend": source}
    return getattr(native, f"_dump_fr_trace{form}")(*arguments, **which)


def pickled(source: str | None, *, stacks: bool, only_open: bool = False) -> bytes:
    return bytes(_dump("", source, True, stacks, only_open))


def are_stacks_cheap() -> bool:
    """To name frames torch imports Inductor, and for C++ it runs addr2line. Each takes seconds."""
    names = ("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK")
    return "_inductor" in vars(torch) and not is_on(*names)


def uses_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def _use_the_ranks_device() -> None:
    """A recorder queries CUDA events, and a new thread would make a context on GPU 0 for that."""
    if any(thread.ident == threading.get_ident() for thread in threading.enumerate()):
        return  # the program's own keeps its device
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)
    if has_context and uses_gpu() and not has_context(torch.cuda.current_device()):
        torch.cuda.set_device(next(filter(has_context, range(torch.cuda.device_count())), -1))


def read(source: str | None) -> list[Entry]:
    """The oldest first. Empty if the recorder is off, or if this release has no such recorder."""
    is_on_gpu = source is None or "ccl" in source
    try:
        if is_on_gpu:
            _use_the_ranks_device()
        listed = json.loads(_dump("_json", source, True, False)).get("entries", [])
        end_batches(listed)
        wants_stacks = are_stacks_cheap() and any(map(_is_open, listed))
        stacks = _stacks(source) if wants_stacks else {}
    except (AttributeError, RuntimeError, TypeError):
        return []
    return [
        Entry(
            group=fields["process_group"][0],
            group_id=fields["pg_id"],
            collectives=fields["collective_seq_id"],
            transfers=fields["p2p_seq_id"],
            is_transfer=fields["is_p2p"],
            is_open=_is_open(fields),
            is_on_gpu=is_on_gpu,
            has_lost_older=listed[0]["record_id"] > 0,
            stack=stacks.get(fields["record_id"], ()),
            fields=fields,
        )
        for fields in listed
    ]


def _is_open(fields: dict[str, Any]) -> bool:
    return not fields["retired"] and fields["state"] != "completed"


def end_batches(listed: list[dict[str, Any]]) -> None:
    """NCCL never retires the calls of a batch, but only the "coalesced" entry that follows them."""
    batches: dict[int, dict[str, Any]] = {}
    for fields in reversed(listed):
        batch = batches.pop(fields["pg_id"], None)
        if fields["profiling_name"].endswith(":coalesced"):
            batches[fields["pg_id"]] = fields
        elif batch is not None and _is_open(fields) and _is_in(batch, fields):
            fields["retired"] = not _is_open(batch)
            batches[fields["pg_id"]] = batch


def _is_in(batch: dict[str, Any], fields: dict[str, Any]) -> bool:
    return all(fields[key] == batch[key] for key in ("is_p2p", "collective_seq_id"))


def _stacks(source: str | None) -> dict[int, Stack]:
    listed = pickle.loads(pickled(source, stacks=True)).get("entries", [])
    return {
        fields["record_id"]: tuple((frame["filename"], frame["line"]) for frame in fields["frames"])
        for fields in (*filter(_is_open, listed), *listed[-_WITH_STACKS:])
    }
