"""The guard as a Lightning callback, for `lightning.pytorch` and `pytorch_lightning` alike."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from unhang import _native
from unhang._guard import errors as _guard_errors
from unhang._guard import options as _guard_options
from unhang._guard import workers
from unhang._guard.guard import Guard
from unhang._guard.marks import label
from unhang._patches import apply, table
from unhang._patches.saves import protected

__all__ = ["GuardCallback"]


def _callback_class() -> Any:
    """Each of the two packages checks for a Callback of its own."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    if not names and importlib.util.find_spec("lightning"):
        names = ["lightning.pytorch"]
    elif not names and importlib.util.find_spec("pytorch_lightning"):
        names = ["pytorch_lightning"]
    if not names:
        raise ModuleNotFoundError(
            "unhang.lightning needs Lightning: pip install lightning", name="lightning"
        )
    return type("Callback", tuple(importlib.import_module(name).Callback for name in names), {})


if TYPE_CHECKING:
    _Callback = object
else:
    _Callback = _callback_class()


def _has_emergency_work(callback: Any) -> bool:
    is_own = getattr(callback.on_exception, "__qualname__", "") != "Callback.on_exception"
    return is_own and bool(getattr(callback, "save_on_exception", True))


class _Run:
    """One call of the trainer: its guards, and the changes to the trainer's objects meanwhile."""

    def __init__(
        self, trainer: Any, callbacks: list[Any], signals: list[int], options: dict[str, Any]
    ) -> None:
        from unhang.torch._guard.guard import TorchGuard

        self._trainer = trainer
        self._signals = [] if _native.guard_disabled() else signals
        self._handlers: dict[int, Any] = {}
        self._changes = contextlib.ExitStack()
        self._exception: BaseException | None = None
        self._rescuers: list[Any] = []
        self._emergency: list[Callable[..., None]] = []
        rescuers = list(filter(_has_emergency_work, callbacks))
        if rescuers:
            own = _guard_options.hook("on_failure", options.get("on_failure"))
            options = options | {"on_failure": functools.partial(self._on_failure, own)}
        self.guards: list[Guard] = [TorchGuard(destroy=False, **options)]
        self._protect_checkpoints(trainer.strategy)
        for callback in rescuers:
            self._take_over_on_exception(callback)
        if self._signals:
            self._change(trainer._signal_connector, table.REGISTER_HANDLERS, self._noting_handlers)
            # Lightning starts the loader's workers before the guard that has the signals is made.
            workers.expect(self._signals)
            self._changes.callback(workers.expect, ())

    def _change(self, owner: Any, patch: table.Patch, wrapper: Callable[[Any], Any]) -> None:
        name = patch.target.rpartition(".")[2]
        if name not in vars(owner) and (original := apply.original(patch, owner)) is not None:
            setattr(owner, name, wrapper(original))
            self._changes.callback(delattr, owner, name)

    def _protect_checkpoints(self, strategy: Any) -> None:
        # A strategy's save may need every rank (sharded ones do). The plugin under it only writes,
        # and an asynchronous plugin has that one inside it.
        writer = strategy.checkpoint_io
        while getattr(writer, "checkpoint_io", None) is not None:
            writer = writer.checkpoint_io
        self._is_sharded = type(strategy).save_checkpoint.__qualname__ != "Strategy.save_checkpoint"
        collective = strategy.world_size > 1
        self._change(strategy, table.STRATEGY_SAVE, lambda save: protected(save, collective))
        self._change(writer, table.CHECKPOINT_IO_SAVE, protected)

    def _noting_handlers(self, register: Callable[[], None]) -> Callable[[], None]:
        def note_and_register() -> None:
            self._handlers = {number: signal.getsignal(number) for number in self._signals}
            register()

        return note_and_register

    def take_stop_signals(self) -> None:
        if self._signals and len(self.guards) == 1:
            # Only now has Lightning set its handlers. Its SIGTERM handler starts a broadcast on the
            # one rank that got the signal, so put back the handlers from before it.
            if threading.current_thread() is threading.main_thread():
                for number, handler in self._handlers.items():
                    if handler is not None:
                        signal.signal(number, handler)
            self.guards.append(Guard(stop_signals=self._signals))

    def _take_over_on_exception(self, callback: Any) -> None:
        """Whichever callback Lightning calls first ends the run, and that runs them all, once."""

        def instead(trainer: Any, pl_module: Any, exception: BaseException) -> None:
            del callback.on_exception
            self.end(exception)

        if "on_exception" not in vars(callback) and (
            original := apply.original(table.ON_EXCEPTION, callback)
        ):
            self._emergency.append(original)
            callback.on_exception = instead
            self._rescuers.append(callback)

    def give_back_on_exception(self) -> None:
        while self._rescuers:
            vars(self._rescuers.pop()).pop("on_exception", None)

    def _on_failure(self, own: Callable[[], object] | None) -> None:
        # The other ranks may be anywhere, and rank 0 writes a whole checkpoint without them.
        if not self._is_sharded:
            strategy = self._trainer.strategy
            self._change(strategy, table.STRATEGY_BARRIER, lambda _: lambda *_, **__: None)
            self._change(strategy, table.STRATEGY_BROADCAST, lambda _: lambda obj, *_, **__: obj)
            self._change(
                strategy, table.STRATEGY_DECISION, lambda _: lambda decision, *_, **__: decision
            )
        try:
            self._run_emergency()
        finally:
            if own is not None:
                own()

    def _run_emergency(self) -> None:
        while self._emergency and self._exception is not None:
            self._emergency.pop(0)(self._trainer, self._trainer.lightning_module, self._exception)

    def end(self, exception: BaseException | None) -> None:
        guards, self.guards = self.guards, []
        if not guards:
            return
        self._exception = exception
        with contextlib.ExitStack() as last_first:
            last_first.callback(vars(self).update, _exception=None, _trainer=None)
            last_first.enter_context(self._changes)
            if exception is None:
                self.give_back_on_exception()
            if exception is None or _guard_errors.is_success(exception):
                for guard in guards:
                    last_first.push(guard)
                self._run_emergency()
            else:
                last_first.callback(self._run_emergency)  # A disabled guard runs no hook.
                for guard in guards:
                    last_first.callback(guard.fail, exception)


class GuardCallback(_Callback):
    """Guards each `fit`, `validate`, `test` and `predict` of a Trainer.

    Every optimizer step is a step of the guard, and checkpoints are protected sections. The process
    group is left for Lightning to destroy.

    Args:
        stop_signals: After one of these, on any rank, all ranks save a checkpoint at the same step
            and `fit` returns. Lightning's own handler for such a signal does not run.
        stop_checkpoint: Where that checkpoint goes. A relative path is taken from the trainer's
            `default_root_dir`. None saves nothing.
        **options: Those of `unhang.guard`.

    Attributes:
        stopped: Whether the last `fit` ended at an agreed stop.
    """

    _run: _Run | None = None
    # The step, the epoch and the fit loop's state at a stop in the middle of an epoch.
    _stopped_at: tuple[int, int, dict[str, Any]] | None = None

    def __init__(
        self,
        *,
        stop_signals: Any = (),
        stop_checkpoint: _guard_options.Path | None = "preempted.ckpt",
        **options: Any,
    ) -> None:
        inspect.signature(Guard).bind(**options)
        _guard_options.path("stop_checkpoint", stop_checkpoint)
        self.stop_checkpoint = stop_checkpoint
        self.stopped = False
        self._signals = _guard_options.signal_numbers(stop_signals)
        self._options = options
        self._counted_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def disarm(self) -> None:
        """Ends the deadline, for a program that catches the trainer's error and goes on."""
        _native.guard_disarm()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._run is None or not self._run.guards:
            if self._run is not None:  # An error in one callback keeps Lightning from the rest.
                self._run.give_back_on_exception()
            others = [callback for callback in trainer.callbacks if callback is not self]
            self._run = _Run(
                trainer, others, self._signals if stage == "fit" else [], self._options
            )

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._run is not None:
            self._run.end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._run is not None:
            self._run.end(exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.stopped, self._stopped_at = False, None
        self._counted_step = trainer.global_step
        if self._run is not None:
            self._run.take_stop_signals()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._run is not None and len(self._run.guards) > 1:
            self._run.guards.pop().finish()

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # A checkpoint in the middle of an accumulation would lose its gradients.
        guards = self._run and self._run.guards
        if not guards or self.stopped or trainer.global_step == self._counted_step:
            return
        self._counted_step = trainer.global_step
        if guards[-1].step():
            return
        self.stopped = trainer.should_stop = True
        trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
        if not trainer.is_last_batch:
            loop = copy.deepcopy(trainer.fit_loop.state_dict())
            self._stopped_at = trainer.global_step, trainer.current_epoch, loop
        if self.stop_checkpoint is not None:
            path = os.fspath(self.stop_checkpoint)
            root = "" if "://" in path else trainer.default_root_dir
            trainer.save_checkpoint(os.path.join(root, path))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # On its way out Lightning counts the epoch as finished, and a resume would skip the rest.
        stop = self._stopped_at
        if stop is not None and stop[0] == trainer.global_step and "loops" in checkpoint:
            _, checkpoint["epoch"], checkpoint["loops"]["fit_loop"] = stop

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        label("validation")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        label(None)
