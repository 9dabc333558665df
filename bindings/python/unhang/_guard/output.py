"""What the guard needs of Python's output on the way out: the stacks, and a flush."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import gc
import io
import itertools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from unhang import _native

# `unhang run` wraps the one in `os`.
exit_at_once = os._exit
# Called on a thread of the library's, when the guard is about to end the process.
before_ending: list[Callable[[], None]] = []


def flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.flush()


def _all_files() -> Iterator[Any]:
    """The job waits meanwhile, so each object is visited once, and few types get the ABC's test."""
    gc.unfreeze()  # or the files that were open at a gc.freeze() would not be listed
    objects = gc.get_objects()
    types = list(map(type, objects))
    likely = [kind for kind in set(types) if any("writable" in vars(it) for it in kind.__mro__)]
    kinds = {kind for kind in likely if issubclass(kind, io.IOBase)}
    _native.leak(objects)  # Freeing the list would visit them all again.
    return itertools.compress(objects, map(kinds.__contains__, types))


def exit_without_shutdown(status: int) -> NoReturn:
    """Ends the process, closing the files that the interpreter's shutdown would have closed."""
    flush()
    _native.print_uncollected()
    # Text lies on a compressor, which lies on a buffer, which lies on a descriptor.
    layers: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2}
    for file in sorted(_all_files(), key=lambda file: layers.get(type(file), 1)):
        with contextlib.suppress(Exception):
            if not isinstance(file, io.RawIOBase) and file.writable():
                file.close()
    if ctypes := sys.modules.get("ctypes"):
        ctypes.CDLL(None).fflush(None)
    exit_at_once(status)


class ExitAfterAtexit:
    """An atexit handler that ends a failed rank once all the others have run.

    With torch loaded, the rest of Python's shutdown is slow, and waits for Gloo's pending work.
    atexit lets go of its handlers once it has run them all, so `__del__` comes after the last.
    """

    called = False

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        if self.called and (status := _native.guard_failed_status()) is not None:
            exit_without_shutdown(status)


def print_stacks() -> None:
    """Threads that are in the same place share an entry. No source file is read: that may block."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    places: dict[str, list[str]] = {}
    for ident, top in sys._current_frames().items():
        if ident != threading.get_ident():
            lines = [
                f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
                for frame, line in traceback.walk_stack(top)
            ]
            places.setdefault("".join(lines[99::-1]), []).append(names.get(ident, hex(ident)))
    text = f"unhang: Python stacks of process {os.getpid()} (most recent call last):\n"
    for stack, threads in places.items():
        text += f"Thread {', '.join(map(ascii, threads))}:\n{stack}"
    with open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        stderr.write(text)


class _Stderr:
    def __init__(self, token: object) -> None:
        self.token = token

    def fileno(self) -> int:
        return 2

    def flush(self) -> None:
        pass


@functools.cache
def prepare_stacks_without_gil() -> None:
    """See ext/guard_stacks.c. Any signal will do that nobody handles."""
    for number in range(signal.SIGRTMAX - 3, signal.SIGRTMIN, -1):

        def register(token: object, number: int = number) -> None:
            faulthandler.register(number, _Stderr(token), all_threads=True)

        with contextlib.suppress(OSError, RuntimeError):
            if _native.borrow_stack_dump(number, register):
                return
