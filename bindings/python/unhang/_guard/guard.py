"""The guard, as Python sees it. The core decides what happens; this tells it how the code ended."""

from __future__ import annotations

import contextlib
import functools
import opcode
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TypeVar

from unhang import _arguments, _exit, _frames, _native
from unhang._errors import Closed, Forked, PeerFailed
from unhang._guard import dead_threads, errors, marks, options, output, torch_variables
from unhang._guard.options import Default, DefaultWord, Hook, Path, Rendezvous, Signal
from unhang._guard.probed import Probed

Probe = Callable[[bool], Probed]
_Self = TypeVar("_Self", bound="Guard")
_EXIT = DefaultWord("exit")
_GRACE, _DEADLINE, _JOIN = Default(1.0), Default(10.0), Default(3.0)
_ONE_MINUTE, _FIVE_MINUTES, _TEN_MINUTES = Default(60.0), Default(300.0), Default(600.0)

_open: list[Guard] = []


class _Hooks:
    """What ext/guard_hooks.c calls."""

    stacks = staticmethod(output.print_stacks)

    def __init__(
        self, given: list[tuple[int, Hook | None]], probe: Probe | None, dump: Hook | None
    ) -> None:
        # The core knows a hook by its address, and a bound method is a new object each time.
        known = [entry for outer in _open for entry in outer._hooks.listed]
        self.listed: tuple[tuple[int, Hook], ...] = tuple(
            next((entry for entry in known if entry == (kind, hook)), (kind, hook))
            for kind, hook in given
            if hook is not None
        )
        self.probe = probe
        self._dump = dump

    def flush(self) -> None:
        for last_act in output.before_ending:
            last_act()
        output.flush()
        if self._dump is not None:  # for one that was asked for after the guard was made
            self._dump()


def _ignore(number: int, frame: FrameType | None) -> None:
    """Stands in for the handler that raises KeyboardInterrupt, while Ctrl-C asks for a stop."""


class Guard(_native.GuardBase):
    """Guards the life of a job: when one rank fails, every rank says why and exits.

    It is active from the moment it is made. Leaving its `with` block normally, or by
    `SystemExit(0)`, is success; any other exception fails the job, and goes on unchanged. A guard
    made while another is open joins that one.

    Limits are in seconds, and `math.inf` is no limit. One that is left out, or None, is taken from
    its `UNHANG_` variable if that is set.

    Args:
        clean: Runs on success only, on this thread: destroy or finalize here.
        abort: Runs on failure only, once no rank holds the exit.
        on_failure: Runs on failure before `abort`, as a protected section: an emergency save.
        grace: How long a rank has to notice that another has failed.
        deadline: How long a rank has to exit after a failure, whatever it is doing.
        on_deadline: "exit", or "report" to print instead, the default at a prompt or in a notebook.
        stall_timeout: Ends the job when no rank has advanced for this long. Off by default.
        stop_signals: Signals, by number or name, that make `step` return False on every rank.
        protect_timeout: The limit of a protected section that gives none.
        stall_report: When to print where the ranks are, if none advances.
        finish_report: When to report a `clean` that has not returned, once all ranks are finished.
        finish_timeout: When to give up on it.
        join_timeout: How long this call waits for the other ranks. They may still join later.
        unreachable_timeout: When to report a host that does not answer.
        rank: This process's rank. With `world_size`, it replaces the launcher's variables.
        world_size: The number of ranks.
        local_rank: This process's rank on its host.
        rendezvous: Where the ranks find each other: a directory that they share, or an object with
            `publish(card)` and `lookup(rank)`, which returns that rank's card or None.
        interface: The network interface for the lifeline.
        ports: The ports that it may listen on, such as "20000-20100".
        report: A file for a JSON report of the failure.
        save_when_stuck: Runs `on_failure` on another thread if this rank has not noticed a failure
            within its grace, as in a collective. It must then use neither the group nor a busy GPU.
    """

    __module__ = "unhang"

    # An engine's subclass sets these before it calls __init__.
    _engine_clean: Hook | None = None
    _engine_abort: Hook | None = None
    _engine_dump: Hook | None = None
    _probe: Probe | None = None
    _connect_later = False
    _needs_excepthook = True

    def __init__(
        self,
        clean: Hook | None = None,
        abort: Hook | None = None,
        on_failure: Hook | None = None,
        grace: float | None = _GRACE,
        deadline: float | None = _DEADLINE,
        on_deadline: str | None = _EXIT,
        stall_timeout: float | None = None,
        stop_signals: Iterable[Signal] | Signal | None = (),
        *,
        protect_timeout: float | None = _TEN_MINUTES,
        stall_report: float | None = _FIVE_MINUTES,
        finish_report: float | None = _ONE_MINUTE,
        finish_timeout: float | None = _TEN_MINUTES,
        join_timeout: float | None = _JOIN,
        unreachable_timeout: float | None = _ONE_MINUTE,
        rank: int | None = None,
        world_size: int | None = None,
        local_rank: int | None = None,
        rendezvous: Rendezvous | Path | None = None,
        interface: str | None = None,
        ports: str | int | range | None = None,
        report: Path | None = None,
        save_when_stuck: bool = False,
    ) -> None:
        limits = {
            "grace": grace,
            "deadline": deadline,
            "protect_timeout": protect_timeout,
            "stall_report": stall_report,
            "stall_timeout": stall_timeout,
            "finish_report": finish_report,
            "finish_timeout": finish_timeout,
            "join_timeout": join_timeout,
            "unreachable_timeout": unreachable_timeout,
        }
        hooks = [
            (_native.UNHANG_HOOK_CLEAN, options.hook("clean", clean)),
            (_native.UNHANG_HOOK_CLEAN, self._engine_clean),
            (_native.UNHANG_HOOK_ABORT, options.hook("abort", abort)),
            (_native.UNHANG_HOOK_ABORT, self._engine_abort),
            (_native.UNHANG_HOOK_ON_FAILURE, options.hook("on_failure", on_failure)),
            # Only on request: it holds every rank's exit, for long if this one's GIL is not free.
            (_native.UNHANG_HOOK_DUMP, self._engine_dump if torch_variables.wants_dump() else None),
        ]
        self._hooks = _Hooks(hooks, self._probe, self._engine_dump)
        signals = options.signal_numbers(stop_signals)
        source, directory = options.meeting_place(rendezvous)
        self._interactive = options.interactive()
        self._pid = os.getpid()
        arguments = (
            self._hooks,
            tuple(options.milliseconds(name, seconds) for name, seconds in limits.items()),
            options.rank_info(rank, world_size, local_rank),
            source,
            bytes(signals),
            directory,
            options.path("interface", interface, 'a name such as "eth0"'),
            options.port_range(ports),
            options.path("report", report),
            options.deadline_action(on_deadline),
            self._interactive,
            self._connect_later,
            options.switch("save_when_stuck", save_when_stuck),
        )
        self._disabled = _native.guard_disabled()
        self._muted_interrupt = signal.SIGINT in signals and not self._disabled
        self._swap_interrupt(signal.default_int_handler, _ignore)
        if not self._disabled:
            output.prepare_stacks_without_gil()
            dead_threads.follow()
        try:
            self._handle = _native.guard_new(*arguments)
        except BaseException:
            self._swap_interrupt(_ignore, signal.default_int_handler)
            raise
        self._script = _frames.outermost(threading.main_thread().ident or 0)
        _open.append(self)
        if _native.stop_signals() or ("torch" in sys.modules and not self._disabled):
            from unhang._guard import workers

            (workers.shield if _native.stop_signals() else workers.show)()
        if self._needs_excepthook and not self._interactive and not self._disabled:
            errors.Uncaught.install(_open)

    def __enter__(self: _Self) -> _Self:
        self._check_open()
        return self

    def __reduce__(self) -> str:
        raise TypeError("a guard belongs to one process; make a new one in each rank")

    def step(self) -> bool:
        """Counts one step. Returns False at the step where all ranks have agreed to stop.

        Raises:
            PeerFailed: The job has failed.
        """
        return self._handle.step()

    def protect(
        self, timeout: float | None = _TEN_MINUTES, collective: bool = False
    ) -> contextlib._GeneratorContextManager[None]:
        """See `unhang.protect`."""
        self._check_open()
        return marks.protect(timeout, collective)

    def label(self, text: str | None) -> contextlib.AbstractContextManager[object]:
        """See `unhang.label`."""
        self._check_open()
        return marks.label(text)

    def adopt(self, pid: int) -> None:
        """Makes a child of this process die with it, even if it is killed with SIGKILL."""
        self._handle.adopt(_arguments.int32(pid, "pid", 1))

    def disarm(self) -> None:
        """Ends the deadline, for a program that has caught the failure and goes on."""
        if self._pid == os.getpid():
            _native.guard_disarm()

    def wait_for_ranks(self, timeout: float | None = None) -> None:
        """Waits until every rank has joined the lifeline.

        Raises:
            TimeoutError: Some have not, yet.
            Unavailable: There can be no lifeline. The message says why.
        """
        self._handle.lifeline(timeout)

    def finish(self) -> None:
        """Ends the guard as a success, as the end of its `with` block does. Only one end counts.

        Raises:
            PeerFailed: The job had failed. Whatever `clean` raises goes on too.
        """
        if self not in _open:
            return
        try:
            self._before_finish()
        except BaseException as error:
            self.fail(error)
            raise
        try:
            self._handle.finish()
        except PeerFailed as error:
            errors.mark_printed(error)
            raise
        finally:
            self._forget()

    def fail(self, error: BaseException) -> None:
        """Ends the guard as a failure, as an exception that leaves its `with` block does."""
        if not isinstance(error, BaseException):
            raise TypeError(f"fail() takes an exception, not {error!r}")
        _native.guard_fail(self, error, False)

    # ext/guard_failure.c calls these two, once the core knows. Each may be cut short and repeated.

    def _describe(self, error: BaseException, printed: bool) -> tuple[bytes, bytes | None, int]:
        reason = errors.reason(error)
        flags = _native.UNHANG_ERROR_FROM_ENGINE if errors.from_engine(reason) else 0
        # Code that turns an error into an exit status has said what it wants said.
        if printed or self._interactive or reason is not error:
            flags |= _native.UNHANG_ERROR_PRINTED
        message, trace = errors.message(reason), errors.full_traceback(reason)
        return _arguments.encoded(message), _arguments.encoded(trace) if trace else None, flags

    def _failed(self, error: BaseException, reported: bool) -> None:
        self._forget()
        if reported and not self._interactive and not self._disabled:
            errors.mark_printed(error)
            errors.Uncaught.install(_open)

    def _before_finish(self) -> None:
        """Work that is still part of the job, and so must end before this rank says it has."""

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise Forked("this guard belongs to the parent process; make a new one in the child")
        if self not in _open:
            raise Closed("this guard has ended; make a new one")

    def _swap_interrupt(self, old: object, new: Callable[[int, FrameType | None], object]) -> None:
        if self._muted_interrupt and signal.getsignal(signal.SIGINT) is old:
            with contextlib.suppress(ValueError):  # not the main thread
                signal.signal(signal.SIGINT, new)
                _native.guard_watch_signals()

    def _forget(self) -> None:
        if not self._handle.is_closed():  # another call is still ending it
            return
        self._swap_interrupt(_ignore, signal.default_int_handler)
        self._script = None
        with contextlib.suppress(ValueError):  # a hook has forked
            _open.remove(self)
        if not _open:
            marks.forget_label()
            errors.Uncaught.remove_if_unneeded()


guard = Guard


def current_guard() -> Guard | None:
    """The innermost guard that is open in this process, if there is one."""
    return next(reversed(_open), None)


def open_guards() -> list[Guard]:
    """Innermost first."""
    return _open[::-1]


# Calls a function with the arguments after it. An error that leaves it fails every open guard.
watched = functools.partial(_native.guard_watch, _open)


def finish_all() -> None:
    """For the end of the process, where an exception could no longer change the exit status."""
    try:
        for each in open_guards():
            each.finish()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        for each in open_guards():
            each.fail(error)
        output.exit_without_shutdown(errors.failed_status() or 1)


def leave_all() -> None:
    """Tells the other ranks that this one has finished. No hook runs, and nothing is waited for."""
    for each in open_guards():
        each._handle.leave()
        each._forget()


def _returned(frame: FrameType | None) -> bool:
    """Python has no hook for a script's end, and only this tells a return from a `sys.exit`."""
    if frame is None:
        return False
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _settle_at_exit() -> None:
    """Ends the guards that are still open, the way the script ended.

    Python tells nobody the status of a `sys.exit`. Such a guard is left to the core, which sees the
    status when the process exits, too late for Python's hooks.
    """
    if not _open:
        return
    if _open[0]._interactive or _returned(_open[0]._script):
        finish_all()
    elif (error := getattr(sys, "last_value", None)) is not None and _left_script(error):
        for each in open_guards():
            _native.guard_fail(each, error, True)


def _left_script(error: BaseException) -> bool:
    return error.__traceback__ is not None and error.__traceback__.tb_frame is _open[0]._script


def _forget_parent() -> None:
    _open.clear()
    marks.forget_label()


_exit.after_jobs(_settle_at_exit)
os.register_at_fork(after_in_child=_forget_parent)
