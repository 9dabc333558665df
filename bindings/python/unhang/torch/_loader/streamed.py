"""One epoch of an iterable dataset: a worker's place moves when its batch reaches the trainer."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from .fetch import END, Failure
from .messages import warn
from .randomness import Stream, read_globals, read_own, write_own
from .reader import Read, Reader
from .state import Position, Share, Start
from .worker import call_as


class Streamed:
    def __init__(self, position: Position, carried: list[Any]) -> None:
        """`carried` gets each worker's latest state of the dataset, for the next epoch."""
        self._position = position
        self._carried = carried
        self._failed: tuple[int, Read] | None = None

    def _settle_failure(self) -> None:
        """A batch that failed is read again on resume, until the trainer goes on without it."""
        if self._failed is not None:
            failed, self._failed = self._failed, None
            self._advance(*failed)

    def _advance(self, index: int, read: Read) -> None:
        position = self._position
        share = position.shares[index]
        share.taken, share.mark, share.state = read.taken, read.mark, read.state
        position.turn = (index + 1) % len(position.shares)
        position.consumed += 1

    def _deliver(self, index: int, read: Read) -> Any:
        if read.warning:
            warn(read.warning)
        self._carried[index] = read.state if read.final_state is None else read.final_state
        if type(read.batch) is Failure:
            self._failed = (index, read)
        elif read.batch is not END:
            self._advance(index, read)
        return read.batch

    def _turns(self) -> list[int]:
        count = len(self._position.shares)
        return [(self._position.turn + step) % count for step in range(count)]


class InlineStreamed(Streamed):
    def __init__(self, position: Position, reader: Reader, stream: Stream | None) -> None:
        super().__init__(position, [None])
        self._reader = reader
        self._stream = stream
        self._open = False

    def _read(self) -> Read:
        worker, shares = self._reader.worker, self._position.shares
        if not self._open:
            self._open = True
            if shares:
                write_own(worker.owners(), shares[0].start.own)
                with Stream(shares[0].start.shared).lent():
                    self._reader.open(dataclasses.replace(shares[0]))
                    self._reader.catch_up()
            else:
                shares.append(Share(Start(read_globals(), read_own(worker.owners()))))
                self._reader.open(dataclasses.replace(shares[0]))
        return self._reader.read()

    def next(self) -> Any:
        self._settle_failure()
        read = functools.partial(call_as, self._reader.worker, self._read)
        return self._deliver(0, read() if self._stream is None else self._stream.draw(read))

    def abandon(self) -> list[Any]:
        return []
