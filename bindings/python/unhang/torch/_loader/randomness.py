"""Reads, restores and lends the state of random generators. Every state here is plain JSON."""

from __future__ import annotations

import array
import base64
import contextlib
import ctypes
import random
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch.utils.data._utils import worker as stock_worker

try:
    import numpy as numpy
except ImportError:
    numpy = None  # type: ignore[assignment]

T = TypeVar("T")
States = dict[str, Any]

# After this many draws in a row that use no global generator, a sampler is taken not to need them.
_PATIENCE = 8


def _encode(raw: bytes) -> str:
    return base64.b64encode(raw).decode("ascii")


def _plain(value: Any) -> Any:
    """NumPy's nested state, with its arrays as text."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, numpy.ndarray):
        return [value.dtype.str, _encode(value.tobytes())]
    return value


def _native(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _native(part) for key, part in value.items()}
    if isinstance(value, list):
        return numpy.frombuffer(base64.b64decode(value[1]), dtype=value[0])
    return value


def read_state(source: Any) -> Any:
    """The state of a generator, or None for any other object."""
    if isinstance(source, torch.Generator):
        state = source.get_state()
        return _encode(ctypes.string_at(state.data_ptr(), state.nbytes))
    if source is random or type(source) is random.Random:
        version, words, gauss = source.getstate()
        return [version, _encode(array.array("I", words).tobytes()), gauss]
    if numpy is not None:
        if source is numpy.random or isinstance(source, numpy.random.RandomState):
            return _plain(source.get_state(legacy=False))
        if isinstance(source, numpy.random.Generator):
            return _plain(source.bit_generator.state)
    return None


def write_state(source: Any, state: Any) -> None:
    if isinstance(source, torch.Generator):
        source.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif source is random or isinstance(source, random.Random):
        source.setstate((state[0], tuple(array.array("I", base64.b64decode(state[1]))), state[2]))
    elif isinstance(source, numpy.random.Generator):
        source.bit_generator.state = _native(state)
    else:
        source.set_state(_native(state))


_GLOBALS: dict[str, Any] = {"torch": torch.default_generator, "python": random}
if numpy is not None:
    _GLOBALS["numpy"] = numpy.random
_KINDS: tuple[type, ...] = (torch.Generator,)
_BEHIND_MODULES = [torch.default_generator, random.random.__self__]  # type: ignore[attr-defined]
if numpy is not None:
    _KINDS += (numpy.random.RandomState, numpy.random.Generator)
    _BEHIND_MODULES.append(numpy.random.mtrand._rand)


def is_own_generator(value: Any) -> bool:
    """Whether it is a random generator, and none of the global ones."""
    is_generator = type(value) is random.Random or issubclass(type(value), _KINDS)
    return is_generator and not any(value is shared for shared in _BEHIND_MODULES)


def read_globals(names: Container[str] = _GLOBALS) -> States:
    return {name: read_state(source) for name, source in _GLOBALS.items() if name in names}


def write_globals(states: States) -> None:
    for name in states.keys() & _GLOBALS.keys():
        write_state(_GLOBALS[name], states[name])


def is_epoch(owner: object, name: str, value: Any) -> bool:
    """Only that of a source of samples counts. In a script's options it is the number of epochs."""
    if name not in ("epoch", "_epoch") or type(value) is not int:
        return False
    kind = type(owner)
    is_a_source = any(hasattr(kind, method) for method in ("set_epoch", "__iter__", "__getitem__"))
    return (is_a_source and not issubclass(kind, Mapping)) or kind.__name__ == "detshuffle"


def read_own(owners: Mapping[str, object]) -> States:
    """The generators and the `epoch` that samplers or datasets hold as attributes."""
    states = {}
    for path, owner in owners.items():
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if is_epoch(owner, name, value):
                states[f"{path}.{name}"] = value
            elif is_own_generator(value):
                states[f"{path}.{name}"] = read_state(value)
    return states


def write_own(owners: Mapping[str, object], states: States) -> States:
    """Gives back the states whose generators are not there, as some are made on first use."""
    missing = {}
    for key, state in states.items():
        path, name = key.rsplit(".", 1)
        owner: Any = owners.get(path)
        value = getattr(owner, name, None)
        if isinstance(state, int):
            if value is not None and value != state:
                if hasattr(owner, "set_epoch"):
                    owner.set_epoch(state)
                if getattr(owner, name) != state:
                    setattr(owner, name, state)
        elif is_own_generator(value):
            write_state(value, state)
        else:
            missing[key] = state
    return missing


def only_epochs(states: States) -> States:
    """What is left of `read_own` without the generators."""
    return {key: state for key, state in states.items() if isinstance(state, int)}


class Stream:
    """Private states for the global generators, which take their place inside `lent()`.

    Whoever owns the global generators (the trainer) must be the caller, or wait for it.
    """

    def __init__(self, states: States) -> None:
        self.states = states
        self.is_lent = False
        self._patience = _PATIENCE

    @classmethod
    def for_worker(cls, base_seed: int, worker: int) -> Stream:
        """Seeded as PyTorch seeds a worker process."""
        states = {
            "torch": read_state(torch.Generator().manual_seed(base_seed + worker)),
            "python": read_state(random.Random(base_seed + worker)),
        }
        if numpy is not None:
            words = stock_worker._generate_state(base_seed, worker)  # type: ignore[no-untyped-call]
            states["numpy"] = read_state(numpy.random.RandomState(words))
        return cls(states)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        theirs = read_globals(self.states)
        write_globals(self.states)
        self.is_lent = True
        try:
            yield
        finally:
            self.states = read_globals(self.states)
            self.is_lent = False
            write_globals(theirs)

    def wake(self) -> None:
        self._patience = _PATIENCE

    def draw(self, take: Callable[[], T]) -> T:
        """Calls `take` with the stream lent, until it has shown that it has no use for it."""
        if not self._patience:
            return take()
        before = self.states
        with self.lent():
            taken = take()
        self._patience = self._patience - 1 if self.states == before else _PATIENCE
        return taken


def draw_seed(generator: torch.Generator | None) -> int:
    """Uses up the same random number as the stock loader, so that what follows is the same."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
