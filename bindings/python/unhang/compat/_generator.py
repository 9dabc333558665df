"""OLMo-core's `threaded_generator`, with a thread that ends when its consumer lets go."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from unhang import _arguments
from unhang._errors import Error
from unhang._flow.stream import prefetch

T = TypeVar("T")


class ThreadError(Error):
    """A generator failed on its thread. The original exception is the `__cause__`."""

    __module__ = "unhang.compat"


def threaded_generator(
    g: Iterable[T],
    maxsize: int = 16,
    thread_name: str | None = None,
    *,
    error_class: Callable[[str], BaseException] = ThreadError,
) -> Generator[T, None, None]:
    """Yields the items of `g`, which runs ahead on a thread from the first `next` on.

    `maxsize <= 0` means no bound. If `g` fails, `error_class` is raised after the earlier items.
    Nothing needs closing: dropping the result stops the thread and closes `g`.
    """
    size = _arguments.integer(maxsize, "maxsize")
    name = _arguments.name_or(thread_name, "", "thread_name") or repr(g)
    _arguments.function(error_class, "error_class")
    _arguments.iterable(g, "g")
    return _consume(_produce(g, name, error_class), size if size > 0 else None, name)


def _produce(
    items: Iterable[T], name: str, error_class: Callable[[str], BaseException]
) -> Generator[T, None, None]:
    # Wrapped on the worker, so that Ctrl-C and cancellation reach the consumer as they are.
    try:
        yield from items
    except GeneratorExit:
        raise
    except BaseException as error:
        raise error_class(f"generator thread {name} failed") from error


def _consume(items: Iterable[T], depth: int | None, name: str) -> Generator[T, None, None]:
    stream = prefetch(items, depth, name=name)
    try:
        for item in stream:  # noqa: UP028 (`yield from` would call close(), which waits longer)
            yield item
    finally:
        stream._stop_briefly()
