"""Makes a framework's checkpoint of several files one protected section.

One whose model is sharded needs the other ranks throughout, and holds the exit only while a file is
written. Any other holds it from the first file to the last, except while it waits for other ranks.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from unhang import _exit
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.imports import when_imported
from unhang._patches.saves import Function, giving_way, needs_other_ranks, protected, saving

# Accelerate's names for what keeps a part of the state on each rank.
_SHARDING = ("DEEPSPEED", "FSDP", "MEGATRON_LM", "TP", "XLA")


def _has_shards(models: Iterable[Any]) -> bool:
    """The attributes are those of a DTensor, and of a parameter under ZeRO 3 or the first FSDP."""
    return needs_other_ranks({}) and any(
        hasattr(parameter, mark)
        for model in models
        if hasattr(model, "parameters")
        for parameter in model.parameters()
        for mark in ("device_mesh", "ds_id", "_fsdp_flattened")
    )


def _accelerator_gathers(accelerator: Any, *arguments: Any) -> bool:
    if accelerator.num_processes > 1 and accelerator.distributed_type in _SHARDING:
        return True
    return _has_shards([*arguments, *getattr(accelerator, "_models", ())])


def _whole(gathers: Callable[..., bool], save: Function) -> Function:
    @functools.wraps(save)
    def save_whole(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            collective = gathers(self, *args, *kwargs.values())
        except (AttributeError, TypeError):  # A subclass may have left out what the question needs.
            collective = True
        with saving(collective):
            return save(self, *args, **kwargs)

    return save_whole


def _is_finished(checkpoint: str) -> bool:
    """The Trainer writes this file last, and cannot resume without it."""
    try:
        with open(os.path.join(checkpoint, "trainer_state.json"), "rb") as file:
            json.load(file)
    except (FileNotFoundError, ValueError):
        return False
    return True


def _skipping_unfinished(find: Function) -> Function:
    @functools.wraps(find)
    def get_last_checkpoint(folder: Any, *args: Any, **kwargs: Any) -> Any:
        last = find(folder, *args, **kwargs)
        try:
            if last is None or _is_finished(last):
                return last
            names = (re.fullmatch(r"checkpoint-(\d+)", name) for name in os.listdir(folder))
            for name in sorted(filter(None, names), key=lambda name: -int(name[1])):
                if os.path.isdir(path := os.path.join(folder, name[0])) and _is_finished(path):
                    _exit.warn(f"{last} was never finished, so the last checkpoint is {path}")
                    return path
        except OSError:  # Whoever reads the checkpoint will say so.
            pass
        return last

    return get_last_checkpoint


@functools.cache
def protect_checkpoints() -> None:
    def trainer_gathers(trainer: Any, *_: Any) -> bool:
        return _accelerator_gathers(trainer.accelerator, trainer.model)

    wholes: list[tuple[table.Patch, Callable[..., bool]]] = [
        (table.TRAINER_CHECKPOINT, trainer_gathers),
        (table.TRAINER_MODEL, trainer_gathers),
        (table.PRETRAINED, lambda model, *_: _has_shards([model])),
        (table.ACCELERATOR_STATE, _accelerator_gathers),
        (table.ACCELERATOR_MODEL, _accelerator_gathers),
        *((patch, lambda *_: needs_other_ranks({})) for patch in table.COLLECTIVE_SAVES),
    ]
    for patch, gathers in wholes:
        wrap(patch, functools.partial(_whole, gathers))
    wrap(table.TRAINER_STATE, protected)
    wrap(table.LAST_CHECKPOINT, _skipping_unfinished)
    wrap(table.TRAINER_LAST_CHECKPOINT, _skipping_unfinished)
    # On NCCL these two block outside `Work.wait`, which gives way too.
    wrap(table.TRAINER_FLOS, giving_way)
    when_imported(table.ACCELERATOR_STATE.module, lambda _: wrap(table.BARRIER, giving_way))
