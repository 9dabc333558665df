"""Where a loader stands, and the stored form of that. A state is either whole and fits, or refused.

Version 1 is a flat dict of numbers and text with fixed keys, so that `torch.save`, JSON and
distributed checkpoints all carry it. tests/formats/ holds samples that must go on loading.
"""

from __future__ import annotations

import base64
import dataclasses
import io
import json
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from .randomness import States, only_epochs

FORMAT = "unhang.torch.DataLoader"
VERSION = 1
_KEYS = ("format", "version", "epoch", "consumed", "detail")
_CURE = "Load an earlier checkpoint, or leave the loader's state out to start a fresh epoch"


@dataclasses.dataclass
class Start:
    """What an order was drawn from."""

    shared: States  # the global generators
    own: States  # those of the sampler or the dataset


@dataclasses.dataclass
class Share:
    """How far the trainer has got in one worker's pass over an iterable dataset."""

    start: Start
    taken: int = 0
    state: Any = None  # the dataset's own, where it has state_dict()


@dataclasses.dataclass
class Position:
    """A place inside an epoch. It counts only batches that have reached the trainer."""

    consumed: int = 0
    finished: bool = False
    # Map-style datasets:
    start: Start | None = None
    shuffle_seed: int | None = None
    drawn: int = 0  # batches taken from the sampler
    owed: set[int] = dataclasses.field(default_factory=set)  # drawn and not consumed
    ends: list[Any] = dataclasses.field(default_factory=list)  # the first and last drawn
    fingerprint: int | None = None  # of `ends`, in a loaded state
    # Iterable datasets:
    shares: list[Share] = dataclasses.field(default_factory=list)
    turn: int = 0


@dataclasses.dataclass
class Saved:
    epoch: int
    layout: dict[str, Any]
    rank: int
    seed: int | None
    base_seed: int | None
    now: Start
    position: Position | None  # None between epochs
    # At either end of an epoch: where the persistent workers of an iterable dataset stand.
    workers: list[Start] = dataclasses.field(default_factory=list)

    def forget_generators(self) -> None:
        """Keeps only what holds for every rank: the counts and the epoch."""
        starts = [self.now, *self.workers]
        if self.position is not None:
            self.position.fingerprint = self.position.shuffle_seed = None
            starts += [self.position.start] if self.position.start else []
            for share in self.position.shares:
                share.state = None
                starts.append(share.start)
        for start in starts:
            start.shared, start.own = {}, only_epochs(start.own)


def _pack(state: Any) -> str | None:
    if state is None:
        return None
    buffer = io.BytesIO()
    try:
        torch.save(state, buffer)
        text = base64.b64encode(buffer.getvalue()).decode("ascii")
        _unpack(text)
    except Exception as error:
        raise TypeError(
            "the dataset's state_dict() could not be loaded again under weights_only=True: "
            "make it of tensors, numbers, strings, lists and dicts"
        ) from error
    return text


def _unpack(text: str | None) -> Any:
    return text and torch.load(io.BytesIO(base64.b64decode(text)), weights_only=True)


def _checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([state[key] for key in _KEYS], default=repr).encode())


def encode(saved: Saved) -> dict[str, Any]:
    detail = {
        "layout": saved.layout,
        "rank": saved.rank,
        "seed": saved.seed,
        "base_seed": saved.base_seed,
        "now": vars(saved.now),
        "position": None,
    }
    if saved.workers:
        detail["workers"] = [vars(start) for start in saved.workers]
    if (position := saved.position) is not None:
        detail["position"] = {
            "start": position.start and vars(position.start),
            "shuffle_seed": position.shuffle_seed,
            "drawn": position.drawn,
            "owed": sorted(position.owed),
            "fingerprint": position.fingerprint,
            "shares": [
                {"start": vars(share.start), "taken": share.taken, "state": _pack(share.state)}
                for share in position.shares
            ],
            "turn": position.turn,
        }
    consumed = position.consumed if position else 0
    values = (FORMAT, VERSION, saved.epoch, consumed, json.dumps(detail))
    state = dict(zip(_KEYS, values, strict=True))
    return state | {"checksum": _checksum(state)}


def decode(state: Any) -> Saved:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_state_dict() takes the dict that state_dict() gave, not {type(state).__name__}"
        )
    if str(state.get("format")) != FORMAT:
        raise ValueError(
            f"this is not the state of an {FORMAT}, or it is damaged (its keys are "
            f"{list(state)[:8]}): pass the dict that the loader's state_dict() gave"
        )
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"the loader's state has format version {version}, newer than the {VERSION} that this "
            "unhang reads: run `pip install --upgrade unhang`"
        )
    if missing := [key for key in (*_KEYS, "checksum") if key not in state]:
        raise ValueError(f"the loader's state is damaged: it has no {missing[0]!r}. {_CURE}")
    if str(state["checksum"]) != str(_checksum(state)):
        raise ValueError(f"the loader's state is damaged: its checksum does not match. {_CURE}")
    detail = json.loads(state["detail"])
    detail["now"] = Start(**detail["now"])
    detail["workers"] = [Start(**start) for start in detail.get("workers", ())]
    if (position := detail["position"]) is not None:
        position["start"] = position["start"] and Start(**position["start"])
        position["owed"] = set(position["owed"])
        position["shares"] = [
            Share(Start(**share["start"]), share["taken"], _unpack(share["state"]))
            for share in position["shares"]
        ]
        detail["position"] = Position(consumed=state["consumed"], **position)
    return Saved(epoch=state["epoch"], **detail)


def check_fits(saved: Saved, layout: dict[str, Any]) -> None:
    """Between epochs only the dataset must be the same; inside one, so must the batches."""
    for name in layout if saved.position else ("dataset kind", "dataset size"):
        if saved.layout[name] != layout[name]:
            raise ValueError(
                f"the loader's state was saved with {name} {saved.layout[name]}, but this loader "
                f"has {name} {layout[name]}: use the same {name}, or leave the loader's state out "
                "to start a fresh epoch"
            )
