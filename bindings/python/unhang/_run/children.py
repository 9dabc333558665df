"""Carries `unhang run` into the ranks that the script starts, and says so where it cannot."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from typing import Any

from unhang import _exit, _paths
from unhang._guard import errors
from unhang._guard.guard import watched
from unhang._patches import table
from unhang._patches.apply import wrap
from unhang._patches.saves import Function
from unhang._rank import rank

DECORATE = "Put @unhang.guarded on its function"
_RANK_VARIABLES = ("RANK", "LOCAL_RANK")
_YES = ("1", "true", "yes", "on", "y")
_PLAIN_FLAGS = ("-u", "-B", "-O", "-OO")
_LAUNCHERS = ("torchrun", "mpirun", "mpiexec")
_QUESTIONS = {"--version", "-version", "-V", "--help", "-help", "-h", "--info", "-info"}
# Run in a spawned child before it has its parent's sys.path.
_PREPARE = """\
import sys
sys.path.append({home!r})
from {module} import {function}
sys.path.pop()
{function}()
"""

# The module of the function that this process was started to run, if it is a daemon.
_daemon_target: str | None = None
# Whether this process's program runs inside `watched`, so that no error leaves it unseen.
is_watched = False
# Whether the user has asked for the workers of launchers to be guarded.
wants_workers = False
# Whether a function is running whose end will end the guard, however long the process lives.
is_in_task = False


def follow(prepare: Callable[[], None], end: Callable[[], None]) -> None:
    """A child of `multiprocessing` calls `prepare` before its function, and `end` after it."""
    wrap(table.PROCESS_BOOTSTRAP, functools.partial(_ending_with, end))
    wrap(table.SPAWN_DATA, functools.partial(_starting_with, prepare))
    wrap(table.POPEN, _guarding_ranks)


def unhang_auto(env: Mapping[str, str]) -> bool:
    """Whether a Python with these variables guards itself. It takes UNHANG_DISABLE's words."""
    word = env.get("UNHANG_AUTO", "").strip().lower()
    if word not in (*_YES, "", "0", "false", "no", "off", "n"):
        raise ValueError(f"UNHANG_AUTO is {env['UNHANG_AUTO']!r}; give 1 or 0")
    return word in _YES


def is_ray_worker() -> bool:
    main = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    return main.endswith("/ray/_private/workers/default_worker.py")


def may_guard() -> bool:
    """A worker is ended by its launcher when all is well, which would look like a lost rank.

    Only its target tells a rank that torch has spawned from a pool's worker.
    """
    if is_in_task:
        return True
    if is_ray_worker():
        # Ray Train makes the group first, and then calls the function, which is guarded.
        if table.RAY_TRAIN.module not in sys.modules:
            warn("a rank that is a task or an actor of Ray's", DECORATE)
        return False
    if _daemon_target in (None, "torch.multiprocessing.spawn"):
        return True
    if str(_daemon_target).startswith("torch.distributed.checkpoint"):
        return False
    if _daemon_target == table.POOL_WORKER.module and wants_workers:
        warn("a rank that starts its engine in a pool's initializer", DECORATE)
        return False
    if not wants_workers:
        warn("a rank that is a daemon process", f"{DECORATE}, or set UNHANG_AUTO=1")
    return wants_workers


@functools.cache
def warn(what: str, cure: str) -> None:
    _exit.warn(f"cannot guard {what}. {cure}.")


def _ending_with(end: Callable[[], None], bootstrap: Function) -> Function:
    @functools.wraps(bootstrap)
    def guarded_bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        global _daemon_target, is_watched, is_in_task
        is_watched, is_in_task = True, False
        target = getattr(process, "_target", None) or process
        _daemon_target = str(getattr(target, "__module__", "")) if process.daemon else None
        process.run = functools.partial(watched, process.run)
        status = bootstrap(process, *args, **kwargs)
        # Here, because a forked child runs no atexit handler.
        end()
        return (errors.failed_status() or status) if status == 1 else status

    return guarded_bootstrap


def _starting_with(prepare: Callable[[], None], preparation_data: Function) -> Function:
    home = os.path.dirname(os.path.dirname(_paths.__file__))
    source = _PREPARE.format(home=home, module=prepare.__module__, function=prepare.__name__)

    class PreparesOnArrival:
        def __reduce__(self) -> tuple[Any, ...]:
            return exec, (source, {})

    @functools.wraps(preparation_data)
    def get_preparation_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**preparation_data(*args, **kwargs), "unhang": PreparesOnArrival()}

    return get_preparation_data


def _guarding_ranks(initialise: Function) -> Function:
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def __init__(*args: Any, **kwargs: Any) -> None:
        command = None
        # Whatever is wrong with the arguments, Popen has its own words for it.
        with contextlib.suppress(Exception):
            call = signature.bind(*args, **kwargs)
            command = _guarded_command(call.arguments)
        if command is None:
            initialise(*args, **kwargs)
            return
        given, call.arguments["args"] = call.arguments["args"], command
        initialise(*call.args, **call.kwargs)
        call.arguments["self"].args = given

    return __init__


def _guarded_command(arguments: dict[str, Any]) -> list[str] | None:
    """A command that is given a rank of its own goes through `unhang run` too, if it is Python."""
    command, env = arguments["args"], arguments.get("env")
    env = {
        os.fsdecode(name): os.fsdecode(value)
        for name, value in (os.environ if env is None else env).items()
    }
    words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
    if arguments.get("shell"):
        words = shlex.split(words[0])
    if "unhang run " in " ".join(words) or unhang_auto(env):
        return None
    is_rank = any(env.get(name) not in (None, os.environ.get(name)) for name in _RANK_VARIABLES)
    flags = 1
    while words[flags : flags + 1] and words[flags] in _PLAIN_FLAGS:
        flags += 1
    python, program = words[:flags], words[flags:]
    is_our_python = (
        python[:1] == [sys.executable]
        and not (arguments.get("shell") or arguments.get("executable"))
        and env.get("PYTHONPATH") == os.environ.get("PYTHONPATH")
        and bool(program)
        and (program[0] == "-m" or not program[0].startswith("-"))
    )
    if is_our_python and (
        is_rank
        or _may_be_rank(os.path.join(os.fsdecode(arguments.get("cwd") or ""), program[0]), env)
        or "torch.distributed.run" in program[:2]
    ):
        return [*python, "-m", "unhang", "run", *program]
    if is_rank or _launches_ranks(words):
        warn("the ranks that this script starts", "Start each with `python -m unhang run`")
    return None


def _may_be_rank(script: str, env: dict[str, str]) -> bool:
    """Whether it is this very script, which may be told its rank in its arguments."""
    # With this process's variables, a guard would at once claim this process's place in the job.
    if env.get("UNHANG_RENDEZVOUS") and rank().world_size != 1:
        return False
    try:
        return os.path.samefile(script, getattr(sys.modules["__main__"], "__file__", ""))
    except (OSError, ValueError):
        return False


def _launches_ranks(words: list[str]) -> bool:
    """Not `mpirun --version`, nor `which mpirun`: a launcher with something to launch."""
    for index, word in enumerate(words[:-1]):
        if os.path.basename(word).partition(".")[0] in _LAUNCHERS:
            rest = words[index + 1 :]
            return rest[0] not in _QUESTIONS and any(
                ".py" in each or "python" in each or each == "-m" for each in rest
            )
    return False
