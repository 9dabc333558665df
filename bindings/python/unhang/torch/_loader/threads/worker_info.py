"""Makes `get_worker_info()` and `torch.initial_seed()` answer as they would in a worker process.

Datasets split their samples by these, so workers that got the trainer's answers would repeat
samples. The threads that an iterable dataset starts get the answers of their starter.
"""

from __future__ import annotations

import contextvars
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import worker as stock_worker

from unhang._patches import apply, table

from ..randomness import Stream
from .seeds import initial_seed


class Identity:
    """One worker's answers. Threads refer to it weakly, as they may outlive the loader."""

    def __init__(self, info: Any, stream: Stream | None) -> None:
        self.info = info
        self.stream = stream
        self.process_info = stock_worker._worker_info

    def assume(self) -> None:
        """Makes the calling thread this worker's own."""
        _own.identity = self
        pass_on_to_new_threads()


class _Own(threading.local):
    identity: Identity | None = None
    is_stacking = False


_own = _Own()
_passed_on: contextvars.ContextVar[weakref.ref[Identity]] = contextvars.ContextVar("unhang_worker")


def pass_on_to_new_threads() -> None:
    """On a worker, for the threads that it starts from within the current context."""
    if _own.identity is not None:
        _passed_on.set(weakref.ref(_own.identity))


def _run_for(
    starter: weakref.ref[Identity], thread: threading.Thread, run: Callable[[], None]
) -> None:
    del vars(thread)["run"]
    _passed_on.set(starter)
    run()


def _passing_on(real_start: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(real_start)
    def start(thread: threading.Thread, *args: Any, **kwargs: Any) -> None:
        if (starter := _passed_on.get(None)) is not None:
            vars(thread)["run"] = functools.partial(_run_for, starter, thread, thread.run)
        real_start(thread, *args, **kwargs)

    return start


def reach_plain_threads() -> None:
    """unhang's threads get their starter's context variables. Those of `threading` do not."""
    apply.wrap(table.THREAD_START, _passing_on)


def _identity() -> Identity | None:
    identity = _own.identity
    if identity is None and (starter := _passed_on.get(None)) is not None:
        identity = starter()
    # They differ in the worker process of a stock loader that this worker has started.
    return identity if identity and identity.process_info is stock_worker._worker_info else None


def _thread_info() -> Any:
    if (identity := _identity()) is None:
        return stock_worker._worker_info
    return None if _own.is_stacking else identity.info


def _thread_seed() -> int:
    if (identity := _identity()) is None:
        return torch.default_generator.initial_seed()
    return initial_seed(identity.stream) if identity.stream else int(identity.info.seed)


def _answer() -> Any:
    # This code runs among the globals of one of PyTorch's modules.
    return _unhang_answer()  # type: ignore[name-defined]  # noqa: F821


def _answer_with(answer: Callable[[], Any], function: Any) -> Any:
    """Changes the function's code, not its name, to reach those who have already imported it."""
    function.__globals__["_unhang_answer"] = answer
    function.__code__ = _answer.__code__
    return function


def stack_as_the_trainer(stack: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`default_collate` asks only to choose shared memory, which is of no use between threads."""
    outer, _own.is_stacking = _own.is_stacking, True
    try:
        return stack(*args, **kwargs)
    finally:
        _own.is_stacking = outer


def _stacking_as_the_trainer(by_type: dict[Any, Any]) -> dict[Any, Any]:
    by_type[torch.Tensor] = functools.partial(stack_as_the_trainer, by_type[torch.Tensor])
    return by_type


def _private_on_workers(new_shared: Any) -> Any:
    """For the many copies of `default_collate` in other libraries."""

    @functools.wraps(new_shared.__func__)
    def new_storage(kind: Any, size: int, **options: Any) -> Any:
        if _identity() is None:
            return new_shared.__func__(kind, size, **options)
        return kind(size, **options)

    return classmethod(new_storage)  # type: ignore[arg-type]


def make_per_thread() -> None:
    apply.wrap(table.WORKER_INFO, functools.partial(_answer_with, _thread_info))
    apply.wrap(table.INITIAL_SEED, functools.partial(_answer_with, _thread_seed))
    apply.wrap(table.COLLATE_TENSORS, _stacking_as_the_trainer)
    apply.wrap(table.NEW_SHARED, _private_on_workers)
