"""`unhang run` for a rank whose command line is a launcher's: by a call, a decorator or a variable.

A launcher that calls a function in a worker catches its error, and ends the worker when it likes.
So there the guard lasts as long as the function, and the worker outlives a failure if it can.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, TypeVar, cast

from unhang import _exit, _native
from unhang._errors import Error
from unhang._guard import errors, output
from unhang._guard.guard import open_guards, watched
from unhang._patches import table
from unhang._patches.apply import rebind, wrap
from unhang._patches.saves import Function
from unhang._run import children, session

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def install() -> None:
    """Guards the rest of this script, as `unhang run` would have. Call it at the script's top.

    It does nothing under `unhang run`, or when it is called again. For a function that a launcher
    calls in a worker of its own, use `unhang.guarded`.
    """
    if _native.guard_disabled():
        return
    _follow_workers()
    rebind(sys._getframe(1).f_globals)
    process = sys.modules.get("multiprocessing.process")
    is_child = process is not None and process.parent_process() is not None
    # A spawned child imports the script again, and may be no more than a loader's worker.
    is_importing = process is not None and hasattr(process.current_process(), "_inheriting")
    if children.is_in_task or children.is_watched or is_importing:
        return
    if is_child or children.is_ray_worker():
        children.warn("a worker by unhang.install(), as its errors are caught", children.DECORATE)
    elif session.open_guard() is None:
        session.start(watched=False)
        session.connect_to_running_engines()


def guarded(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes each call of a worker's function one rank's life, guarded as by `unhang run`.

    An error that leaves it fails the job, and goes on to the launcher once no rank holds the exit.
    The process then lives on, for the launcher to use again or to end.
    """
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if not callable(function) or isinstance(function, type) or any(it(function) for it in kinds):
        raise TypeError(f"guarded takes a function that works before it returns, not {function!r}")

    # Launchers pickle this by value, so it names nothing but a function that can be imported.
    @functools.wraps(function)
    def worker(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return run_guarded(function, *args, **kwargs)

    return worker


def run_guarded(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    if _native.guard_disabled():
        return function(*args, **kwargs)
    session.prepare()
    rebind(getattr(inspect.unwrap(function), "__globals__", {}))

    def connect_and_call() -> _Result:
        if session.open_guard() is None:
            session.enter()
            session.connect_to_running_engines()
        return function(*args, **kwargs)

    return _run_task(connect_and_call)


def _run_task(task: Callable[[], _Result]) -> _Result:
    """Ends a guard that the task opens as the task ended. Under an earlier guard it only calls."""
    if session.open_guard() is not None or children.is_in_task:
        return task()
    has_outer_guard = bool(open_guards())
    children.is_in_task = True
    try:
        with _answering_pool():
            try:
                return cast(_Result, watched(task))
            finally:
                if (guard := session.open_guard()) is not None:
                    guard.finish()
    finally:
        children.is_in_task = False
        if errors.failed_status() is not None and not has_outer_guard:
            _native.guard_disarm()


@contextlib.contextmanager
def _answering_pool() -> Iterator[None]:
    """A `multiprocessing.Pool` would wait for ever for the task of a worker that the guard ends."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _POOL_LOOP:
        frame = frame.f_back
    names = dict(frame.f_locals) if frame else {}
    # A worker that was forked from inside a task has that task's frames below its own.
    if not {"put", "job", "i"} <= names.keys() or not _is_pool_worker():
        yield
        return
    error = Error("the guard has ended this worker, as its job has failed; stderr has the cause")
    answer = functools.partial(names["put"], (names["job"], names["i"], (False, error)))
    output.before_ending.append(answer)
    try:
        yield
    finally:
        output.before_ending.remove(answer)


_POOL_LOOP = tuple(table.POOL_WORKER.target.split(":"))


def _is_pool_worker() -> bool:
    """Not a thread of a `ThreadPool`, which has the same loop."""
    process = sys.modules["multiprocessing"].current_process()
    is_main = threading.current_thread() is threading.main_thread()
    target = getattr(process, "_target", None)
    return is_main and getattr(target, "__module__", None) == table.POOL_WORKER.module


def _running_tasks(loop: Function) -> Function:
    class Tasks:
        def __init__(self, queue: Any) -> None:
            self._queue = queue

        def __getattr__(self, name: str) -> Any:
            return getattr(self._queue, name)

        def get(self) -> Any:
            # A guard that the initializer has opened is the program's own business.
            if (task := self._queue.get()) is None or open_guards():
                return task
            job, index, function, args, kwargs = task
            return job, index, _run_task, (lambda: function(*args, **kwargs),), {}

    @functools.wraps(loop)
    def worker(inqueue: Any, *args: Any, **kwargs: Any) -> Any:
        return loop(Tasks(inqueue) if _is_pool_worker() else inqueue, *args, **kwargs)

    return worker


def _guarding_target(real_run: Function) -> Function:
    @functools.wraps(real_run)
    def run(runner: Any, target: Function, *args: Any, **kwargs: Any) -> Any:
        return real_run(runner, guarded(target), *args, **kwargs)

    return run


def _follow_workers() -> None:
    session.prepare()
    children.wants_workers = True
    wrap(table.POOL_WORKER, _running_tasks)
    wrap(table.RAY_TRAIN, _guarding_target)


def start_by_variable() -> None:
    """For unhang.pth, in every Python that starts. Only one that starts an engine gets a guard."""
    try:
        if children.unhang_auto(os.environ) and not _native.guard_disabled():
            _follow_workers()
    except (ValueError, Error) as error:
        _exit.warn(f"this process has no guard: {error}")
