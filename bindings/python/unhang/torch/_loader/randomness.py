"""Reads, restores and lends the state of random generators. Every state here is plain JSON."""

from __future__ import annotations

import array
import base64
import contextlib
import copy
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
# How many random words one worker may be ahead of another, and still be seen to share its seed.
_LEAD_WORDS = 1 << 20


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


def _read(source: Any) -> Any:
    """The state of a generator, or None for any other object."""
    if isinstance(source, torch.Generator):
        return _encode(bytes(source.get_state().tolist()))
    if source is random or type(source) is random.Random:
        version, words, gauss = source.getstate()
        return [version, _encode(array.array("I", words).tobytes()), gauss]
    if numpy is not None:
        if source is numpy.random or isinstance(source, numpy.random.RandomState):
            return _plain(source.get_state(legacy=False))
        if isinstance(source, numpy.random.Generator):
            return _plain(source.bit_generator.state)
    return None


def _write(source: Any, state: Any) -> None:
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


def read_globals(names: Container[str] = _GLOBALS) -> States:
    return {name: _read(source) for name, source in _GLOBALS.items() if name in names}


def _write_globals(states: States) -> None:
    for name in states.keys() & _GLOBALS.keys():
        _write(_GLOBALS[name], states[name])


def read_own(owners: Mapping[str, object]) -> States:
    """The generators and the `epoch` that samplers or datasets hold as attributes."""
    states = {}
    for path, owner in owners.items():
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            state = value if name in ("epoch", "_epoch") and type(value) is int else _read(value)
            if state is not None and not any(value is shared for shared in _GLOBALS.values()):
                states[f"{path}.{name}"] = state
    return states


def write_own(owners: Mapping[str, object], states: States) -> None:
    for key, state in states.items():
        path, name = key.rsplit(".", 1)
        owner: Any = owners.get(path)
        value = getattr(owner, name, None)
        if isinstance(state, int):
            if value is not None and value != state:
                if hasattr(owner, "set_epoch"):
                    owner.set_epoch(state)
                setattr(owner, name, state)
        elif _read(value) is not None:
            _write(value, state)


def only_epochs(states: States) -> States:
    """What is left of `read_own` without the generators."""
    return {key: state for key, state in states.items() if isinstance(state, int)}


def _torch_seed(state: Any) -> int:
    generator = torch.Generator()
    _write(generator, state)
    return generator.initial_seed()


def _next_words(name: str, state: Any, count: int) -> bytes:
    source: Any = random.Random() if name == "python" else numpy.random.RandomState()
    _write(source, state)
    return bytes(source.randbytes(4 * count) if name == "python" else source.bytes(4 * count))


def share_a_seed(name: str, first: Any, second: Any) -> bool:
    """Whether two states of one global generator are places in the same sequence."""
    if name == "torch":
        return _torch_seed(first) == _torch_seed(second)
    # The others do not keep their seed, so look for the one's next numbers among the other's.
    return any(
        _next_words(name, ahead, 4) in _next_words(name, behind, _LEAD_WORDS)
        for behind, ahead in ((first, second), (second, first))
    )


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
            "torch": _read(torch.Generator().manual_seed(base_seed + worker)),
            "python": _read(random.Random(base_seed + worker)),
        }
        if numpy is not None:
            words = stock_worker._generate_state(base_seed, worker)  # type: ignore[no-untyped-call]
            states["numpy"] = _read(numpy.random.RandomState(words))
        return cls(states)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        theirs = read_globals(self.states)
        _write_globals(self.states)
        self.is_lent = True
        try:
            yield
        finally:
            self.states = read_globals(self.states)
            self.is_lent = False
            _write_globals(theirs)

    def initial_seed(self) -> int:
        """What `torch.initial_seed()` gives while this is lent."""
        if self.is_lent:
            return torch.default_generator.initial_seed()
        return _torch_seed(self.states["torch"])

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


@contextlib.contextmanager
def accelerator_seeds_kept() -> Iterator[None]:
    """Undoes what `torch.manual_seed` does to the GPUs, and starts none of them."""
    with contextlib.ExitStack() as undo:
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():
                undo.callback(backend.set_rng_state_all, backend.get_rng_state_all())
            elif (waiting := getattr(backend, "_lazy_seed_tracker", None)) is not None:
                # A seed is only noted until the device starts.
                undo.callback(vars(waiting).update, copy.copy(vars(waiting)))
        yield


def draw_seed(generator: torch.Generator | None) -> int:
    """Uses up the same random number as the stock loader, so that what follows is the same."""
    return int(torch.empty((), dtype=torch.int64).random_(generator=generator).item())
