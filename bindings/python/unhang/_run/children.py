"""Carries `unhang run` into the ranks that the script starts, and says so where it cannot."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

import unhang
from unhang._guard import errors
from unhang._patches.imports import when_imported

_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_PLAIN_FLAGS = ("-u", "-B", "-O", "-OO")
# Run in a spawned child before it has its parent's sys.path.
_PREPARE = """\
import sys
sys.path.append({home!r})
from unhang._run import session
sys.path.pop()
session.prepare()
"""

# The module of the function that this process was started to run, if it is a daemon.
_daemon_target: str | None = None


def wrap() -> None:
    when_imported("multiprocessing.process", _wrap_process)
    when_imported("multiprocessing.spawn", _wrap_spawn)
    when_imported("subprocess", _wrap_popen)


def may_guard() -> bool:
    """A daemon is ended by its parent when all is well, which would look like a lost rank."""
    if _daemon_target is None or _daemon_target == "torch.multiprocessing.spawn":
        return True
    if not _daemon_target.startswith("torch.distributed.checkpoint"):
        _warn("a rank that is a daemon process", "Use unhang.torch.guard() in it")
    return False


@functools.cache
def _warn(what: str, cure: str) -> None:
    print(f"unhang: cannot guard {what}. {cure}.", file=sys.stderr)


def _wrap_process(module: Any) -> None:
    bootstrap = module.BaseProcess._bootstrap

    @functools.wraps(bootstrap)
    def guarded_bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        from unhang._run import session

        global _daemon_target
        target = getattr(process, "_target", None) or process
        _daemon_target = str(getattr(target, "__module__", "")) if process.daemon else None
        process.run = session.watching()(process.run)
        status = bootstrap(process, *args, **kwargs)
        # Here, because a forked child runs no atexit handler.
        session.end()
        return (errors.failed_status() or status) if status == 1 else status

    module.BaseProcess._bootstrap = guarded_bootstrap


class _PreparesOnArrival:
    def __reduce__(self) -> tuple[Any, ...]:
        home = os.path.dirname(os.path.dirname(unhang.__file__))
        return exec, (_PREPARE.format(home=home), {})


def _wrap_spawn(module: Any) -> None:
    preparation_data = module.get_preparation_data

    @functools.wraps(preparation_data)
    def get_preparation_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**preparation_data(*args, **kwargs), "unhang": _PreparesOnArrival()}

    module.get_preparation_data = get_preparation_data


def _wrap_popen(module: Any) -> None:
    initialise = module.Popen.__init__
    position = list(inspect.signature(initialise).parameters).index("env") - 2

    @functools.wraps(initialise)
    def __init__(self: Any, args: Any, *rest: Any, **options: Any) -> None:
        env = rest[position] if len(rest) > position else options.get("env")
        initialise(self, _guarded_command(args, env or os.environ), *rest, **options)

    module.Popen.__init__ = __init__


def _may_be_rank(script: str, env: Mapping[str, str]) -> bool:
    """Whether it is this very script, which may be told its rank in its arguments."""
    # With this process's variables, a guard would at once claim this process's place in the job.
    if env.get("UNHANG_RENDEZVOUS") and unhang.rank().world_size != 1:
        return False
    try:
        return os.path.samefile(script, getattr(sys.modules["__main__"], "__file__", ""))
    except (OSError, ValueError):
        return False


def _guarded_command(command: Any, env: Mapping[str, str]) -> Any:
    """A command that is given a rank of its own goes through `unhang run` too, if it is Python."""
    words = list(command) if isinstance(command, list | tuple) else [command]
    if not all(isinstance(word, str | os.PathLike) for word in words):
        return command
    words = [os.fsdecode(word) for word in words]
    line = f" {' '.join(words)} "
    if "unhang run " in line:
        return command
    is_rank = any(env.get(name) not in (None, os.environ.get(name)) for name in _RANK_VARIABLES)
    flags = 1
    while words[flags : flags + 1] and words[flags] in _PLAIN_FLAGS:
        flags += 1
    python, program = words[:flags], words[flags:]
    is_our_python = (
        python[:1] == [sys.executable]
        and env.get("PYTHONPATH") == os.environ.get("PYTHONPATH")
        and bool(program)
        and (program[0] == "-m" or not program[0].startswith("-"))
    )
    if is_our_python and (
        is_rank or _may_be_rank(program[0], env) or "torch.distributed.run" in program[:2]
    ):
        return [*python, "-m", "unhang", "run", *program]
    if is_rank or any(f"{c}{name} " in line for name in ("torchrun", "mpirun") for c in " /"):
        _warn("the ranks that this script starts", "Start each with `python -m unhang run`")
    return command
