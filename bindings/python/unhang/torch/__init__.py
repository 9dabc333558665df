"""unhang for PyTorch: the guard, a data loader, and the C++ operators."""

from __future__ import annotations

import importlib
import re
from typing import TYPE_CHECKING, Any

from unhang import _native
from unhang._patches import sends as _sends
from unhang._patches import waits as _waits

try:
    import torch as _torch
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "unhang.torch needs PyTorch 2.6 or later, which this Python does not have: "
        "run `pip install torch`. The rest of unhang works without it.",
        name="torch",
    ) from None

if [int(part) for part in re.findall(r"\d+", _torch.__version__)[:2]] < [2, 6]:
    raise ImportError(
        f"unhang.torch needs PyTorch 2.6 or later, but {_torch.__version__} is installed: "
        "run `pip install --upgrade torch`. The rest of unhang works without it."
    )

if not _native.guard_disabled():
    # Now, as the guard may be made after the group's first call.
    _sends.count_sends()
    _waits.follow_waits()

if TYPE_CHECKING:
    from ._guard.guard import guard
    from ._loader.compare import Comparison, compare_workers
    from ._loader.iterator import LoaderStats
    from ._loader.loader import DataLoader
    from ._loader.worker import sample_generator, sample_seed
    from ._ops import load_ops

__all__ = [
    "Comparison",
    "DataLoader",
    "LoaderStats",
    "compare_workers",
    "guard",
    "load_ops",
    "sample_generator",
    "sample_seed",
]

_HOMES = {
    "Comparison": "._loader.compare",
    "DataLoader": "._loader.loader",
    "LoaderStats": "._loader.iterator",
    "compare_workers": "._loader.compare",
    "guard": "._guard.guard",
    "load_ops": "._ops",
    "sample_generator": "._loader.worker",
    "sample_seed": "._loader.worker",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
