"""The guard as a callback of Hugging Face's `Trainer`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from unhang import _exit, _native
from unhang._guard import options as _guard_options
from unhang._guard.guard import Guard
from unhang._guard.marks import label
from unhang._patches import checkpoints, saves, table
from unhang._patches.apply import wrap

if TYPE_CHECKING:
    _Callback = object
else:
    try:
        from transformers import TrainerCallback as _Callback
    except ModuleNotFoundError as _error:
        if _error.name != "transformers":
            raise
        raise ModuleNotFoundError(
            "unhang.transformers needs Transformers: pip install 'transformers[torch]'",
            name="transformers",
        ) from None

    import unhang.torch  # noqa: F401  (It follows the groups' calls from now on.)

__all__ = ["GuardCallback"]


class GuardCallback(_Callback):
    """Guards each `train`, `evaluate` and `predict` of a Trainer.

    Every optimizer step is a step of the guard, and each checkpoint one protected section. The
    process group is left for the script to destroy.

    Args:
        stop_signals: After one of these, on any rank, all ranks save an ordinary checkpoint at the
            same step and `train` returns.
        save_on_stop: False stops without that checkpoint.
        **options: Those of `unhang.guard`.

    Attributes:
        stopped: Whether the last `train` ended at an agreed stop.
    """

    _guard: Guard | None = None

    def __init__(
        self, *, stop_signals: Any = (), save_on_stop: bool = True, **options: Any
    ) -> None:
        inspect.signature(Guard).bind(**options)
        self.save_on_stop = save_on_stop
        self.stopped = False
        self._signals = _guard_options.signal_numbers(stop_signals)
        self._options = options

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_guard": None}

    def disarm(self) -> None:
        """Ends the deadline, for a program that catches the Trainer's error and goes on."""
        _native.guard_disarm()

    @contextlib.contextmanager
    def _guarding(self, *, trains: bool) -> Iterator[Guard]:
        from unhang.torch._guard.guard import TorchGuard

        signals = self._signals if trains else []
        self._guard = TorchGuard(destroy=False, stop_signals=signals, **self._options)
        try:
            yield self._guard
        finally:
            self._guard = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.stopped = False
        if self._guard is None:
            _exit.warn("GuardCallback guards nothing, as this run did not begin in Trainer.train")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._guard is not None and not self.stopped and not self._guard.step():
            self.stopped = control.should_training_stop = True
            # An evaluation would come before the checkpoint, and the launcher's clock is running.
            control.should_evaluate = False
            control.should_save = control.should_save or self.save_on_stop

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # The Trainer ends the epoch on its way out, though the epoch may be far from over.
        if self.stopped:
            control.should_evaluate = False
            control.should_save = control.should_save and not self.save_on_stop


def _under_the_callback(method: saves.Function) -> saves.Function:
    """A callback hears of no error, so the Trainer's own method has to be wrapped."""
    signature, trains = inspect.signature(method), method.__name__ == "train"

    @functools.wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        callbacks = getattr(getattr(self, "callback_handler", None), "callbacks", ())
        callback = next((each for each in callbacks if isinstance(each, GuardCallback)), None)
        if callback is None:
            return method(self, *args, **kwargs)
        if callback._guard is not None:
            with label(method.__name__):
                return method(self, *args, **kwargs)
        is_trial = signature.bind(self, *args, **kwargs).arguments.get("trial") is not None
        with callback._guarding(trains=trains) as guard, guard:
            try:
                return method(self, *args, **kwargs)
            except Exception:
                if is_trial:  # A hyperparameter search ends trials by exceptions, and goes on.
                    guard.finish()
                raise

    return run


if not _native.guard_disabled():
    saves.protect_saves()
    checkpoints.protect_checkpoints()
for _patch in (table.TRAINER_TRAIN, table.TRAINER_EVALUATE, table.TRAINER_PREDICT):
    wrap(_patch, _under_the_callback)
