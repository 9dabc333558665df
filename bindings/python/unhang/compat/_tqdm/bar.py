"""tqdm's attributes and methods. The core writes the line until the program asks for a look that
only `format_meter` can give, such as a `bar_format`; from then on the core is handed each line.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import time
import warnings
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from unhang import _native
from unhang._errors import Forked
from unhang._progress import progress
from unhang.compat._tqdm import adapters, formats, lock

_T = TypeVar("_T")

_ARGUMENTS = progress.__init__.__code__.co_varnames[1 : progress.__init__.__code__.co_argcount]
# Arguments that stay readable as attributes, beyond those that `progress` keeps.
_KEPT = (
    *("ncols", "nrows", "ascii", "unit_scale", "unit_divisor", "bar_format", "colour", "gui"),
    *("mininterval", "maxinterval", "miniters", "smoothing", "dynamic_ncols", "delay", "lock_args"),
)
_FROM_VARIABLES: dict[str, Callable[[str], object]] = {
    "disable": bool,
    "ncols": int,
    "bar_format": str,
    "mininterval": lambda text: abs(float(text)),
    "delay": lambda text: abs(float(text)),
}
# A subclass that has one of these changes the line.
_LINE_METHODS = (
    *("__str__", "display", "format_dict"),
    *("format_meter", "format_interval", "format_sizeof"),
)
_NOT_COPIED = (
    *("fp", "_output", "_plan", "_source_in_use", "_serial"),
    *("_is_open", "_is_hidden", "_was_wanted", "_is_displaying"),
)
_serials = itertools.count()


class _Look:
    """An attribute that shapes the line, and that the core takes only when the bar opens."""

    def __init__(self, default: object) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bar: tqdm[Any] | None, owner: object = None) -> Any:
        return self._default if bar is None else vars(bar).get(self._name, self._default)

    def __set__(self, bar: tqdm[Any], value: object) -> None:
        is_new = self.__get__(bar) != value
        vars(bar)[self._name] = value
        if is_new:
            bar._write_own_lines()


class tqdm(progress[_T]):
    """Stands in for `tqdm.tqdm`, and for those of `tqdm.auto`, `tqdm.notebook` and `tqdm.asyncio`.

    Unlike `unhang.progress` it obeys `bar_format` and TQDM_DISABLE, and a bar inherited through
    fork goes on counting in silence, as code that was written for tqdm does not expect an error.
    """

    monitor_interval = 0
    """tqdm's callers set this to stop its monitor thread. There is none here."""
    monitor = None

    format_sizeof = staticmethod(formats.format_sizeof)
    format_interval = staticmethod(formats.format_interval)
    format_num = staticmethod(formats.format_num)
    format_meter = staticmethod(formats.format_meter)

    # For code that has `import tqdm`, and so says `tqdm.tqdm`, `tqdm.trange` or `tqdm.auto.tqdm`.
    tqdm: ClassVar[Any]
    auto: ClassVar[Any]
    trange: ClassVar[Any]

    ncols, ascii, bar_format = _Look(None), _Look(None), _Look(None)
    unit, unit_scale, unit_divisor = _Look("it"), _Look(False), _Look(1000)
    mininterval, maxinterval, smoothing, delay, miniters = 0.1, 10.0, 0.3, 0.0, 0
    nrows = colour = lock_args = None
    gui = dynamic_ncols = False
    dynamic_miniters = True

    _instances: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()
    _lock: Any = lock.DEFAULT
    _raises_after_fork = False
    _time = staticmethod(time.time)
    _has_own_lines = _is_displaying = False
    fp: Any
    _serial: int
    _position: int | None = None
    _given_postfix: object = None

    if not TYPE_CHECKING:

        def __init__(self, *args, **kwargs):
            given = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
            if len(given) < len(args) + len(kwargs):
                raise TypeError("tqdm() got too many arguments, or one of them twice")
            for name, read in _FROM_VARIABLES.items():
                if name not in given and (text := os.environ.get(f"TQDM_{name.upper()}")):
                    try:
                        given[name] = read(text)
                    except ValueError:
                        warnings.warn(
                            f"TQDM_{name.upper()} is {text!r}; give a number", stacklevel=2
                        )
            self._serial, self._position = next(_serials), given.get("position")
            if isinstance(self._position, int) and self._position < 0:
                self._position = given["position"] = None
            vars(self).update({name: given[name] for name in _KEPT if given.get(name) is not None})
            self.fp = sys.stderr if given.get("file") is None else given["file"]
            self._keep_time()
            self._has_own_lines = (
                bool(self.bar_format)
                or (isinstance(self.ascii, str) and len(self.ascii) > 1)
                or (type(self) is not tqdm and any(map(self._overrides, _LINE_METHODS)))
            )
            # A subclass's line may need what the rest of its own __init__ sets.
            self._is_displaying = True
            super().__init__(**given)
            self._is_displaying = False
            self._opened_to_stay = self.leave
            if self._was_wanted:
                self._instances.add(self)
            if not isinstance(given.get("postfix"), dict | None):
                self.postfix = given["postfix"]
            if self._has_own_lines:
                self._set_line("")
                with contextlib.suppress(AttributeError):
                    self._deliver()

        __init__.__wrapped__ = progress.__init__

    # ---- The line ----

    @property
    def format_dict(self) -> dict[str, Any]:
        """The keywords for `format_meter`."""
        looks = ("ncols", "nrows", "ascii", "unit_scale", "unit_divisor", "bar_format", "colour")
        figures = super().format_dict | {name: getattr(self, name) for name in looks}
        if self._output is not None:
            figures["ascii"] = self.ascii or self._output.is_ascii
            figures["ncols"] = self._output.columns() if self.ncols is None else self.ncols
        return figures

    def __str__(self) -> str:
        return self.format_meter(**self.format_dict)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """Has the bar redrawn in its turn. `msg` takes the line's place until the next."""
        if msg is None and not self._has_own_lines:
            self.refresh()
        elif not self.disable:
            self._has_own_lines = True
            line = self._line() if msg is None else msg
            with contextlib.suppress(Forked):
                self._set_line(formats.COLOUR.sub("", line))
            super()._deliver()
        return not self.disable

    def _line(self) -> str:
        try:
            return str(self)
        except (LookupError, TypeError, ValueError) as why:
            if not self.bar_format:
                raise
            # A bar's look is no reason to end a job, and a later postfix may suit it.
            warnings.warn(f"bar_format {self.bar_format!r} does not fit: {why!r}", stacklevel=1)
            plain: dict[str, Any] = {**self.format_dict, "bar_format": None}
            return formats.format_meter(**plain)

    def _deliver(self) -> None:
        if self._has_own_lines and self._is_displaying:
            return
        if self._has_own_lines and self._is_open and not self.disable:
            self._is_displaying = True
            try:
                self.display()
            finally:
                self._is_displaying = False
        super()._deliver()

    def _write_own_lines(self) -> None:
        if self._is_open and not self._is_displaying:
            self._has_own_lines = True
            self._deliver()

    def _overrides(self, name: str) -> bool:
        return any(name in vars(kind) for kind in type(self).__mro__ if kind not in tqdm.__mro__)

    @property
    def postfix(self) -> Any:
        """The text after the rate, or whatever object a `bar_format` takes its fields from."""
        is_object = self.bar_format and not isinstance(self._given_postfix, str | None)
        return self._given_postfix if is_object else self._postfix

    @postfix.setter
    def postfix(self, postfix: object) -> None:
        self._given_postfix = postfix
        self._show_postfix(postfix)

    def set_postfix_str(self, s: object = "", refresh: bool = True) -> None:
        """Shows text after the rate."""
        self.postfix = "" if s is None else str(s)

    # ---- Time and place ----

    @property
    def start_t(self) -> float:
        """When its clock started, as `time.time` has it."""
        return self._started_at

    @start_t.setter
    def start_t(self, when: float) -> None:
        self._started_at = when
        self._write_own_lines()

    @property
    def last_print_t(self) -> float:
        """When it last moved. Setting it has no effect, as the core decides when to draw."""
        return max(self._time() - self._idle_seconds(), self._started_at)

    @last_print_t.setter
    def last_print_t(self, when: float) -> None:
        pass

    @property
    def last_print_n(self) -> float:
        """`n`, as each count is drawn in its turn. It follows `n`, and need not be set."""
        return self.n

    @last_print_n.setter
    def last_print_n(self, count: float) -> None:
        pass

    def unpause(self) -> None:
        """Leaves the time since the last update out of the clock and the rate."""
        paused = self._time() - self.last_print_t
        self._keep_time()
        self.start_t += paused

    def reset(self, total: float | None = None) -> None:
        """Starts again from 0, with a fresh clock and, if given, a new total."""
        if total == math.inf:
            self.total = total = None
        super().reset(total)

    @property
    def pos(self) -> int:
        """`position`, or else how many of the open bars are older."""
        if self._position is not None:
            return self._position
        return sum(bar._serial < self._serial for bar in list(self._instances))

    @pos.setter
    def pos(self, row: int) -> None:
        self._position = row

    def __lt__(self, other: tqdm[Any]) -> bool:
        return bool(abs(self.pos) < abs(other.pos))

    def __le__(self, other: tqdm[Any]) -> bool:
        return bool(abs(self.pos) <= abs(other.pos))

    # ---- Its life ----

    def __iter__(self) -> Iterator[_T]:
        if type(self) is not tqdm and self._overrides("update"):
            return self._through_update(self._source())
        return super().__iter__()

    def _through_update(self, source: Iterable[_T]) -> Iterator[_T]:
        try:
            for item in source:
                yield item
                self.update(1)
        finally:
            self.close()

    def send(self, value: object) -> Any:
        """Passes `value` to the generator that the bar is over."""
        return self._source().send(value)

    def close(self) -> None:
        """Writes the last line. From then on the bar only counts."""
        if not self._is_open or self._is_finalizing():
            return super().close()
        self._instances.discard(self)
        opened_to_stay = getattr(self, "_opened_to_stay", self.leave)
        is_drawn = not self.disable and self._is_listed()
        try:
            if is_drawn and opened_to_stay and self.leave is not None and not self.leave:
                self._set_line("")
            elif is_drawn:
                self._deliver()
        finally:
            self._has_own_lines = False
            super().close()
        if is_drawn and self.leave and not opened_to_stay and self._output is not None:
            with self.external_write_mode(self.fp):
                self._output.write(f"{self._line()}\n")

    @classmethod
    def _decr_instances(cls, instance: tqdm[Any]) -> None:
        cls._instances.discard(instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the figures, and counts in silence: its stream stays with the original."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}
        return _copy, (type(self), self._count(), self.unit), state

    # ---- For the class ----

    @classmethod
    def get_lock(cls) -> Any:
        """The lock from `set_lock`, or a default. The bars themselves never take it."""
        if not hasattr(cls, "_lock"):  # tqdm's own helpers delete it when they are done.
            cls._lock = lock.DEFAULT
        return cls._lock

    @classmethod
    def set_lock(cls, lock: Any) -> None:
        """Keeps `lock` for `get_lock`."""
        cls._lock = lock

    @classmethod
    @contextlib.contextmanager
    def wrapattr(
        cls,
        stream: Any,
        method: str,
        total: float | None = None,
        bytes: bool = True,
        **tqdm_kwargs: Any,
    ) -> Iterator[Any]:
        """Gives `stream` with a bar on its `method`, which is "read" or "write"."""
        if bytes:
            tqdm_kwargs.update(unit="B", unit_scale=True, unit_divisor=1024)
        with cls(total=total, **tqdm_kwargs) as bar:
            yield adapters.CountedStream(stream, method, bar.update)

    @classmethod
    def pandas(cls, **tqdm_kwargs: Any) -> None:
        """Gives pandas `progress_apply`, `progress_map` and their kin, with these arguments."""
        adapters.add_to_pandas(cls, tqdm_kwargs)

    @classmethod
    def as_completed(
        cls,
        fs: Iterable[Awaitable[Any]],
        *,
        loop: object = None,
        timeout: float | None = None,
        total: float | None = None,
        **tqdm_kwargs: Any,
    ) -> Iterator[Awaitable[Any]]:
        """`asyncio.as_completed`, with a bar."""
        import asyncio

        listed = list(fs)
        total = len(listed) if total is None else total
        done: Any = asyncio.as_completed(listed, timeout=timeout)
        return iter(cls(done, total=total, **tqdm_kwargs))  # type: ignore[arg-type]

    @classmethod
    async def gather(
        cls,
        *fs: Awaitable[Any],
        loop: object = None,
        timeout: float | None = None,
        total: float | None = None,
        return_exceptions: bool = False,
        **tqdm_kwargs: Any,
    ) -> list[Any]:
        """`asyncio.gather`, with a bar."""
        bar = cls(total=len(fs) if total is None else total, **tqdm_kwargs)
        return await adapters.gather(bar, fs, timeout, return_exceptions)


def _copy(kind: type[tqdm[Any]], count: int, unit: str) -> tqdm[Any]:
    """A subclass's __init__ may need other arguments, so only its attributes are put back."""
    bar = _native.Bar.__new__(kind)
    tqdm.__init__(bar, disable=True, unit=unit, initial=count)
    return bar


def trange(*args: int, **kwargs: Any) -> tqdm[int]:
    """`tqdm(range(*args), **kwargs)`."""
    return tqdm(range(*args), **kwargs)


tqdm._own_update()
tqdm.tqdm = tqdm.auto = tqdm
tqdm.trange = staticmethod(trange)
os.register_at_fork(after_in_child=tqdm._instances.clear)
