"""Drop-in replacements for code that hangs or leaks: changing one import fixes a project."""

from unhang import _lazy

__all__ = [
    "AsyncDataLoaderMixin",
    "SingletonMeta",
    "ThreadError",
    "threaded_generator",
    "tqdm",
    "trange",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from unhang.compat._async_loader import AsyncDataLoaderMixin
    from unhang.compat._generator import ThreadError, threaded_generator
    from unhang.compat._singleton import SingletonMeta
    from unhang.compat._tqdm import tqdm, trange
else:
    _HOMES = {
        "AsyncDataLoaderMixin": "_async_loader",
        "SingletonMeta": "_singleton",
        "ThreadError": "_generator",
        "threaded_generator": "_generator",
        "tqdm": "_tqdm",
        "trange": "_tqdm",
    }
    __getattr__ = _lazy.exports(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
