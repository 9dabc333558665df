"""Makes the checkpoint writers of PyTorch and its neighbours protected sections.

It imports none of them: each is wrapped when the program does.
"""

from __future__ import annotations

import functools
import inspect
import io
import sys
import threading
from collections.abc import Callable
from typing import Any

from unhang._guard.marks import protect
from unhang._patches.imports import when_imported

Function = Callable[..., Any]

DCP = "torch.distributed.checkpoint"
_this_thread = threading.local()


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


def needs_other_ranks(arguments: dict[str, Any]) -> bool:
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
        collective = needs_other_ranks(arguments) and arguments.get("use_collectives", True)
        return protected(function, collective)(*args, **kwargs)

    return save


def wrap(module_name: str, name: str, wrapper: Callable[[Any], Any]) -> None:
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
def protect_saves() -> None:
    wrap("torch.serialization", "save", _torch_save)
    wrap(f"{DCP}.state_dict_saver", "_save_state_dict", _distributed_save)
    wrap("safetensors.torch", "save_file", protected)
    wrap("safetensors.numpy", "save_file", protected)
    # Lightning serialises into memory, and writes the file itself.
    wrap("lightning.fabric.utilities.cloud_io", "_atomic_save", protected)
    wrap("lightning_fabric.utilities.cloud_io", "_atomic_save", protected)
