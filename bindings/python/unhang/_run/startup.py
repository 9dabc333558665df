"""Tells the core where a script waits for the other ranks, and how it has ended."""

from __future__ import annotations

import contextlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from unhang import _native
from unhang._guard import errors, output
from unhang._guard.options import UNKNOWN, milliseconds
from unhang._run import mpi4py

_NO_STORE = ("mpi", "fake")
_IMPORTS_ANYTHING = {"importlib", "runpy"}


@contextlib.contextmanager
def waiting(arguments: dict[str, Any]) -> Iterator[None]:
    """Round `init_process_group`, with its arguments by name."""
    # Whatever is wrong with them, torch has its own words for it.
    with contextlib.suppress(Exception):
        _begin(**arguments)
    has_group = False
    try:
        yield
        has_group = True
    finally:
        _native.startup_end(has_group)


def _begin(
    backend: object = None,
    init_method: str | None = None,
    timeout: Any = None,
    world_size: int = UNKNOWN,
    rank: int = UNKNOWN,
    store: object = None,
    **others: object,
) -> None:
    from urllib.parse import parse_qsl, urlparse

    url = urlparse(init_method or "env://")
    if store is not None or str(backend).lower() in _NO_STORE or url.scheme not in ("env", "tcp"):
        return
    query = dict(parse_qsl(url.query))

    def given(argument: int, name: str) -> int:
        return argument if argument != UNKNOWN else int(query.get(name) or os.environ[name.upper()])

    _native.startup_begin(
        os.fsencode(url.hostname or "") if url.scheme == "tcp" else None,
        url.port or 0,
        given(rank, "rank"),
        given(world_size, "world_size"),
        milliseconds("timeout", None if timeout is None else timeout.total_seconds()),
    )


def script_ended(error: BaseException | None) -> None:
    """Call it once the guard has seen the error, if there is one."""
    is_failure = error is not None and not errors.is_success(error)
    if not is_failure and mpi4py.is_running():
        return  # MPI_Finalize is still to come, and it is a collective like any other
    _native.script_ended(error is not None and is_failure and _may_make_group(error))


def _may_make_group(error: BaseException) -> bool:
    """Not after Ctrl-C, and not if the script imports nothing but the standard library."""
    if isinstance(error, KeyboardInterrupt):
        return False
    trace, script = error.__traceback__, None
    while trace is not None and script is None:
        frame, trace = trace.tb_frame, trace.tb_next
        script = frame.f_code if frame.f_globals is vars(sys.modules["__main__"]) else None
    if script is None:  # it could not be read
        return True
    plain = (sys.stdlib_module_names - _IMPORTS_ANYTHING) | {"unhang"}
    return "torch" in sys.modules or not plain.issuperset(_imports(script))


def _imports(code: types.CodeType) -> Iterator[str]:
    import dis

    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            yield instruction.argval.partition(".")[0]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _imports(inner)


def wait_until_told() -> None:
    """A rank that has failed at start-up may still be telling the others. Ctrl-C ends it."""
    try:
        _native.wait_until_told()
    except KeyboardInterrupt:
        output.exit_without_shutdown(errors.failed_status() or 1)
