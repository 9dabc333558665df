"""tqdm's interface over `unhang.progress`: rank-aware, and with no semaphore to leak.

It imports `_progress` and the modules at the top of the package, and never tqdm itself.
"""

from unhang.compat._tqdm.bar import tqdm, trange

__all__ = ["tqdm", "trange"]

tqdm.__module__ = trange.__module__ = "unhang.compat"
