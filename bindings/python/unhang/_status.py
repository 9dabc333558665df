"""`unhang.status`: the answer of the `unhang status` command, as a call."""

from __future__ import annotations

import functools
import json
import numbers
import threading
from collections.abc import Callable
from typing import Any

from unhang import _native
from unhang._arguments import int32

_Forms = tuple[str, str, str, str]


class Answer(dict[str, Any]):
    """What `unhang status --json` prints, as a dict. `str` gives the text for a person."""

    def __init__(self, text: str, full_text: str, as_json: str, picture: str) -> None:
        super().__init__(json.loads(as_json))
        self._text, self._full_text, self._picture = text, full_text, picture

    def __str__(self) -> str:
        return self._text

    def text(self, *, full: bool = False) -> str:
        """With `full`, libraries' frames and threads are not folded."""
        return self._full_text if full else self._text

    def svg(self) -> str:
        """The merged stacks as a picture."""
        return self._picture


def status(pid: int | None = None, *, seconds: float | None = None, native: bool = False) -> Answer:
    """Asks this process's job where every rank is. One rank may call it alone.

    `pid` names another job on this host, by a rank or its launcher: `Unavailable` if it has none.
    `seconds`, from 1 to 600, samples every rank for that long, to find a slow one. This process's
    own job can be sampled only from another thread than the main one.
    `native` adds the native frames of running threads on this host, which are sent a signal.
    """
    target = 0 if pid is None else int32(pid, "pid", minimum=1)
    if seconds is None:
        return Answer(*_native.ask(target, native, 0))
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds is {seconds!r}; give a number")
    if not 1 <= seconds <= 600:
        raise ValueError(f"seconds is {seconds!r}; give a number from 1 to 600")
    ask = functools.partial(_native.ask, target, native, round(float(seconds) * 1000))
    return Answer(*(ask() if pid is None else _interruptibly(ask)))


def _interruptibly(ask: Callable[[], _Forms]) -> _Forms:
    """Sampling takes minutes at most, and Ctrl-C must not wait for it."""
    from concurrent.futures import Future

    outcome: Future[_Forms] = Future()

    def run() -> None:
        try:
            outcome.set_result(ask())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="unhang-status", daemon=True)
    thread.start()
    thread.join()
    return outcome.result()
