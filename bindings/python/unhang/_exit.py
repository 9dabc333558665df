"""The order of things at interpreter exit.

1. unhang's atexit handler, which runs after those registered later than `import unhang`: submitted
   jobs are finished, then the callbacks given to `after_jobs` run.
2. After the very last atexit handler: jobs are finished again, read-ahead is cancelled, its threads
   get one shared deadline, and the gate into Python closes (ext/native.h).
"""

from __future__ import annotations

import atexit

from unhang import _native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_after_jobs: list[Callable[[], object]] = []


def after_jobs(callback: Callable[[], object]) -> None:
    """Runs `callback` at exit, when submitted jobs are done and workers can still run Python."""
    _after_jobs.append(callback)


class _Handler:
    """atexit lets go of its handlers once it has run them all, so `__del__` comes last."""

    called = False

    def __call__(self) -> None:
        self.called = True
        for callback in _after_jobs:
            callback()

    def __del__(self) -> None:
        if self.called:
            _native.close_gate()


atexit.register(_Handler())
