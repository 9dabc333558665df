"""Stands in for `tqdm.autonotebook`. One bar serves terminals, logs, notebooks and `async for`."""

from unhang.compat._tqdm import tqdm, trange

__all__ = ["tqdm", "trange"]
