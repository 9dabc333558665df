"""`unhang run`: runs an unchanged script under the guard, as `python` would have run it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable

from unhang import _native
from unhang._errors import Error
from unhang._guard.guard import watched
from unhang._run import script, session, startup

USAGE = """\
usage: unhang run SCRIPT [ARGS...]
       unhang run -m MODULE [ARGS...]
       torchrun [OPTIONS] -m unhang run SCRIPT [ARGS...]

Runs the script as python would. When one rank fails, every rank says why and exits.
The limits come from the environment: UNHANG_GRACE, UNHANG_DEADLINE and others."""


def main(argv: list[str]) -> int:
    """Returns only if the script does: its exceptions, SystemExit too, go on to the interpreter."""
    if argv[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return 0
    try:
        run = _parse(argv)
        if not _native.guard_disabled():
            session.start()
    except script.UsageError as error:
        print(f"unhang run: {error}\n{USAGE}", file=sys.stderr)
        return 2
    except (OSError, ValueError, Error) as error:
        print(f"unhang run: {error}", file=sys.stderr)
        return 2
    try:
        watched(run)
    except BaseException as error:
        startup.script_ended(error)
        raise
    startup.script_ended(None)
    return 0


def _parse(argv: list[str]) -> Callable[[], None]:
    """A script that one host lacks is a failure that the other ranks must hear of."""
    try:
        return script.parse(argv)
    except OSError as error:
        if not os.environ.get("MASTER_ADDR") or _native.guard_disabled():
            raise
        return functools.partial(_exit_for, error)


def _exit_for(error: OSError) -> None:
    status = SystemExit(2)
    status.__context__ = error
    raise status
