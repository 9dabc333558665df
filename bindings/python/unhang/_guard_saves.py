"""Makes the checkpoint writers of PyTorch and its neighbours protected sections.

It imports none of them: each is wrapped when the program does.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import inspect
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from unhang._guard import protect
from unhang._guard_errors import failed_status
from unhang._guard_imports import when_imported

Function = Callable[..., Any]

_DCP = "torch.distributed.checkpoint"
_FOLLOWED = 75  # the exit status of a rank that is not the cause
_POLL_SECONDS = 0.02
_in_flight: set[concurrent.futures.Future[Any]] = set()
# The threads of the async saves that every rank has joined, and which need only time to finish.
_writing: set[int] = set()
_this_thread = threading.local()
os.register_at_fork(after_in_child=_in_flight.clear)
os.register_at_fork(after_in_child=_writing.clear)


def protected(function: Function, collective: bool = False) -> Function:
    """Within another writer it opens no section, as one may call torch.save for each tensor."""

    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        if getattr(_this_thread, "holding", False):
            return function(*args, **kwargs)
        with protect(collective=collective):
            _this_thread.holding = not collective
            try:
                return function(*args, **kwargs)
            finally:
                _this_thread.holding = False

    return save


def _torch_save(function: Function) -> Function:
    to_file = protected(function)

    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor comes through here too, into memory.
        target = args[1] if len(args) > 1 else kwargs.get("f")
        return (function if isinstance(target, io.BytesIO) else to_file)(*args, **kwargs)

    return save


def _needs_other_ranks(arguments: dict[str, Any]) -> bool:
    distributed = sys.modules["torch.distributed"]
    return (
        not arguments.get("no_dist", False)
        and distributed.is_initialized()
        and distributed.get_world_size(arguments.get("process_group")) > 1
    )


def _distributed_save(function: Function) -> Function:
    @functools.wraps(function)
    def save(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        # Without collectives each rank's files are a whole checkpoint, which is worth waiting for.
        collective = _needs_other_ranks(arguments) and arguments.get("use_collectives", True)
        return protected(function, collective)(*args, **kwargs)

    return save


def is_async_save() -> bool:
    return getattr(_this_thread, "is_async", False)


def _run_async(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    _this_thread.is_async = True
    try:
        return function(*args, **kwargs)
    finally:
        _writing.discard(threading.get_ident())


def _note_writing(module: Any) -> None:
    """A save plans with all ranks, and then writes inside this call."""
    all_reduce: Any = getattr(vars(module).get("_DistWrapper"), "all_reduce", None)
    if all_reduce is None:
        return

    @functools.wraps(all_reduce)
    def noting(*args: Any, **kwargs: Any) -> Any:
        if is_async_save():
            _writing.add(threading.get_ident())
        return all_reduce(*args, **kwargs)

    module._DistWrapper.all_reduce = noting


def hold_exit_for_async_saves() -> None:
    """For a rank about to fail. An error leaves its threads alive, so such a save can still end.

    Only the rank that is the cause holds on: after a lost rank the save would wait in vain.
    """
    if not _writing or failed_status() is not None:
        return
    holding = threading.Event()

    def hold() -> None:
        try:
            with protect():
                holding.set()
                while _writing and failed_status() != _FOLLOWED:
                    time.sleep(_POLL_SECONDS)
        finally:
            holding.set()

    with contextlib.suppress(RuntimeError):  # no thread is to be had
        threading.Thread(target=hold, name="unhang-save", daemon=True).start()
        holding.wait()


def _tracking(executor: Any) -> Any:
    """`async_save` hands its work to a new executor, under whichever name it was imported."""

    class Tracking(executor):  # type: ignore[misc]
        def submit(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
            collective = _needs_other_ranks(kwargs)
            future = super().submit(_run_async, protected(function, collective), *args, **kwargs)
            _in_flight.add(future)
            future.add_done_callback(_in_flight.discard)
            return future

    return Tracking


def _wrap(module_name: str, name: str, wrapper: Callable[[Any], Any]) -> None:
    def replace(module: Any) -> None:
        original = vars(module).get(name)
        if original is None:
            return
        setattr(module, name, wrapper(original))
        package = sys.modules.get(module_name.rpartition(".")[0])
        if package is not None and vars(package).get(name) is original:
            setattr(package, name, getattr(module, name))

    when_imported(module_name, replace)


@functools.cache
def track_async_saves() -> None:
    for module in ("state_dict_saver", "_async_thread_executor", "_async_process_executor"):
        _wrap(f"{_DCP}.{module}", "ThreadPoolExecutor", _tracking)
    when_imported(f"{_DCP}.utils", _note_writing)


def wait_for_async_saves() -> None:
    """Destroying the group under one would lose the checkpoint, with no error."""
    while running := [future for future in list(_in_flight) if not future.done()]:
        concurrent.futures.wait(running)


@functools.cache
def protect_saves() -> None:
    track_async_saves()
    _wrap("torch.serialization", "save", _torch_save)
    _wrap(f"{_DCP}.state_dict_saver", "_save_state_dict", _distributed_save)
    _wrap("safetensors.torch", "save_file", protected)
    _wrap("safetensors.numpy", "save_file", protected)
    # Lightning serialises into memory, and writes the file itself.
    _wrap("lightning.fabric.utilities.cloud_io", "_atomic_save", protected)
    _wrap("lightning_fabric.utilities.cloud_io", "_atomic_save", protected)
