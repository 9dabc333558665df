"""Wraps the making and destroying of process groups, so that a `finally` cannot hide an error.

Inside destroy, a `finally` on the way out looks the same as an `except` that will recover. So with
an exception in flight the real destroy runs on another thread, and the script waits only briefly.
It then sees no group, as it expects. If it goes on, making the next group waits for the rest.
"""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from unhang._guard import errors, marks
from unhang._patches import async_saves, table
from unhang._patches.apply import original, wrap
from unhang._patches.saves import Function
from unhang._run import startup

PATIENCE_SECONDS = 0.5


class _Destroy(threading.Thread):
    def __init__(self, destroy: Callable[[], object], earlier: _Destroy | None) -> None:
        super().__init__(name="unhang-destroy", daemon=True)
        self._destroy = destroy
        self._earlier = earlier
        cuda = sys.modules["torch"].cuda
        self._device = cuda.current_device() if cuda.is_initialized() else None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            if self._earlier is not None:
                self._earlier.join()
                self.error, self._earlier = self._earlier.error, None
            if self._device is not None:  # or this thread would make a context on GPU 0
                sys.modules["torch"].cuda.set_device(self._device)
            self._destroy()
        except BaseException as error:
            self.error = error
        finally:
            del self._destroy


_pending: _Destroy | None = None


def destroy_is_pending() -> bool:
    return _pending is not None and _pending.is_alive()


def wait_for_destroy(timeout: float | None = None) -> None:
    """Raises what the real destroy raised."""
    global _pending
    if (thread := _pending) is not None:
        thread.join(timeout)
        if not thread.is_alive():
            _pending = None
            if thread.error is not None:
                raise thread.error


def _hiding_default_group(world: Any, destroy: Callable[[], object]) -> Callable[[], object]:
    """NCCL blocks before torch forgets the group. Until it has, the script does not see it."""
    plain = type(world)
    if (attribute := original(table.DEFAULT_GROUP)) is None:
        return destroy

    def default_pg(self: Any) -> Any:
        is_destroyer = isinstance(threading.current_thread(), _Destroy)
        return attribute.fget(self) if is_destroyer or async_saves.is_async_save() else None

    hidden = attribute.getter(default_pg)
    world.__class__ = type(plain.__name__, (plain,), {"default_pg": hidden})

    def run() -> None:
        try:
            destroy()
        finally:
            world.__class__ = plain

    return run


def follow(on_group: Callable[[], None]) -> None:
    wrap(table.INIT_GROUP, functools.partial(_announcing, on_group))
    wrap(table.DESTROY_GROUP, _never_blocking_an_error)


def _announcing(on_group: Callable[[], None], init: Function) -> Function:
    names = list(inspect.signature(init).parameters)

    @functools.wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        wait_for_destroy()
        with startup.waiting(dict(zip(names, args, strict=False)) | kwargs):
            result = init(*args, **kwargs)
            on_group()
        return result

    return init_process_group


def _leave(group: Any) -> None:
    """Before the destroy, as NCCL's waits for the node's other ranks, which may wait for this."""
    from unhang.torch._guard.guard import leave

    async_saves.wait_for_async_saves()
    leave(group)


def _never_blocking_an_error(real_destroy: Function) -> Function:
    c10d = sys.modules[table.DESTROY_GROUP.module]

    def destroy_now(*args: Any, **kwargs: Any) -> None:
        from unhang.torch._guard.guard import destroying

        async_saves.wait_for_async_saves()
        with destroying():
            real_destroy(*args, **kwargs)

    @functools.wraps(real_destroy)
    def destroy_process_group(group: Any = None, *args: Any, **kwargs: Any) -> None:
        global _pending
        destroy: Callable[[], object] = functools.partial(destroy_now, group, *args, **kwargs)
        if not c10d.is_initialized():
            real_destroy(group, *args, **kwargs)  # for its error
        elif errors.is_success(sys.exc_info()[1]):
            with marks.label("destroy_process_group"):
                wait_for_destroy()
                _leave(group)
                destroy()
        else:
            from unhang.torch._guard import counts
            from unhang.torch._guard.guard import handing_over

            counts.remember(group)
            if "t" in sys.abiflags:
                destroy = handing_over(destroy)
            if group is None or group is c10d.GroupMember.WORLD:
                destroy = _hiding_default_group(c10d._world, destroy)
            _pending = _Destroy(destroy, _pending)
            del destroy
            _pending.start()
            wait_for_destroy(PATIENCE_SECONDS)

    return destroy_process_group


def _forget_parent() -> None:
    global _pending
    _pending = None


os.register_at_fork(after_in_child=_forget_parent)
