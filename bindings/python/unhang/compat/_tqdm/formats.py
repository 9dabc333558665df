"""tqdm's `format_*` functions. They are pure, and serve a bar whose line the core cannot write."""

from __future__ import annotations

import datetime
import math
import re
import unicodedata
from typing import Any

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PLAIN_COLOUR = "\x1b[0m"
_BLOCKS, _DIGITS = " ▏▎▍▌▋▊▉█", " 123456789#"
_GAUGE_CELLS = 10


def format_sizeof(num: float, suffix: str = "", divisor: float = 1000) -> str:
    """Three digits, a prefix such as k or M, and `suffix`."""
    for prefix in ("", *"kMGTPEZ"):
        if abs(num) < 999.5:
            decimals = (abs(num) < 99.95) + (abs(num) < 9.995)
            return f"{num:.{decimals}f}{prefix}{suffix}"
        num /= divisor
    return f"{num:.1f}Y{suffix}"


def format_interval(t: float) -> str:
    """Seconds as MM:SS, with the hours in front if there are any."""
    seconds = abs(int(t))
    hours = f"{seconds // 3600}:" if seconds >= 3600 else ""
    return f"{'-' * (t <= -1)}{hours}{seconds // 60 % 60:02}:{seconds % 60:02}"


def format_num(n: float) -> str:
    """The number as it is, or to three digits if that is shorter."""
    return min(str(n), re.sub(r"(e[+-])0", r"\1", f"{n:.3g}"), key=len)


class _Gauge:
    """`{bar}`. Its format may give a width, and then a for ASCII, u for Unicode or b for blank."""

    def __init__(self, share: float, shades: str) -> None:
        self._share, self._shades = min(max(share, 0), 1), shades
        self.cells = 0
        self.is_used = False

    def __format__(self, wish: str) -> str:
        self.is_used = True
        shades = {"a": _DIGITS, "u": _BLOCKS, "b": "  "}.get(wish[-1:].lower(), self._shades)
        cells = int(wish.rstrip("aubAUB") or self.cells)
        cells = cells + self.cells if cells < 0 else cells
        whole, part = divmod(int(self._share * cells * (len(shades) - 1)), len(shades) - 1)
        return (shades[-1] * whole + shades[part]).ljust(cells, shades[0])[: max(cells, 0)]


def format_meter(
    n: float,
    total: float | None,
    elapsed: float,
    ncols: int | None = None,
    prefix: str = "",
    ascii: bool | str | None = False,
    unit: str = "it",
    unit_scale: float = False,
    rate: float | None = None,
    bar_format: str | None = None,
    postfix: Any = None,
    unit_divisor: float = 1000,
    initial: float = 0,
    colour: object = None,
    **extra_kwargs: Any,
) -> str:
    """A bar's line. `bar_format` may use tqdm's fields, and the further keywords. No colour."""
    if not total or total == math.inf or n >= total + 0.5:
        total = None
    if rate is None and elapsed:
        rate = (n - initial) / elapsed
    if unit_scale and unit_scale != 1:
        n, total, rate = n * unit_scale, total and total * unit_scale, rate and rate * unit_scale
        unit_scale = False

    def amount(number: float) -> str:
        return format_sizeof(number, divisor=unit_divisor) if unit_scale else str(number)

    def pace(number: float | None) -> str:
        return "?" if not number else format_sizeof(number) if unit_scale else f"{number:5.2f}"

    inverse = 1 / rate if rate else None
    left = (total - n) / rate if rate and total else 0
    if isinstance(postfix, str | None):
        postfix = f", {postfix}" if postfix else ""
    fields = {
        **extra_kwargs,
        "n": n,
        "n_fmt": amount(n),
        "total": total,
        "total_fmt": amount(total) if total else "?",
        "percentage": 100 * n / (total or math.inf),
        "elapsed": format_interval(elapsed),
        "elapsed_s": elapsed,
        "eta": _from_now(left),
        "remaining": format_interval(left) if rate else "?",
        "remaining_s": left,
        "rate_noinv": rate,
        "rate_noinv_fmt": f"{pace(rate)}{unit}/s",
        "rate_inv": inverse,
        "rate_inv_fmt": f"{pace(inverse)}s/{unit}",
        "desc": prefix or "",
        "postfix": postfix,
        "unit": unit,
        "unit_divisor": unit_divisor,
        "ncols": ncols,
        "colour": colour,
    }
    shown = "rate_inv" if inverse and inverse > 1 else "rate_noinv"
    fields |= {"rate": fields[shown], "rate_fmt": fields[f"{shown}_fmt"]}
    label = f"{prefix.removesuffix(': ')}: " if prefix else ""
    fields["l_bar"] = f"{label}{fields['percentage']:3.0f}%|" if total else f"{label}|"
    fields["r_bar"] = "| {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]".format(
        **fields
    )
    if bar_format:
        layout = bar_format if prefix else bar_format.replace("{desc}: ", "")
    elif not total:
        fields["l_bar"], layout = label, "{l_bar}{n_fmt}{unit} [{elapsed}, {rate_fmt}{postfix}]"
    elif ncols == 0:
        return f"{fields['l_bar'][:-1]}{fields['r_bar'][1:]}"
    else:
        layout = "{l_bar}{bar}{r_bar}"
    shades = ascii if isinstance(ascii, str) and len(ascii) > 1 else _DIGITS if ascii else _BLOCKS
    gauge = _Gauge(n / total if total else 0, shades)
    line = layout.format_map(fields | {"bar": gauge})
    if gauge.is_used:
        gauge.cells = max(ncols - _width(line), 1) if ncols else _GAUGE_CELLS
        line = layout.format_map(fields | {"bar": gauge})
    return _cut(line, ncols) if ncols else line


def _from_now(seconds: float) -> datetime.datetime:
    try:
        return datetime.datetime.now() + datetime.timedelta(seconds=seconds)
    except OverflowError:
        return datetime.datetime.max


def _width(text: str) -> int:
    plain = COLOUR.sub("", text)
    return len(plain) + sum(unicodedata.east_asian_width(each) in "FW" for each in plain)


def _cut(line: str, columns: int) -> str:
    """A colour takes no room, and none is left switched on."""
    kept, colour = "", _PLAIN_COLOUR
    for piece in re.findall(f"{COLOUR.pattern}|.", line, re.DOTALL):
        if (columns := columns - _width(piece)) < 0:
            break
        kept, colour = kept + piece, piece if len(piece) > 1 else colour
    return kept if colour == _PLAIN_COLOUR else kept + _PLAIN_COLOUR
