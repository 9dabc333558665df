"""Makes a loader that Lightning resumes go on at the batch after the last one trained on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from unhang._patches import apply, table

from .history import History


def _ours(combined: Any) -> list[Any]:
    loaders = [] if combined is None else combined.flattened
    return [it for it in loaders if isinstance(getattr(it, "_history", None), History)]


def _resuming(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Lightning never asks for the batch after an epoch's last, and resumes at the next epoch."""

    @functools.wraps(load)
    def load_states(loop: Any) -> None:
        combined, states = loop._combined_loader, loop._combined_loader_states_to_load
        load(loop)
        if not states or not (ours := _ours(combined)):
            return
        # It leaves the states of a checkpoint from an epoch's end unloaded.
        is_at_an_end = bool(loop._combined_loader_states_to_load)
        stateful = [it for it in combined.flattened if hasattr(it, "load_state_dict")]
        if is_at_an_end and len(stateful) == len(states):
            loop._combined_loader_states_to_load = []
            for loader, state in zip(stateful, states, strict=True):
                if any(loader is it for it in ours):
                    # The next epoch may well have other data, and needs no state to be whole.
                    with contextlib.suppress(TypeError, ValueError):
                        loader._history.load(loader, state, strict=False, has_ended=True)
        for loader, limit in zip(combined.flattened, combined.limits, strict=True):
            if any(loader is it for it in ours):
                loader._history.skip_spent_epoch(loader, limit)
        if len(combined.flattened) == 1:
            _count_on_new_ranks(loop.epoch_loop.batch_progress.current, ours[0])

    return load_states


def _count_on_new_ranks(progress: Any, loader: Any) -> None:
    """Lightning ends an epoch by its own count of batches, which the old ranks made."""
    if (left := loader._history.batches_left(loader)) is not None:
        shift = len(loader) - left - progress.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress, name, max(0, getattr(progress, name) + shift))


def _holding(fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Where it knows no length, Lightning takes a batch ahead, which must not count as seen."""

    @functools.wraps(fetch)
    def next_batch(fetcher: Any) -> Any:
        if not fetcher.batches or not (ours := _ours(fetcher._combined_loader)):
            return fetch(fetcher)
        places = [loader._history.place(loader) for loader in ours]
        batch = fetch(fetcher)
        for loader, place in zip(ours, places, strict=True):
            loader._history.held = place if fetcher.batches else None
        return batch

    return next_batch


def install() -> None:
    for patch in (table.LIGHTNING_RESUME, table.PYTORCH_LIGHTNING_RESUME):
        apply.wrap(patch, _resuming)
    for patch in (table.LIGHTNING_FETCH, table.PYTORCH_LIGHTNING_FETCH):
        apply.wrap(patch, _holding)
