"""Tells how worker threads use the global generators, which a process would have to itself."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ..randomness import Stream, numpy, write_state

# How many random words one worker may be ahead of another, and still be seen to share its seed.
_LEAD_WORDS = 1 << 20


def _torch_seed(state: Any) -> int:
    generator = torch.Generator()
    write_state(generator, state)
    return generator.initial_seed()


def _next_words(name: str, state: Any, count: int) -> bytes:
    source: Any = random.Random() if name == "python" else numpy.random.RandomState()
    write_state(source, state)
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


def initial_seed(stream: Stream) -> int:
    """What `torch.initial_seed()` gives while the stream is lent."""
    if stream.is_lent:
        return torch.default_generator.initial_seed()
    return _torch_seed(stream.states["torch"])


def _restores_a_global(frame: FrameType, event: str, called: Any) -> bool:
    if event == "c_call":
        owner = getattr(called, "__self__", None)
        is_global = owner is torch.default_generator or owner is vars(random)["_inst"]
        return is_global and called.__name__ in ("set_state", "setstate")
    # NumPy's calls cause no event, so the code that names them has to do.
    names = frame.f_code.co_names
    if event != "call" or numpy is None or "set_state" not in names:
        return False
    known = map(frame.f_globals.get, names)
    return "random" in names or any(
        it is numpy.random or it is numpy.random.set_state for it in known
    )


@contextlib.contextmanager
def noticing_restores(notice: Callable[[], None]) -> Iterator[None]:
    """Calls `notice` if this thread puts a global generator's state back, which leaves no trace."""
    profiler = sys.getprofile()

    def look(frame: FrameType, event: str, called: Any) -> None:
        if _restores_a_global(frame, event, called):
            sys.setprofile(profiler)
            notice()

    sys.setprofile(look)
    try:
        yield
    finally:
        sys.setprofile(profiler)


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
