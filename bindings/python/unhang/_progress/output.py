"""Where a bar's text goes. The core writes to plain files itself, so a full one stops nobody.

Any other object, such as a notebook's stream or a StringIO, is written to from inside the caller's
own calls on the bar, and never from a thread of ours.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any

from unhang import _native

_NOTEBOOKS = ("ipykernel", "marimo")
# What a closed or broken stream raises, and a buffered one that a finaliser has entered twice.
_BROKEN = (OSError, ValueError, RuntimeError)


class Output:
    """One `file=` argument, as the options of the C API."""

    def __init__(self, file: Any, takes_bytes: bool) -> None:
        if file is not None and not callable(getattr(file, "write", None)):
            raise TypeError(f"file is {file!r}; give an object with a write method")
        if isinstance(file, io.RawIOBase | io.BufferedIOBase) and not takes_bytes:
            raise TypeError(f"file is {file!r}, which takes bytes; open it in text mode")
        self.stream: Any = sys.stderr if file is None else file
        self.takes_bytes = takes_bytes and file is not None
        self.is_open = self.stream is not None and getattr(self.stream, "closed", 0) is not True
        encoding = getattr(self.stream, "encoding", None)
        encoding = encoding.lower() if isinstance(encoding, str) else "utf-8"
        self.is_ascii = not encoding.startswith("utf")
        self.is_terminal = False
        self.descriptor = self.capture = self.style = self.width = 0
        if not self.is_open:
            return
        with contextlib.suppress(AttributeError, *_BROKEN):
            self.is_terminal = self.stream.isatty() is True
        if encoding in ("utf-8", "utf8", "ascii") and (number := _plain_descriptor(self.stream)):
            # 0 is stderr too, and is no error if that has been closed.
            self.descriptor = 0 if number == 2 else number
            return
        self.capture = id(self.stream)
        if type(self.stream).__module__.startswith(_NOTEBOOKS):
            self.style = _native.STYLE_NOTEBOOK
        elif self.is_terminal and os.environ.get("TERM") != "dumb":
            self.style = _native.STYLE_TERMINAL
            self.width = self.columns() or 0

    def columns(self) -> int | None:
        """How many a line may take now, if this is a terminal that says."""
        with contextlib.suppress(AttributeError, *_BROKEN):
            if self.is_terminal:
                return max(os.get_terminal_size(self.stream.fileno()).columns - 1, 0) or None
        return None

    def write(self, text: str) -> None:
        with contextlib.suppress(*_BROKEN):
            self.stream.write(text.encode() if self.takes_bytes else text)
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(AttributeError, *_BROKEN):
            self.stream.flush()


def _plain_descriptor(stream: Any) -> int:
    """The descriptor that gets exactly what is written to `stream`, or 0.

    A gzip file has a fileno too, and experiment trackers replace `write` on the real stderr.
    """
    if type(stream) is not io.TextIOWrapper or "write" in vars(stream):
        return 0
    raw = stream.buffer
    if isinstance(raw, io.BufferedWriter | io.BufferedRandom):
        raw = raw.raw
    return raw.fileno() if type(raw) is io.FileIO else 0
