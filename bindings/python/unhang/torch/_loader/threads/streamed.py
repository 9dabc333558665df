"""One epoch of an iterable dataset on threads: each reads a copy, and they deliver in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import threading
import time
from collections.abc import Iterator
from typing import Any

from ..fetch import END
from ..maps import take
from ..messages import USE_PROCESSES, timed_out, warn
from ..randomness import read_globals, read_own, write_own
from ..reader import Read, Reader
from ..state import Position, Share, Start
from ..streamed import Streamed
from .group import ThreadGroup
from .hazards import Watch
from .seeds import accelerator_seeds_kept, noticing_restores, share_a_seed
from .worker_info import pass_on_to_new_threads

# A first sample that uses no global generator for this long may be waiting for the other workers.
_ALONE_SECONDS = 10.0
_POLL_SECONDS = 0.002
_CURE = f"give the dataset a generator of its own, such as random.Random(seed), or {USE_PROCESSES}"


def _open(reader: Reader, share: Share, looking: contextlib.AbstractContextManager[None]) -> None:
    pass_on_to_new_threads()
    with looking:
        reader.open(share)


def _read(reader: Reader) -> Read:
    pass_on_to_new_threads()
    return reader.read()


class ThreadedStreamed(Streamed):
    def __init__(
        self,
        position: Position,
        readers: list[Reader],
        group: ThreadGroup,
        loader: Any,
        watch: Watch,
    ) -> None:
        super().__init__(position, group.carried)
        self._watch = watch
        self._restores: list[None] = []  # not empty once the dataset has put a global state back
        self._readers = readers
        self._group = group
        self._timeout = loader.timeout or None
        self._in_order = loader.in_order
        self._depth = loader.prefetch_factor
        self._openings: list[Any] = []
        self._results: list[Any] = []
        self._live: list[int] = []
        self._has_begun = False
        self._is_resumed = True
        self._lost_its_numbers: int | None = None

    @contextlib.contextmanager
    def _alone(self, index: int) -> Iterator[None]:
        """Gives one worker the global generators, while the trainer waits for it."""
        stream = self._group.streams[index]
        before = stream.states
        try:
            with accelerator_seeds_kept(), stream.lent():
                yield
        except BaseException:
            self._lost_its_numbers = index  # it runs on, with the trainer's generators
            raise
        finally:
            self._group.draws_globally |= stream.states != before or bool(self._restores)

    def _begin(self) -> None:
        """Workers that shuffle with a global generator get to their first sample one at a time.

        Each then has the global generators to itself, seeded as in a process. Otherwise workers
        that must agree on an order before they split it would drop and repeat samples.
        """
        shares = self._position.shares
        if not shares:
            shares += [
                Share(Start({}, read_own(each.worker.owners()), state))
                for each, state in zip(self._readers, self._carried, strict=True)
            ]
            self._is_resumed = False
        # Remembered, since a dataset that seeds and draws as it did before leaves no trace.
        self._group.draws_globally |= any(share.start.shared for share in shares[1:])
        for index in range(len(self._openings), len(shares)):
            reader, share, stream = (
                self._readers[index],
                shares[index],
                self._group.streams[index],
            )
            write_own(reader.worker.owners(), share.start.own)
            notice = functools.partial(self._restores.append, None)
            looking = contextlib.nullcontext() if index else noticing_restores(notice)
            goal = dataclasses.replace(share) if self._is_resumed else Share(Start({}, {}))
            begin = functools.partial(
                self._group.pools[index].map, _open, [reader], [goal], [looking]
            )
            if index == 0 or self._group.draws_globally:
                before = stream.states = share.start.shared = share.start.shared or stream.states
                with self._alone(index):
                    self._openings.append(begin())
                    self._wait_for_first_sample(index, before)
            else:
                self._openings.append(begin())
        if not self._group.seeded_alike and self._began_with_one_seed():
            self._group.seeded_alike = True
            self._warn_of_one_seed()
        if not self._group.seeded_alike:
            self._watch.begin()
            self._results = [
                pool.map(_read, itertools.repeat(reader), buffersize=self._depth)
                for pool, reader in zip(self._group.pools, self._readers, strict=True)
            ]
        self._live = self._turns()
        self._has_begun = True

    @staticmethod
    def _warn_of_one_seed() -> None:
        text = (
            "the DataLoader's workers seed a global random generator alike, and threads share "
            "it. So that no sample is dropped or repeated, they now read one at a time, and "
            "only when asked. "
        )
        if threading.current_thread() is not threading.main_thread():
            text += "Samples are still lost if another thread draws from it meanwhile. "
        warn(f"{text}To have them read ahead, {_CURE}")

    def _began_with_one_seed(self) -> bool:
        """Such workers may go on to shuffle alike, and count on it to split what they read."""
        if self._restores:
            return True  # the seed has left no trace, so it may be the same
        if len(self._readers) < 2 or not self._group.draws_globally:
            return False
        first, second = (stream.states for stream in self._group.streams[:2])
        # Not the epoch's start: a dataset that seeds anew may be just where a saved state left it.
        unused = self._group.unused_states
        used = [name for name in first.keys() & second.keys() if first[name] != unused.get(name)]
        return any(share_a_seed(name, first[name], second[name]) for name in used)

    def _wait_for_first_sample(self, index: int, before: Any) -> None:
        try:
            take(self._openings[index], self._timeout or _ALONE_SECONDS)
        except TimeoutError:
            if self._timeout:
                raise timed_out(self._timeout, f"the first sample of worker {index}") from None
            if read_globals() != before or self._restores:
                take(self._openings[index], None)

    def _take(self) -> Any:
        if self._in_order:
            return take(self._results[self._live[0]], self._timeout)
        return self._take_any()

    def _take_any(self) -> Read:
        """Takes from whichever worker is ready, and moves that worker to the front."""
        live = self._live
        end = self._timeout and time.monotonic() + self._timeout
        while not end or time.monotonic() < end:
            for wait in [0.0] * len(live) + [_POLL_SECONDS]:
                with contextlib.suppress(TimeoutError):
                    result: Read = take(self._results[live[0]], wait)
                    return result
                live.append(live.pop(0))
        raise TimeoutError

    def _read_alone(self, index: int) -> Any:
        with self._alone(index):
            self._results = [self._group.pools[index].map(_read, [self._readers[index]])]
            return take(self._results[0], self._timeout)

    def next(self) -> Any:
        self._settle_failure()
        if not self._has_begun:
            self._begin()
        if self._group.seeded_alike and self._lost_its_numbers is not None:
            raise RuntimeError(
                f"this pass over the DataLoader cannot go on: worker {self._lost_its_numbers} uses "
                "a global random generator, and lost it when the wait for that worker was cut "
                f"short. Resume from the loader's state_dict(), or {_CURE}"
            )
        while live := self._live:
            try:
                if self._group.seeded_alike:
                    result = self._read_alone(live[0])
                else:
                    result = self._watch.during(self._take) if self._watch.is_on else self._take()
            except TimeoutError:
                raise timed_out(self._timeout, f"a batch from worker {live[0]}") from None
            index = live.pop(0)
            if result.batch is not END:
                live.append(index)
            if (batch := self._deliver(index, result)) is not END:
                return batch
        return END

    def abandon(self) -> list[Any]:
        for reader in self._readers:
            reader.abandoned = True
        return self._openings + self._results
