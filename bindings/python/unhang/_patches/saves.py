"""Makes the checkpoint writers of PyTorch and its neighbours protected sections."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import sys
import threading
from collections.abc import Callable
from typing import Any

from unhang._guard.marks import protect
from unhang._patches import table
from unhang._patches.apply import wrap

Function = Callable[..., Any]


class _ThisThread(threading.local):
    # The section that holds the exit for this thread's save.
    holding: contextlib.ExitStack | None = None


_this_thread = _ThisThread()


def protected(function: Function, collective: bool = False) -> Function:
    """Within another writer it opens no section, as one may call torch.save for each tensor."""

    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        if _this_thread.holding is not None:
            return function(*args, **kwargs)
        with contextlib.ExitStack() as section:
            section.enter_context(protect(collective=collective))
            try:
                _this_thread.holding = None if collective else section
                return function(*args, **kwargs)
            finally:
                _this_thread.holding = None

    return save


def _torch_save(function: Function) -> Function:
    to_file = protected(function)

    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor comes through here too, into memory.
        target = args[1] if len(args) > 1 else kwargs.get("f")
        return (function if isinstance(target, io.BytesIO) else to_file)(*args, **kwargs)

    return save


def needs_other_ranks(arguments: dict[str, Any]) -> bool:
    distributed = sys.modules["torch.distributed"]
    return (
        not arguments.get("no_dist", False)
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

    @functools.wraps(barrier)
    def wait(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        if (section := _this_thread.holding) is not None and getattr(wrapper, "use_dist", True):
            section.close()
            section.enter_context(protect(collective=True))
        return barrier(wrapper, *args, **kwargs)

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
