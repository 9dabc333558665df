"""Where a loader stands, and the stored form of that. A state is either whole and fits, or refused.

It is a flat dict of numbers and text with fixed keys, so that `torch.save`, JSON and
distributed checkpoints all carry it. tests/formats/ holds samples that must go on loading.
Version 2 adds fields to `detail`, which `_migrate` fills in for version 1.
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

from .messages import warn
from .randomness import States, only_epochs

FORMAT = "unhang.torch.DataLoader"
VERSION = 2
_KEYS = ("format", "version", "epoch", "consumed", "detail")
_CURE = "Load an earlier checkpoint, or leave the loader's state out to start a fresh epoch"


@dataclasses.dataclass
class Start:
    """What an order was drawn from."""

    shared: States  # the global generators
    own: States  # those of the sampler or the dataset
    state: Any = None  # an iterable dataset's own, between epochs


@dataclasses.dataclass
class Share:
    """How far the trainer has got in one worker's part of an epoch."""

    start: Start
    taken: int = 0
    state: Any = None  # the dataset's own, where it has state_dict()
    mark: int | None = None  # of the samples taken
    now: Start | None = None  # a worker process's generators, after the last batch consumed


@dataclasses.dataclass
class Resplit:
    """The earlier parts of an epoch that has been resumed on another number of ranks."""

    parts: list[list[int]]  # for each: the ranks, the batch size, and the batches of each rank
    # What the first part's state knew of the order: its rank, and `Position`'s fields.
    rank: int
    drawn: int
    fingerprint: int | None


@dataclasses.dataclass
class Position:
    """A place inside an epoch. It counts only batches that have reached the trainer."""

    consumed: int = 0
    finished: bool = False
    # Map-style datasets:
    start: Start | None = None
    shuffle_seed: int | None = None
    drawn: int = 0  # batches taken from the sampler
    drained: bool = False  # whether it has said that it has no more
    owed: set[int] = dataclasses.field(default_factory=set)  # drawn and not consumed
    ends: list[Any] = dataclasses.field(default_factory=list)  # the first and last drawn
    fingerprint: int | None = None  # of `ends`, in a loaded state
    resplit: Resplit | None = None
    # Iterable datasets, and worker processes:
    shares: list[Share] = dataclasses.field(default_factory=list)
    turn: int = 0

    def copy(self) -> Position:
        """One that stays where it is."""
        shares = [dataclasses.replace(share) for share in self.shares]
        return dataclasses.replace(self, owed=set(self.owed), shares=shares)


@dataclasses.dataclass
class Saved:
    epoch: int
    layout: dict[str, Any]
    rank: int
    seed: int | None
    base_seed: int | None
    now: Start
    position: Position | None  # None between epochs
    # At either end of an epoch: where the persistent workers stand.
    workers: list[Start] = dataclasses.field(default_factory=list)

    def forget_generators(self, keep_order: bool) -> None:
        """Keeps only what holds for every rank: the counts, the epoch, and perhaps the order."""
        starts = list(self.workers)
        if (position := self.position) is not None:
            position.fingerprint, position.drained = None, False
            if not keep_order:
                position.shuffle_seed = None
                starts += [position.start] if position.start else []
            for share in position.shares:
                share.state = share.mark = share.now = None
                starts.append(share.start)
        samplers = {key: it for key, it in self.now.own.items() if key.startswith("sampler")}
        for start in (self.now, *starts):
            start.shared, start.own, start.state = {}, only_epochs(start.own), None
        self.now.own |= samplers if keep_order else {}


def pack(state: Any) -> str | None:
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


def _start_out(start: Start | None) -> dict[str, Any] | None:
    if start is None:
        return None
    try:
        state = pack(start.state)
    except TypeError as error:
        warn(f"{error}. It is left out of the loader's state between epochs")
        state = None
    return vars(start) | {"state": state}


def _start_in(fields: dict[str, Any]) -> Start:
    return Start(fields["shared"], fields["own"], _unpack(fields["state"]))


def _checksum(state: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([state[key] for key in _KEYS], default=repr).encode())


def encode(saved: Saved) -> dict[str, Any]:
    detail: dict[str, Any] = {
        "layout": saved.layout,
        "rank": saved.rank,
        "seed": saved.seed,
        "base_seed": saved.base_seed,
        "now": _start_out(saved.now),
        "workers": [_start_out(start) for start in saved.workers],
        "position": None,
    }
    if (position := saved.position) is not None:
        detail["position"] = {
            "start": _start_out(position.start),
            "shuffle_seed": position.shuffle_seed,
            "drawn": position.drawn,
            "drained": position.drained,
            "owed": sorted(position.owed),
            "fingerprint": position.fingerprint,
            "resplit": position.resplit and vars(position.resplit),
            "shares": [
                {
                    "start": _start_out(share.start),
                    "taken": share.taken,
                    "state": pack(share.state),
                    "mark": share.mark,
                    "now": _start_out(share.now),
                }
                for share in position.shares
            ],
            "turn": position.turn,
        }
    consumed = position.consumed if position else 0
    values = (FORMAT, VERSION, saved.epoch, consumed, json.dumps(detail))
    state = dict(zip(_KEYS, values, strict=True))
    return state | {"checksum": _checksum(state)}


def _migrate(detail: dict[str, Any]) -> None:
    """From version 1, which knew none of these."""
    detail["layout"] |= {"world size": None, "in_order": None}
    starts = [detail["now"], *detail.setdefault("workers", [])]
    if (position := detail["position"]) is not None:
        position |= {"resplit": None, "drained": False}
        starts += [position["start"]] if position["start"] else []
        for share in position["shares"]:
            share |= {"mark": None, "now": None}
            starts.append(share["start"])
    for start in starts:
        start["state"] = None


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
    if version == 1:
        _migrate(detail)
    detail["now"] = _start_in(detail["now"])
    detail["workers"] = [_start_in(start) for start in detail["workers"]]
    if (position := detail["position"]) is not None:
        position["start"] = position["start"] and _start_in(position["start"])
        position["owed"] = set(position["owed"])
        position["resplit"] = position["resplit"] and Resplit(**position["resplit"])
        for share in position["shares"]:
            share["start"], share["state"] = _start_in(share["start"]), _unpack(share["state"])
            share["now"] = share["now"] and _start_in(share["now"])
        position["shares"] = [Share(**share) for share in position["shares"]]
        detail["position"] = Position(consumed=state["consumed"], **position)
    return Saved(epoch=state["epoch"], **detail)


def check_fits(saved: Saved, layout: dict[str, Any], *names: str) -> None:
    for name in names:
        if saved.layout[name] != layout[name]:
            raise ValueError(
                f"the loader's state was saved with {name} {saved.layout[name]}, but this loader "
                f"has {name} {layout[name]}: use the same {name}, or leave the loader's state out "
                "to start a fresh epoch"
            )
