"""Keeps the loader inside the wrapper that Accelerate makes, which would hold a stock one.

The wrapper takes batches ahead, and its state is that of the last batch that it has passed on.
"""

from __future__ import annotations

import functools
import json
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from unhang._patches import apply, table

from . import survey
from .history import History
from .messages import warn
from .state import decode


def is_prepared(loader: Any) -> bool:
    return "base_dataloader" in survey.attributes(loader)


def _history(loader: Any) -> History | None:
    history = getattr(loader, "_history", None)  # a wrapper hands this on
    return history if isinstance(history, History) else None


def _dispatches(wrapper: Any) -> bool:
    """Whether rank 0 loads every rank's batches."""
    return hasattr(wrapper, "_fetch_batches")


def adopt(wrapper: Any, loader: Any) -> Any:
    wrapper.base_dataloader = loader
    loader._history.reads_for_all_ranks = _dispatches(wrapper)
    return wrapper


def _forward(*args: Any, _unhang_wrapper: Any, **kwargs: Any) -> Any:
    return _unhang_wrapper(*args, **kwargs)


def _rebuilding(from_loader: Callable[..., Any], function: Any) -> Any:
    """Changes the function's code, not its name, to reach those who have already imported it."""
    build = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    build.__kwdefaults__ = function.__kwdefaults__

    def rebuild(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if _history(dataloader) is None:
            return build(dataloader, *args, **kwargs)
        if kwargs.get("use_stateful_dataloader"):
            kwargs["use_stateful_dataloader"] = False  # this one is, with no help from torchdata
        built = build(dataloader, *args, **kwargs)
        source = dataloader.base_dataloader if is_prepared(dataloader) else dataloader
        if not isinstance(built, torch.utils.data.DataLoader):
            warn("Accelerate has put a stock DataLoader in place of unhang's, as it does for XLA")
            return built
        ours = from_loader(built, device=source.device, replay=source.replay)
        ours._history.follow(source._history)
        return ours

    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__, function.__wrapped__ = {"_unhang_wrapper": rebuild}, build
    return function


def _for_ours(ours: Callable[..., Any]) -> Callable[[Any], Any]:
    """Makes a wrapper of a method, which calls `ours(method, self, ...)` if it holds our loader."""

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if _history(self) is None:
                return method(self, *args, **kwargs)
            return ours(method, self, *args, **kwargs)

        return call

    return wrap


def _begin(begin: Callable[[Any], None], wrapper: Any) -> None:
    """Trainer resumes with a new loader, and tells only the wrapper which epoch it is."""
    begin(wrapper)
    if hasattr(wrapper, "iteration"):
        seed = (wrapper.generator or torch.default_generator).initial_seed()
        wrapper._history.count_from(wrapper.iteration, seed)


def _hold(wrapper: Any) -> None:
    place = wrapper._history.place(wrapper.base_dataloader)
    wrapper._history.held = None if wrapper.end_of_dataloader else place


def _before_a_batch(_: object, wrapper: Any) -> None:
    if wrapper.end_of_dataloader or not _dispatches(wrapper):
        _hold(wrapper)


def _before_a_dispatch(fetch: Callable[..., Any], wrapper: Any, batches: Any) -> Any:
    """Rank 0 takes a batch for every rank, and they count as one."""
    _hold(wrapper)
    return fetch(wrapper, batches)


def _state_dict(_: object, wrapper: Any) -> dict[str, Any]:
    state: dict[str, Any] = wrapper.base_dataloader.state_dict()
    return state


def _load_state_dict(
    _: object, wrapper: Any, state: Mapping[str, Any], strict: bool = True
) -> None:
    wrapper.base_dataloader.load_state_dict(state, strict)
    wrapper.iteration = wrapper.base_dataloader.epoch


def _save(accelerator: Any, wrapper: Any, _models: object, _weights: object, folder: Any) -> None:
    path = _file(accelerator, wrapper, folder, accelerator.process_index)
    path.write_text(json.dumps(wrapper.state_dict()))


def _load(accelerator: Any, wrapper: Any, _models: object, folder: Any) -> None:
    own, first = (_file(accelerator, wrapper, folder, n) for n in (accelerator.process_index, 0))
    if not own.exists() and not first.exists():
        warn(
            f"{folder} holds no state of an unhang DataLoader, so its epoch begins again. To "
            "resume from a StatefulDataLoader's state, prepare a stock DataLoader"
        )
        return
    state = json.loads((first if first.exists() else own).read_text())
    # With another number of ranks, a rank's own file is missing or from an older save.
    if own.exists() and decode(state).layout["world size"] == accelerator.num_processes:
        state = json.loads(own.read_text())
    wrapper.load_state_dict(state)


def _file(accelerator: Any, wrapper: Any, folder: Any, rank: int) -> Path:
    number = next(at for at, known in enumerate(accelerator._dataloaders) if known is wrapper)
    return Path(folder, f"unhang_loader_{number}_rank_{rank}.json")


def _saving_states(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """Each rank gets a file of its own. Accelerate would have them all write the same one."""

    @functools.wraps(prepare)
    def prepare_data_loader(accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        known = len(accelerator._dataloaders)
        wrapper = prepare(accelerator, *args, **kwargs)
        is_new = len(accelerator._dataloaders) > known
        if is_new and accelerator.use_stateful_dataloader and _history(wrapper) is not None:
            accelerator.register_save_state_pre_hook(functools.partial(_save, accelerator, wrapper))
            accelerator.register_load_state_pre_hook(functools.partial(_load, accelerator, wrapper))
        return wrapper

    return prepare_data_loader


def install(from_loader: Callable[..., Any]) -> None:
    for patch in (table.ACCELERATE_PREPARE, table.ACCELERATE_SKIP):
        apply.wrap(patch, functools.partial(_rebuilding, from_loader))
    apply.wrap(table.ACCELERATE_BEGIN, _for_ours(_begin))
    apply.wrap(table.ACCELERATE_NOTE_STATE, _for_ours(_before_a_batch))
    apply.wrap(table.ACCELERATE_DISPATCH, _for_ours(_before_a_dispatch))
    apply.wrap(table.ACCELERATE_STATE, _for_ours(_state_dict))
    apply.wrap(table.ACCELERATE_LOAD_STATE, _for_ours(_load_state_dict))
    apply.wrap(table.ACCELERATOR_PREPARE, _saving_states)
