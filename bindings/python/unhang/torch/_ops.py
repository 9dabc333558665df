"""Builds `torch.ops.unhang` against the installed PyTorch, once, with only a C++ compiler."""

from __future__ import annotations

import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

import unhang

_SOURCES = Path(unhang.get_include()).parent / "share" / "torch"
_TORCH = Path(torch.__file__).parent
# conda-forge keeps the libraries and the headers in its prefix, and links only to the libraries.
_PREFIX = (_TORCH / "lib" / "libc10.so").resolve().parent.parent
# The first stable ABI that can give a tensor a deleter.
_STABLE_SINCE = (2, 11)


def _release() -> tuple[int, int]:
    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def _abi_flags() -> list[str]:
    """Everything about PyTorch that a built library depends on."""
    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    if _release() >= _STABLE_SINCE:
        target = _STABLE_SINCE[0] << 56 | _STABLE_SINCE[1] << 48
        return [*flags, f"-DTORCH_TARGET_VERSION={target:#x}ULL"]
    return [*flags, f'-DUNHANG_BUILT_FOR="{torch.__version__}"']


def _library_path() -> Path:
    digest = hashlib.sha256(repr((unhang.__version__, _abi_flags(), platform.libc_ver())).encode())
    for source in sorted(_SOURCES.iterdir()):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME", "").strip() or "~/.cache") / "torch_extensions"
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR", "").strip() or cache).expanduser()
    return folder.absolute() / "unhang" / f"ops-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def _command(output: Path) -> list[str]:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise unhang.Unavailable(
            f"torch.ops.unhang needs a C++ compiler, and {compiler[0]!r} was not found: "
            "install g++, or name another compiler in CXX"
        )
    standard = "-std=c++20" if _release() >= _STABLE_SINCE else "-std=c++17"
    return [
        *(*compiler, standard, "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
        *_abi_flags(),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *("-I", unhang.get_include(), "-isystem", str(_TORCH / "include")),
        *("-isystem", str(_PREFIX / "include")),
        *(str(_SOURCES / "ops.cpp"), "-o", str(output)),
        # No run path: these are loaded already, and a second libunhang would be a second registry.
        *(unhang.get_library(), "-L", str(_TORCH / "lib"), "-ltorch_cpu", "-lc10"),
    ]


def build() -> Path:
    """Gives the path of the library, which it compiles unless that has been done."""
    library = _library_path()
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=library.parent)
    except OSError as error:
        raise unhang.Unavailable(
            f"cannot build torch.ops.unhang in {str(library.parent)!r} ({error.strerror}): "
            "set TORCH_EXTENSIONS_DIR to a folder that you can write to"
        ) from error
    # Ranks that build at once each rename a whole file into place, so there is no lock to go stale.
    with scratch as folder:
        command = _command(Path(folder, library.name))
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise unhang.Error(
                f"torch.ops.unhang did not compile against PyTorch {torch.__version__}; check CXX "
                f"and CXXFLAGS.\n{shlex.join(command)}\n{result.stderr[-4000:]}"
            )
        Path(folder, library.name).replace(library)
    return library


@functools.cache
def load_ops() -> Any:
    """Registers `torch.ops.unhang` and returns it. The first call on a machine compiles it."""
    torch.ops.load_library(str(build()))  # type: ignore[no-untyped-call]
    return torch.ops.unhang
