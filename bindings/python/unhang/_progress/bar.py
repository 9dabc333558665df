"""A rank-aware progress bar with tqdm's arguments and methods, and no lock between processes."""

from __future__ import annotations

import atexit
import contextlib
import math
import operator
import os
import sys
import time
import warnings
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from unhang import _arguments, _native
from unhang._errors import Exhausted, Forked
from unhang._progress.output import Output

if TYPE_CHECKING:
    from unhang._rank import Rank

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="progress[Any]")

_LARGEST = 2**63 - 1
_NOT_DRAWN = {"show": _native.SHOW_NEVER, "descriptor": 0}
_SHOW = {
    None: 0,
    "rank0": _native.SHOW_RANK_ZERO,
    "node": _native.SHOW_EACH_NODE,
    "all": _native.SHOW_ALL,
    "none": _native.SHOW_NEVER,
}

# The open bars that this rank draws, by their `Output.capture` and then by their id.
_shown: dict[int, dict[int, weakref.ref[progress[Any]]]] = {}


class progress(_native.Bar, Generic[_T]):
    """A bar over `iterable`, or one that `update` moves. It closes with its loop or `with` block.

    The arguments up to `gui` are tqdm's. Those that only tune the look (`maxinterval`, `miniters`,
    `dynamic_ncols`, `smoothing`, `bar_format`, `lock_args`, `nrows`, `colour`, `gui`) are ignored.
    `show` says which ranks draw, `rank` which one this is, and `log_interval` how many seconds
    pass between a log's lines.
    """

    # What close() finds if __init__ has raised.
    _output: Output | None = None
    _is_open = _is_hidden = _was_wanted = False
    _raises_after_fork = True
    # A finalizer may run when this module's globals are gone.
    _is_finalizing = staticmethod(sys.is_finalizing)
    _time: Callable[[], float] = staticmethod(time.monotonic)
    _source_in_use: Any = None

    def __init__(
        self,
        iterable: Iterable[_T] | AsyncIterable[_T] | None = None,
        desc: object = None,
        total: float | None = None,
        leave: bool | None = True,
        file: Any = None,
        ncols: int | None = None,
        mininterval: float = 0.1,
        maxinterval: object = None,
        miniters: object = None,
        ascii: bool | str | None = None,
        disable: bool | None = False,
        unit: str = "it",
        unit_scale: float = False,
        dynamic_ncols: object = None,
        smoothing: object = None,
        bar_format: object = None,
        initial: float = 0,
        position: int | None = None,
        postfix: object = None,
        unit_divisor: float = 1000,
        write_bytes: bool = False,
        lock_args: object = None,
        nrows: object = None,
        colour: object = None,
        delay: float = 0.0,
        gui: object = None,
        *,
        show: Literal["rank0", "node", "all", "none"] | None = None,
        rank: Rank | int | None = None,
        log_interval: float | None = None,
    ) -> None:
        if iterable is not None and not isinstance(iterable, AsyncIterable):
            _arguments.iterable(iterable, "iterable")
        if show not in _SHOW:
            raise ValueError(f"show is {show!r}; give 'rank0', 'node', 'all' or 'none'")
        if total is None:
            with contextlib.suppress(TypeError, AttributeError, NotImplementedError, OverflowError):
                total = len(iterable)  # type: ignore[arg-type]
        output = Output(file, write_bytes)
        if disable is None:
            disable = not output.is_terminal
        if leave is None:
            leave = not (_shown if position is None else position)

        self.iterable, self.unit, self.initial, self.leave = iterable, unit, initial, leave
        self._desc, self._total, self._postfix = _text(desc), total, ""
        whole, self._fraction = _split("initial", initial)
        self._started_at, self._started_from = self._time(), initial
        multiplier = _amount("unit_scale", unit_scale or 0)
        prefixes = _native.PROGRESS_BINARY if unit_divisor == 1024 else _native.PROGRESS_DECIMAL
        options: dict[str, Any] = {
            "label": self._desc,
            "unit": _text(unit),
            "total": _whole_total(total),
            "initial": whole,
            "rank": _rank_numbers(rank),
            "show": _SHOW[show if output.is_open else "none"],
            "style": output.style,
            "flags": (prefixes if multiplier == 1 else 0)
            | (0 if leave else _native.PROGRESS_TRANSIENT)
            | (_native.PROGRESS_ASCII if ascii or output.is_ascii else 0),
            "descriptor": output.descriptor,
            "width": output.width if ncols is None else _columns(ncols),
            "capture": output.capture,
            "position": 0 if position is None else _row(position),
            "multiplier": multiplier,
            "delay": _amount("delay", delay),
            "interval": _interval("mininterval", mininterval),
            "log_interval": _interval("log_interval", log_interval),
        }
        self._is_hidden, self._plan = False, (options, output)
        if disable:
            self._open(**options | _NOT_DRAWN)
        else:
            self._open_to_draw()
        self._is_open = True
        if isinstance(postfix, Mapping):
            self.set_postfix(postfix)
        elif postfix:
            self.set_postfix_str(postfix)
        self._deliver()

    def _open_to_draw(self, **changes: object) -> None:
        options, output = self._plan
        try:
            self._open(**options | changes)
        except Exhausted as why:
            warnings.warn(f"this bar will count but not draw: {why}", RuntimeWarning, stacklevel=3)
            self._open(**options | changes | _NOT_DRAWN)
        self._was_wanted = True
        if self._is_shown():
            self._output = output
            # Another thread may take an empty list away meanwhile.
            while not self._is_listed():
                _shown.setdefault(output.capture, {})[id(self)] = weakref.ref(self)
            output.flush()

    @property
    def disable(self) -> bool:
        """Whether the bar is not drawn. Only a rank that may draw it can turn it on."""
        return self._is_hidden or self._output is None

    @disable.setter
    def disable(self, disable: object) -> None:
        if not self._is_open:
            return
        if not (disable or self._was_wanted):
            with contextlib.suppress(Forked):
                self._refresh()  # An inherited bar stays as it is.
                total, self._is_hidden = _whole_total(self._total), False
                self._open_to_draw(label=self._desc, total=total, initial=self._count())
                self._change(self._set_note, self._postfix)
        elif bool(disable) != self._is_hidden:
            self._is_hidden = bool(disable)
            self._change(self._set_line, "" if disable else None)

    @property
    def n(self) -> float:
        """The count so far. Setting it before any work has been counted resumes from there."""
        return self._count() + self._fraction

    @n.setter
    def n(self, count: float) -> None:
        if self.n == self._started_from:
            self._started_at, self._started_from = self._time(), count
        whole, self._fraction = _split("n", count)
        self._change(self._set_count, whole)

    @property
    def total(self) -> float | None:
        """The count at which the work is done, if that is known."""
        return self._total

    @total.setter
    def total(self, total: float | None) -> None:
        self._change(self._set_total, _whole_total(total))
        self._total = total

    @property
    def desc(self) -> str:
        """The text before the bar."""
        return self._desc

    @desc.setter
    def desc(self, desc: object) -> None:
        self._desc = _text(desc)
        self._change(self._set_label, self._desc)

    @property
    def postfix(self) -> str:
        """The text after the rate."""
        return self._postfix

    @postfix.setter
    def postfix(self, postfix: object) -> None:
        self._show_postfix(postfix)

    def _show_postfix(self, postfix: object) -> None:
        self._postfix = _text(postfix)
        self._change(self._set_note, self._postfix)

    @property
    def format_dict(self) -> dict[str, Any]:
        """The bar's figures, under tqdm's names. `rate` is this run's mean, or None."""
        elapsed, done = self._time() - self._started_at, self.n - self._started_from
        rate = done / elapsed if done > 0 and elapsed > 0 else None
        figures = {"n": self.n, "total": self.total, "elapsed": elapsed, "rate": rate}
        texts = {"prefix": self.desc, "postfix": self.postfix, "unit": self.unit}
        return {**figures, **texts, "initial": self.initial}

    def set_description(self, desc: object = None, refresh: bool = True) -> None:
        """Changes the text before the bar. Every change is drawn in its turn, `refresh` or not."""
        self.desc = f"{desc}: " if desc else ""

    def set_description_str(self, desc: object = None, refresh: bool = True) -> None:
        """As `set_description`, but `desc` is kept with no colon added."""
        self.desc = desc

    def set_postfix(
        self, ordered_dict: Mapping[str, object] | None = None, refresh: bool = True, **kwargs: Any
    ) -> None:
        """Shows `name=value` pairs after the rate."""
        pairs = dict(ordered_dict or {}) | dict(sorted(kwargs.items()))
        self.postfix = ", ".join(f"{name}={_brief(value)}" for name, value in pairs.items())

    def set_postfix_str(self, s: object = "", refresh: bool = True) -> None:
        """Shows text after the rate."""
        self.postfix = s

    def reset(self, total: float | None = None) -> None:
        """Starts again from 0, with a fresh clock and, if given, a new total."""
        if total is not None:
            self.total = total
        self._fraction, self._started_at, self._started_from = 0, self._time(), 0
        self._change(self._reset)

    def refresh(self, nolock: bool = False, lock_args: object = None) -> None:
        """Has the bar redrawn in its turn, though nothing has changed but the time."""
        self._change(self._refresh)

    def clear(self, nolock: bool = False) -> None:
        """Takes the bar off the screen until it next changes."""
        self._change(self._hide)

    def close(self) -> None:
        """Writes the last line. From then on the bar only counts, as tqdm's callers expect."""
        if self._is_open:
            self._is_open = False
            # A forked child has an empty list, and must not flush what its parent has buffered.
            output = self._output if not self._is_finalizing() and self._unlist() else None
            if output is not None:
                output.flush()
            self._close()
            if output is not None:
                self._deliver()

    def _is_listed(self) -> bool:
        return self._output is not None and id(self) in _shown.get(self._output.capture, ())

    def _unlist(self) -> bool:
        capture = 0 if self._output is None else self._output.capture
        bars = _shown.get(capture, {})
        was_listed = bars.pop(id(self), None) is not None
        if not bars and (bars := _shown.pop(capture, {})):  # Another thread has just listed one.
            _shown.setdefault(capture, {}).update(bars)
        return was_listed

    @classmethod
    def write(cls, s: object, file: Any = None, end: str = "\n", nolock: bool = False) -> None:
        """Prints above the bars, on every rank that calls it. `file` is stdout by default."""
        stream = sys.stdout if file is None else file
        if stream is not None:
            with cls.external_write_mode(stream):
                stream.write(f"{s}{end}")

    @classmethod
    @contextlib.contextmanager
    def external_write_mode(cls, file: Any = None, nolock: bool = False) -> Iterator[None]:
        """Takes the bars off the screen while the block prints."""
        try:
            _native.pause_bars()
            _deliver_to_each_output()
            yield
            stream = sys.stdout if file is None else file
            if _shown and hasattr(stream, "flush"):
                stream.flush()
        finally:
            _native.resume_bars()
            _deliver_to_each_output()

    def __iter__(self) -> Iterator[_T]:
        return self._iterate(self._source())

    def __aiter__(self) -> AsyncIterator[_T]:
        self._source_in_use = None
        return self

    async def __anext__(self) -> _T:
        """An item counts as it is given out, as nothing tells when an `async for` is left."""
        try:
            if (source := self._source_in_use) is None:
                start: Any = aiter if isinstance(self.iterable, AsyncIterable) else iter
                source = self._source_in_use = start(self._source())
            item: _T = await anext(source) if hasattr(source, "__anext__") else next(source)
        except StopIteration:
            self.close()
            raise StopAsyncIteration from None
        except BaseException:
            self.close()
            raise
        self.update(1)
        return item

    def __reversed__(self) -> Iterator[_T]:
        return self._iterate(reversed(self._source()))

    def __contains__(self, item: object) -> bool:
        return item in self._source()

    def __len__(self) -> int:
        if hasattr(self.iterable, "__len__"):
            return len(self._source())
        if not (length := _whole_total(self.total)) and self.total != 0:
            raise TypeError("this bar has no length, as its total is unknown")
        return length

    def __bool__(self) -> bool:
        return self.total > 0 if self.total is not None else True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._is_open:
            self.close()

    def _source(self) -> Any:
        if self.iterable is None:
            raise TypeError("this bar has nothing to loop over; give an iterable, or call update()")
        return self.iterable

    def _update_slowly(self, n: float) -> None:
        """What the C method leaves: fractions, steps back, and other libraries' numbers."""
        before = self._count()
        whole, self._fraction = _split("n", before + self._fraction + _number("n", n))
        if whole < before:
            self._change(self._set_count, whole)
        else:
            _native.Bar.update(self, whole - before)

    def _change(self, change: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(Forked):
            change(*arguments)
        self._deliver()

    def _deliver(self) -> None:
        """Passes on any text that the core has drawn for an object that it cannot write to."""
        try:
            text = self._read()
        except Forked:
            if self._raises_after_fork:
                raise
        else:
            if text and (output := self._output) is not None:
                output.write(text)


def _deliver_to_each_output() -> None:
    """Any one bar fetches the text of all that share its output."""
    for bars in _shown.copy().values():
        # Another thread may open or close one meanwhile, and then delivers the text itself.
        with contextlib.suppress(RuntimeError, StopIteration):
            if (bar := next(reversed(bars.values()))()) is not None:
                bar._deliver()


def _close_all() -> None:
    for bars in _shown.copy().values():
        for reference in reversed(bars.copy().values()):
            if (bar := reference()) is not None:
                bar.close()


def _text(given: object) -> str:
    return "" if given is None else str(given)


def _brief(value: object) -> str:
    text = str(value).strip()
    return min(text, f"{value:.3g}", key=len) if isinstance(value, int | float) else text


def _number(name: str, given: Any) -> float:
    if isinstance(given, float):
        return float(given)
    with contextlib.suppress(TypeError):
        return operator.index(given)
    if not hasattr(given, "__float__"):
        raise TypeError(f"{name} is {given!r}; give a number")
    return float(given)


def _amount(name: str, given: object) -> float:
    number = _number(name, given)
    if not number >= 0:
        raise ValueError(f"{name} is {given!r}; give a number that is not negative")
    return number


def _interval(name: str, seconds: float | None) -> float:
    """In the C API 0 is the default, and a millisecond is as short as can be."""
    return 0 if seconds is None else max(_amount(name, seconds), 0.001)


def _split(name: str, given: object) -> tuple[int, float]:
    """The whole count that the core keeps, and the rest."""
    number = _number(name, given)
    if not abs(number) <= _LARGEST:
        raise ValueError(f"{name} is {given!r}; give a finite number below 2**63")
    # Ten steps of 0.1 fall just short of 1.
    whole = max(number if isinstance(number, int) else math.floor(number + 1e-9), 0)
    return whole, number - whole


def _whole_total(total: object) -> int:
    """0 is unknown, as are the infinite and negative totals that stand for it."""
    number = 0 if total is None else _number("total", total)
    return math.ceil(number) if 0 < number <= _LARGEST else 0


def _columns(ncols: object) -> int:
    return int(min(max(_number("ncols", ncols), 0), 2**16))


def _row(position: object) -> int:
    return int(min(_amount("position", position), _LARGEST)) or _native.TOP_ROW


def _rank_numbers(given: Rank | int | None) -> tuple[int, int, int]:
    """(-1, -1, -1) leaves it to the core. Ranks that mp.spawn starts have no variables."""
    if given is None:
        group = sys.modules.get("torch.distributed")
        if group is None or not getattr(group, "is_initialized", bool)():
            return -1, -1, -1
        with contextlib.suppress(ValueError):
            if _native.detect_rank()[:2] == (group.get_rank(), group.get_world_size()):
                return -1, -1, -1
        return group.get_rank(), group.get_world_size(), -1
    from unhang import _rank

    return _rank.numbers(given if isinstance(given, _rank.Rank) else _rank.Rank(given))


progress._own_update()
atexit.register(_close_all)
os.register_at_fork(after_in_child=_shown.clear)
