"""`unhang.status`: the answer of the `unhang status` command, as a call."""

from __future__ import annotations

import json
from typing import Any

from unhang import _native
from unhang._arguments import int32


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


def status(pid: int | None = None, *, native: bool = False) -> Answer:
    """Asks this process's job where every rank is. One rank may call it alone.

    `pid` names another job on this host, by a rank or its launcher: `Unavailable` if it has none.
    `native` adds the native frames of running threads on this host, which are sent a signal.
    """
    return Answer(*_native.ask(0 if pid is None else int32(pid, "pid", minimum=1), native))
