"""Makes the checkpoint writers of PyTorch and its neighbours protected sections."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from unhang._guard.marks import protect
from unhang._patches import table
from unhang._patches.apply import wrap

Function = Callable[..., Any]


class _ThisThread(threading.local):
    """A save has one section at a time, of the kind that its innermost part needs."""

    section: contextlib.ExitStack | None = None
    # None outside a save.
    collective: bool | None = None


this_thread = _ThisThread()


def _change_section(collective: bool | None) -> None:
    """The new one opens first, so that no signal gets in between."""
    old, new = this_thread.section, contextlib.ExitStack()
    if collective is not None:
        new.enter_context(protect(collective=collective))
    this_thread.section, this_thread.collective = new, collective
    if old is not None:
        old.close()


@contextlib.contextmanager
def saving(collective: bool) -> Iterator[None]:
    """Within a part of its own kind it changes nothing, as one may save each tensor singly."""
    before = this_thread.collective
    if before is collective:
        yield
        return
    try:
        _change_section(collective)
        yield
    finally:
        _change_section(before)


def protected(function: Function, collective: bool = False) -> Function:
    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        with saving(collective):
            return function(*args, **kwargs)

    return save


def giving_way(collective: Function) -> Function:
    """A save holds nothing while it waits for the other ranks, as a failed one will never come."""

    @functools.wraps(collective)
    def wait(*args: Any, **kwargs: Any) -> Any:
        if this_thread.collective is not False:
            return collective(*args, **kwargs)
        with saving(collective=True):
            return collective(*args, **kwargs)

    return wait


def _torch_save(function: Function) -> Function:
    to_file = protected(function)

    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor comes through here too, into memory.
        target = args[1] if len(args) > 1 else kwargs.get("f")
        return (function if isinstance(target, io.BytesIO) else to_file)(*args, **kwargs)

    return save


def needs_other_ranks(arguments: dict[str, Any]) -> bool:
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed is not None
        and not arguments.get("no_dist", False)
        and distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size(arguments.get("process_group")) > 1
    )


def _distributed_save(function: Function) -> Function:
    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        # Without collectives each rank's files are a whole checkpoint, which is worth waiting for.
        collective = needs_other_ranks(arguments) and arguments.get("use_collectives", True)
        return protected(function, collective)(*args, **kwargs)

    return save


def _last_barrier(barrier: Function) -> Function:
    """This rank's files are written by now, and a rank that has failed will never come."""
    among_ranks = giving_way(barrier)

    @functools.wraps(barrier)
    def wait(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        is_alone = not getattr(wrapper, "use_dist", True)
        return (barrier if is_alone else among_ranks)(wrapper, *args, **kwargs)

    return wait


def protect_saves() -> None:
    wrap(table.TORCH_SAVE, _torch_save)
    wrap(table.DCP_SAVE, _distributed_save)
    wrap(table.DCP_BARRIER, _last_barrier)
    wrap(table.SAFETENSORS_TORCH, protected)
    wrap(table.SAFETENSORS_NUMPY, protected)
    # Lightning serialises into memory, and writes the file itself.
    wrap(table.LIGHTNING_SAVE, protected)
    wrap(table.FABRIC_SAVE, protected)
