"""Stands in for `tqdm.asyncio`. One bar serves terminals, logs, notebooks and `async for`."""

from unhang.compat._tqdm import tqdm, trange

__all__ = ["tarange", "tqdm", "tqdm_asyncio", "trange"]

tqdm_asyncio, tarange = tqdm, trange
