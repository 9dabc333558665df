"""Bars over what is not a loop: a stream's reads or writes, pandas' methods, and awaitables."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

# Takes a bar's keywords, and gives a bar.
Make = Callable[..., Any]


class CountedStream:
    """`stream`, but that each call of its `read` or its `write` counts the length of the data."""

    def __init__(self, stream: Any, method: str, count: Callable[[int], object]) -> None:
        if method not in ("read", "write"):
            raise KeyError(f"method is {method!r}; give 'read' or 'write'")
        real = getattr(stream, method)

        def read(*args: Any, **kwargs: Any) -> Any:
            data = real(*args, **kwargs)
            count(len(data or ()))  # A stream that does not block may give None.
            return data

        def write(data: Any, *args: Any, **kwargs: Any) -> Any:
            result = real(data, *args, **kwargs)
            count(len(data))
            return result

        vars(self).update({"_stream": stream, method: read if method == "read" else write})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._stream, name, value)


def add_to_pandas(make: Make, options: dict[str, Any]) -> None:
    """Gives pandas' classes a `progress_` twin of each method that applies a function."""
    import importlib

    pandas = importlib.import_module("pandas")
    groups = importlib.import_module("pandas.core.groupby")
    windows = importlib.import_module("pandas.core.window")

    def for_each_item(series: Any, keywords: dict[str, Any]) -> int:
        return int(series.size)

    def for_each_line(frame: Any, keywords: dict[str, Any]) -> int:
        return int(frame.shape[keywords.get("axis", 0) not in (1, "columns")])

    def for_each_group(grouped: Any, keywords: dict[str, Any]) -> int:
        return int(grouped.ngroups)

    def unknown(window: Any, keywords: dict[str, Any]) -> None:
        return None

    for kind, names, count in [
        (pandas.Series, "apply map", for_each_item),
        (pandas.DataFrame, "apply", for_each_line),
        (pandas.DataFrame, "map applymap", for_each_item),
        (groups.SeriesGroupBy, "apply aggregate transform", for_each_group),
        (groups.DataFrameGroupBy, "apply aggregate transform", for_each_group),
        (windows.Rolling, "apply", unknown),
        (windows.Expanding, "apply", unknown),
    ]:
        for name in filter(functools.partial(hasattr, kind), names.split()):
            setattr(kind, f"progress_{name}", _with_bar(name, count, make, options))


def _with_bar(
    name: str, count: Callable[..., int | None], make: Make, options: dict[str, Any]
) -> Callable[..., Any]:
    def method(data: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        if not callable(func):  # a mapping, or the name of one of pandas' own
            return getattr(data, name)(func, *args, **kwargs)
        with make(**{"total": count(data, kwargs)} | options) as bar:

            def counted(*given: Any, **named: Any) -> Any:
                result = func(*given, **named)
                # pandas may call it once more, to see what it gives.
                bar.update(int(not bar.total or bar.n < bar.total))
                return result

            with contextlib.suppress(AttributeError):  # pandas may name a column after it.
                counted.__name__ = func.__name__
            return getattr(data, name)(counted, *args, **kwargs)

    return method


async def gather(
    bar: Any, awaitables: Iterable[Awaitable[Any]], timeout: float | None, return_exceptions: bool
) -> list[Any]:
    """`asyncio.gather`, with a count for each that is done. It closes `bar`."""
    import asyncio

    with bar:
        futures = [asyncio.ensure_future(each) for each in awaitables]
        for future in futures:
            future.add_done_callback(lambda _: bar.update())
        results = asyncio.gather(*futures, return_exceptions=return_exceptions)
        return await asyncio.wait_for(results, timeout)
