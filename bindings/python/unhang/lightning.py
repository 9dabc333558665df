"""The guard as a Lightning callback, for `lightning.pytorch` and `pytorch_lightning` alike."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import os
import signal
import sys
import threading
from typing import TYPE_CHECKING, Any

from unhang import _native
from unhang._guard import errors as _guard_errors
from unhang._guard import options as _guard_options
from unhang._guard.guard import Guard
from unhang._guard.marks import label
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
        self._guards: list[Guard] = []
        self._wrapped: list[Any] = []
        self._counted_step = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guards": [], "_wrapped": []}

    def disarm(self) -> None:
        """Ends the deadline, for a program that catches the trainer's error and goes on."""
        _native.guard_disarm()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        from unhang.torch._guard.guard import TorchGuard

        if not self._guards:
            self._guards = [TorchGuard(destroy=False, **self._options)]
            self._protect_checkpoints(trainer.strategy)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._end(None)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(None if _guard_errors.is_success(exception) else exception)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self.stopped = False
        self._counted_step = trainer.global_step
        if self._signals and len(self._guards) == 1 and not _native.guard_disabled():
            # Only now has Lightning set its handlers. Its SIGTERM handler starts a broadcast on the
            # one rank that got the signal, so put back the handlers from before it.
            earlier = trainer._signal_connector._original_handlers
            if threading.current_thread() is threading.main_thread():
                for number in self._signals:
                    if earlier.get(number) is not None:
                        signal.signal(number, earlier[number])
            self._guards.append(Guard(stop_signals=self._signals))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if len(self._guards) > 1:
            self._guards.pop().finish()

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        # A checkpoint in the middle of an accumulation would lose its gradients.
        if not self._guards or self.stopped or trainer.global_step == self._counted_step:
            return
        self._counted_step = trainer.global_step
        if self._guards[-1].step():
            return
        self.stopped = trainer.should_stop = True
        trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = 0, None
        if self.stop_checkpoint is not None:
            path = os.fspath(self.stop_checkpoint)
            root = "" if "://" in path else trainer.default_root_dir
            trainer.save_checkpoint(os.path.join(root, path))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        label("validation")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        label(None)

    def _protect_checkpoints(self, strategy: Any) -> None:
        # A strategy's save may need every rank (sharded ones do). The plugin under it only writes,
        # and an asynchronous plugin has that one inside it.
        writer = strategy.checkpoint_io
        while getattr(writer, "checkpoint_io", None) is not None:
            writer = writer.checkpoint_io
        for owner, collective in ((strategy, strategy.world_size > 1), (writer, False)):
            if "save_checkpoint" not in vars(owner):
                owner.save_checkpoint = protected(owner.save_checkpoint, collective)
                self._wrapped.append(owner)

    def _end(self, error: BaseException | None) -> None:
        while self._wrapped:
            del self._wrapped.pop().save_checkpoint
        guards, self._guards = self._guards, []
        with contextlib.ExitStack() as innermost_first:
            for guard in guards:
                if error is None:
                    innermost_first.push(guard)
                else:
                    innermost_first.callback(guard.fail, error)
