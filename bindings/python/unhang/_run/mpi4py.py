"""Hands a script that has imported `mpi4py.MPI` to the core's guard for MPI programs.

`MPI.Finalize` waits for every rank. With an exception in flight it is put off until the exit, as a
`finally` on the way out looks the same as an `except` that will recover.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from unhang._guard import errors
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.imports import when_imported
from unhang._patches.saves import Function
from unhang._rank import rank

_FOLLOWED = 75


def _is_the_jobs_engine(mpi: Any) -> bool:
    """Frameworks import it only to look, and under another launcher find a job of one."""
    if mpi.Is_initialized():
        return not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1
    try:
        return not rank().source.startswith("RANK")
    except ValueError:
        return False


def connect(on_mpi: Callable[[], None]) -> None:
    mpi = sys.modules.get(table.MPI_FINALIZE.module)
    if mpi is not None and _is_the_jobs_engine(mpi):
        wrap(table.MPI_FINALIZE, functools.partial(_never_blocking_an_error, mpi))
        on_mpi()


def is_running() -> bool:
    mpi = sys.modules.get(table.MPI_FINALIZE.module)
    return mpi is not None and mpi.Is_initialized() and _is_the_jobs_engine(mpi)


def abort_at_exit(status: int) -> None:
    """As `python -m mpi4py` does. After a plain exit, a launcher waits seconds, or for ever."""
    # The first rank to abort sets the job's status, which should not be a follower's.
    if status != _FOLLOWED and is_running():
        importlib.import_module("mpi4py.run").set_abort_status(status)


def follow(on_mpi: Callable[[], None]) -> None:
    when_imported(table.MPI_FINALIZE.module, lambda _: connect(on_mpi))


def _never_blocking_an_error(mpi: Any, real_finalize: Function) -> Function:
    def finalize_if_due() -> None:
        if errors.failed_status() is None and not mpi.Is_finalized():
            real_finalize()

    @functools.wraps(real_finalize)
    def finalize() -> None:
        if errors.is_success(sys.exc_info()[1]) or not mpi.Is_initialized():
            real_finalize()
        else:
            atexit.register(finalize_if_due)

    return finalize
