"""The exceptions that stand for the library's statuses."""

import sys

if sys.version_info >= (3, 13):
    from queue import ShutDown as _ShutDown
else:

    class _ShutDown(Exception):
        pass


class Error(RuntimeError):
    """The base of unhang's exceptions. Raised itself for a failure in native code."""

    __module__ = "unhang"


class Closed(Error, _ShutDown):
    """The object was closed. From Python 3.13 on this is also a `queue.ShutDown`."""

    __module__ = "unhang"


class Cancelled(Error):
    """The object was cancelled, so what it delivered may be incomplete."""

    __module__ = "unhang"


class Forked(Error):
    """The object belongs to the parent process. Make a new one in the child."""

    __module__ = "unhang"


class Cycle(Error):
    """Initialisers wait for each other."""

    __module__ = "unhang"


class Unavailable(Error):
    """This machine or this job lacks what the call needs."""

    __module__ = "unhang"


class Exhausted(Error):
    """The system refused a thread, memory or a descriptor."""

    __module__ = "unhang"


class PeerFailed(Error):
    """The job has failed, on the rank that this names.

    Attributes:
        rank: The rank that failed first.
        host: Its host name.
        step: How many steps it had taken, or None if that is unknown.
        message: Its error.
    """

    __module__ = "unhang"

    def __init__(
        self,
        report: str = "",
        rank: int | None = None,
        host: str = "",
        step: int | None = None,
        message: str = "",
    ) -> None:
        super().__init__(report)
        self.rank = rank
        self.host = host
        self.step = step
        self.message = message


def peer_failed(summary: bytes, rank: int, host: bytes, step: int, message: bytes) -> PeerFailed:
    """From the fields of an `unhang_cause`."""
    return PeerFailed(
        summary.decode(errors="replace"),
        rank if rank >= 0 else None,
        host.decode(errors="replace"),
        step if step >= 0 else None,
        message.decode(errors="replace"),
    )


def describe(error: BaseException) -> str:
    """An exception's type and message, as a traceback's last line has them. Never raises."""
    try:
        message = str(error)
    except Exception:
        message = "(its str() failed)"
    name = type(error).__qualname__
    return f"{name}: {message}" if message else name
