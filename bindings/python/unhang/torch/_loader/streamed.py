"""One epoch of an iterable dataset: each worker reads its own copy, and they deliver in turn."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
import warnings
from collections.abc import Iterator
from typing import Any

from .fetch import END, Failure, Reader
from .randomness import (
    Stream,
    accelerator_seeds_kept,
    read_globals,
    read_own,
    share_a_seed,
    write_own,
)
from .state import Position, Share, Start
from .worker import call_as
from .worker_group import WorkerGroup, take, timed_out

# A first sample that uses no global generator for this long may be waiting for the other workers.
_ALONE_SECONDS = 10.0
_POLL_SECONDS = 0.002
_CURE = "give the dataset a generator of its own, such as random.Random(seed)"


class _Streamed:
    def __init__(self, position: Position, key: tuple[int, int]) -> None:
        self._position = position
        self._key = key
        self._failed: tuple[int, int] | None = None

    def _settle_failure(self) -> None:
        """A batch that failed is read again on resume, until the trainer goes on without it."""
        if self._failed is not None:
            (index, taken), self._failed = self._failed, None
            self._advance(index, taken, None)

    def _advance(self, index: int, taken: int, state: Any) -> None:
        position = self._position
        position.shares[index].taken, position.shares[index].state = taken, state
        position.turn = (index + 1) % len(position.shares)
        position.consumed += 1

    def _deliver(self, index: int, batch: Any, taken: int, state: Any) -> Any:
        if type(batch) is Failure:
            self._failed = (index, taken)
        elif batch is not END:
            self._advance(index, taken, state)
        return batch


class InlineStreamed(_Streamed):
    def __init__(
        self, position: Position, key: tuple[int, int], reader: Reader, stream: Stream | None
    ) -> None:
        super().__init__(position, key)
        self._reader = reader
        self._stream = stream
        self._open = False

    def _read(self) -> tuple[Any, int, Any]:
        worker, shares = self._reader.worker, self._position.shares
        if not self._open:
            self._open = True
            if shares:
                write_own(worker.owners(), shares[0].start.own)
                with Stream(shares[0].start.shared).lent():
                    self._reader.open(self._key, shares[0].taken, shares[0].state)
                    self._reader.catch_up()
            else:
                shares.append(Share(Start(read_globals(), read_own(worker.owners()))))
                self._reader.open(self._key, 0, None)
        return self._reader.read()

    def next(self) -> Any:
        self._settle_failure()
        read = functools.partial(call_as, self._reader.worker, self._read)
        return self._deliver(0, *(read() if self._stream is None else self._stream.draw(read)))

    def abandon(self) -> list[Any]:
        return []


class ThreadedStreamed(_Streamed):
    def __init__(
        self,
        position: Position,
        key: tuple[int, int],
        readers: list[Reader],
        group: WorkerGroup,
        loader: Any,
    ) -> None:
        super().__init__(position, key)
        self._readers = readers
        self._group = group
        self._timeout = loader.timeout or None
        self._in_order = loader.in_order
        self._depth = loader.prefetch_factor
        self._openings: list[Any] = []
        self._results: list[Any] = []
        self._live: list[int] = []
        self._has_begun = False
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
            self._group.draws_globally |= stream.states != before

    def _begin(self) -> None:
        """Workers that shuffle with a global generator get to their first sample one at a time.

        Each then has the global generators to itself, seeded as in a process. Otherwise workers
        that must agree on an order before they split it would drop and repeat samples.
        """
        shares = self._position.shares
        if not shares:
            shares += [Share(Start({}, read_own(each.worker.owners()))) for each in self._readers]
        # Remembered, since a dataset that seeds and draws as it did before leaves no trace.
        self._group.draws_globally |= any(share.start.shared for share in shares[1:])
        for index in range(len(self._openings), len(shares)):
            reader, share, stream = (
                self._readers[index],
                shares[index],
                self._group.streams[index],
            )
            write_own(reader.worker.owners(), share.start.own)
            arguments = ([self._key], [share.taken], [share.state])
            begin = functools.partial(self._group.pools[index].map, reader.open, *arguments)
            if index == 0 or self._group.draws_globally:
                before = stream.states = share.start.shared = share.start.shared or stream.states
                with self._alone(index):
                    self._openings.append(begin())
                    self._wait_for_first_sample(index, before)
            else:
                self._openings.append(begin())
        if not self._group.seeded_alike and self._began_with_one_seed():
            self._group.seeded_alike = True
            warnings.warn(
                "the DataLoader's workers seed a global random generator alike, and threads share "
                "it. So that no sample is dropped or repeated, they now read one at a time, and "
                f"only when asked. To have them read ahead, {_CURE}",
                stacklevel=4,
            )
        if not self._group.seeded_alike:
            self._results = [
                pool.map(reader.read, itertools.repeat(None), buffersize=self._depth)
                for pool, reader in zip(self._group.pools, self._readers, strict=True)
            ]
        self._live = [(self._position.turn + step) % len(shares) for step in range(len(shares))]
        self._has_begun = True

    def _began_with_one_seed(self) -> bool:
        """Such workers may go on to shuffle alike, and count on it to split what they read."""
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
            if read_globals() != before:
                take(self._openings[index], None)

    def _take_any(self) -> tuple[Any, int, Any]:
        """Takes from whichever worker is ready, and moves that worker to the front."""
        live = self._live
        end = self._timeout and time.monotonic() + self._timeout
        while not end or time.monotonic() < end:
            for wait in [0.0] * len(live) + [_POLL_SECONDS]:
                with contextlib.suppress(TimeoutError):
                    result: tuple[Any, int, Any] = take(self._results[live[0]], wait)
                    return result
                live.append(live.pop(0))
        raise TimeoutError

    def _read_alone(self, index: int) -> Any:
        with self._alone(index):
            self._results = [self._group.pools[index].map(self._readers[index].read, [None])]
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
                elif self._in_order:
                    result = take(self._results[live[0]], self._timeout)
                else:
                    result = self._take_any()
            except TimeoutError:
                raise timed_out(self._timeout, f"a batch from worker {live[0]}") from None
            index = live.pop(0)
            if result[0] is not END:
                live.append(index)
                return self._deliver(index, *result)
        return END

    def abandon(self) -> list[Any]:
        for reader in self._readers:
            reader.abandoned = True
        return self._openings + self._results
