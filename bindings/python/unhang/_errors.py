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


def describe(error: BaseException) -> str:
    """An exception's type and message, as a traceback's last line has them. Never raises."""
    try:
        message = str(error)
    except Exception:
        message = "(its str() failed)"
    name = type(error).__qualname__
    return f"{name}: {message}" if message else name
