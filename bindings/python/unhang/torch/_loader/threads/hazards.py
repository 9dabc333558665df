"""Notices where sharing one process can make threads give other batches than processes would.

It only looks, and only at the start of a loader's first pass. What may change a batch gets a
warning, what would lose samples gets an error, and both name the cure.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import io
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from .. import survey
from ..messages import USE_PROCESSES, warn
from ..order import generator_owners
from ..randomness import is_own_generator, read_globals, read_state
from ..worker import Worker

T = TypeVar("T")

_WATCHED_BATCHES = 4
# A `for` asks for its first batch at once. A trainer that does not is read ahead for unwatched.
_HOLD_SECONDS = 0.25
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_MODULES = {"torch": "torch", "python": "random", "numpy": "numpy.random"}
_PLAIN = (int, str, float, bytes, tuple, range, slice)


def _place(file: Any) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        if file.readable():
            return os.lseek(file.fileno(), 0, os.SEEK_CUR)
    return None


class Watch:
    """Compares what the workers share before and after the trainer waits for them."""

    def __init__(self, loader: Any, workers: list[Worker], is_on: bool) -> None:
        # On another thread the trainer is not the one that waits, and may draw meanwhile.
        self._sees_globals = threading.current_thread() is threading.main_thread()
        self.is_on = is_on
        self._loader = loader
        self._workers = workers
        self._left = _WATCHED_BATCHES
        self._before: dict[int, tuple[str, Any, Any]] = {}
        self._globals: dict[str, Any] | None = None
        self._asked = threading.Event()

    def holding(self, fetch: Callable[[T], T]) -> Callable[[T], T]:
        """`fetch`, kept from starting before the trainer waits."""
        if not self.is_on:
            return fetch
        asked = self._asked

        def held(task: T) -> T:
            if not asked.is_set() and not asked.wait(_HOLD_SECONDS):
                asked.set()
            return fetch(task)

        return held

    def release(self) -> None:
        self._asked.set()

    def begin(self) -> None:
        """Call it as the workers are about to load, with the trainer already in `next`."""
        if self.is_on:
            self._before = self._shared()
            self._globals = read_globals()

    def during(self, wait: Callable[[], T]) -> T:
        if self._left == _WATCHED_BATCHES and self._globals is None:
            self.begin()
        before, self._globals = self._globals or read_globals(), None
        self.release()
        result = wait()
        used = [_MODULES[name] for name, now in read_globals().items() if now != before[name]]
        self._left -= 1
        self.is_on = self._left > 0
        if used and self._sees_globals:
            self._sees_globals = False
            warn(
                f"a DataLoader's threads draw from the global generator of {used[0]}, which they "
                "share with the trainer, so its numbers are not the stock loader's and differ "
                f"from run to run. Draw from unhang.torch.sample_generator(), or {USE_PROCESSES}"
            )
        if self._left == _WATCHED_BATCHES - 1:
            self._judge_shared()
        return result

    def _shared(self) -> dict[int, tuple[str, Any, Any]]:
        """The generators and files that more than one worker may use, each with its state."""
        loader = self._loader
        roots = {"collate_fn": loader.collate_fn, "dataset": loader.dataset}
        is_iterable = isinstance(loader.dataset, IterableDataset)
        if not is_iterable and len(self._workers) > 1:
            # Even in copies, since which worker loads which batch varies.
            roots |= {f"worker {n}'s dataset": it.dataset for n, it in enumerate(self._workers)}
        parts = survey.parts(roots, through_code=True)
        samplers = [it for name, it in generator_owners(loader).items() if name != "dataset"]
        theirs = {id(it) for owner in samplers for it in survey.attributes(owner).values()}
        has_a_lock = any(issubclass(type(part), _LOCKS) for part in parts.values())
        files_count = len(self._workers) > 1 and not has_a_lock
        found = {}
        for path, part in parts.items():
            if is_own_generator(part) and id(part) not in theirs:
                found[id(part)] = (path, part, read_state(part))
            elif files_count and issubclass(type(part), io.IOBase) and path.startswith("dataset"):
                found[id(part)] = (path, part, _place(part))
        return found

    def _judge_shared(self) -> None:
        before, self._before = self._before, {}
        for key, (path, part, state) in self._shared().items():
            is_new = key not in before
            if state is None or not (is_new or before[key][2] != state):
                continue
            if isinstance(part, io.IOBase):
                warn(
                    f"a DataLoader's threads share the open file {path}, so one may read at "
                    "another's position and give the wrong sample. Read with os.pread, or open "
                    f"it for each worker in worker_init_fn, or {USE_PROCESSES}"
                )
            else:
                warn(
                    f"a DataLoader's threads share the random generator {path}, so its numbers "
                    "are not the stock loader's and may differ from run to run. Draw from "
                    f"unhang.torch.sample_generator(), or {USE_PROCESSES}"
                )
            return


class ProcessWide:
    """Finds a `worker_init_fn` that gives each worker its own value of what a process has once."""

    def __init__(self, initialize: Any, dataset: Any) -> None:
        while isinstance(initialize, functools.partial):
            initialize = initialize.func
        self._dataset = dataset
        self._globals = getattr(initialize, "__globals__", {})
        self._names = getattr(getattr(initialize, "__code__", None), "co_names", ())
        self._seen: list[dict[tuple[str, str], Any]] = []

    def look(self) -> None:
        """Call it after each worker's call."""
        seen: dict[tuple[str, str], Any] = {
            ("the environment variable", name): value for name, value in os.environ.items()
        }
        seen |= {("the global", name): self._globals.get(name) for name in self._names}
        self._seen.append(seen)

    def judge(self) -> None:
        first, last = self._seen[0], self._seen[-1]
        for (kind, name), value in last.items():
            was = first.get((kind, name))
            is_plain = type(value) in _PLAIN
            if was is value or (is_plain and type(was) is type(value) and repr(was) == repr(value)):
                continue
            text = (
                f"worker_init_fn sets {kind} {name} for each worker, but threads all see the last "
                "worker's value"
            )
            cure = f"Keep it on get_worker_info().dataset, or {USE_PROCESSES}"
            is_read = self._reads(kind, name)
            if is_plain and is_read and not self._may_split_otherwise():
                raise RuntimeError(f"{text}, so they would all read the same samples. {cure}")
            if is_read or kind == "the global":
                warn(f"{text}, which may change their batches. {cure}")

    def _code(self) -> list[tuple[Any, Any]]:
        """The dataset's code objects, each with its globals."""
        methods = [it for kind in type(self._dataset).__mro__ for it in vars(kind).values()]
        parts = survey.parts({"": self._dataset}, through_code=True).values()
        found = [
            (it.__code__, it.__globals__) for it in (*methods, *parts) if inspect.isfunction(it)
        ]
        for code, names in found:
            found += [(inner, names) for inner in code.co_consts if inspect.iscode(inner)]
        return found

    def _reads(self, kind: str, name: str) -> bool:
        if kind != "the global":  # WebDataset takes its worker's id from WORKER
            return name == "WORKER" or any(name in code.co_consts for code, _ in self._code())
        own = [code for code, names in self._code() if names is self._globals]
        steps = (step for code in own for step in dis.get_instructions(code))
        return any(step.opname == "LOAD_GLOBAL" and step.argval == name for step in steps)

    def _may_split_otherwise(self) -> bool:
        named = [self._names, *(code.co_names for code, _ in self._code())]
        is_told_its_id = any("get_worker_info" in names for names in named)
        return is_told_its_id or not isinstance(self._dataset, IterableDataset)
