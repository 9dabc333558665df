"""Runs a file or a module with the `__main__`, `sys.argv` and `sys.path` that `python` gives it.

Tracebacks leave out the frames up to the last one of this file.
"""

from __future__ import annotations

import builtins
import functools
import importlib.machinery
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from typing import Any

from unhang._guard.guard import watched

_replaced_main: list[types.ModuleType] = []


class UsageError(Exception):
    """The command line makes no sense."""


def parse(argv: list[str]) -> Callable[[], None]:
    """Everything after the script's name is the script's, whatever it looks like."""
    first, *rest = argv or [""]
    if first.startswith(("--local-rank=", "--local_rank=")):
        # torch.distributed.launch puts it first, where the script would have been.
        skip = 2 if rest[:1] in (["-m"], ["--"]) else 1
        return parse([*rest[:skip], first, *rest[skip:]] if rest else [])
    if first.startswith("-m"):
        module, *rest = ([first[2:], *rest] if first != "-m" else rest) or [""]
        if not module:
            raise UsageError("-m needs the name of a module")
        return functools.partial(_run_module, module, rest)
    if first == "--":
        first, *rest = rest or [""]
    elif first.startswith("-"):
        raise UsageError(f"unknown option {first!r}; Python's own go before `-m unhang`")
    if not first:
        raise UsageError("a script is missing")
    if pkgutil.get_importer(first) is not None:  # a directory or a zip file
        return functools.partial(_run_directory, first, rest)
    try:
        with open(first, "rb") as file:
            source = file.read()
    except OSError as error:
        raise OSError(
            f"cannot open {os.path.abspath(first)!r}: {error.strerror}. "
            "Give the path of a script or a program, or -m and the name of a module"
        ) from None
    return functools.partial(_run_file, first, source, rest)


def _become_main(argv: list[str], directory: str, *, always: bool = False) -> dict[str, Any]:
    sys.argv[:] = argv
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = directory
    elif always:
        sys.path.insert(0, directory)
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if sys.version_info < (3, 14):
        vars(main)["__annotations__"] = {}
    _replaced_main.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    return vars(main)


def _run_file(path: str, source: bytes, arguments: list[str]) -> None:
    names = _become_main([path, *arguments], os.path.dirname(os.path.realpath(path)))
    path = os.path.join(os.getcwd(), path)
    loader: importlib.machinery.SourceFileLoader | importlib.machinery.SourcelessFileLoader
    if path.endswith(".pyc"):
        loader = importlib.machinery.SourcelessFileLoader("__main__", path)
        code: Any = loader.get_code("__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = compile(source, path, "exec", dont_inherit=True)
    names.update(__file__=path, __loader__=loader)
    if sys.version_info < (3, 15):
        names["__cached__"] = None
    forgets_file = True
    try:
        watched(exec, code, names)  # here too, as a signal handler can run in the `finally`
    except SystemExit:
        # Before 3.14, Python began to shut down from here, with the names still in place.
        forgets_file = sys.version_info >= (3, 14)
        raise
    finally:
        if forgets_file:
            names.pop("__file__", None)
            names.pop("__cached__", None)


# The function that the interpreter itself calls for -m. The public run_module would put the old
# `__main__` back before the script's threads and atexit handlers have run.
_run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]


def _run_module(name: str, arguments: list[str]) -> None:
    _become_main(["-m", *arguments], os.getcwd())
    _run_module_as_main(name)


def _run_directory(path: str, arguments: list[str]) -> None:
    _become_main([path, *arguments], os.path.join(os.getcwd(), path), always=True)
    _run_module_as_main("__main__", alter_argv=False)
