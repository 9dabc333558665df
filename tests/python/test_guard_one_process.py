"""The Python guard in one process: which hooks run, what is printed, and the exit status."""

import gzip
import inspect
import math
import pickle
import re
import signal
import subprocess
import sys

import pytest

import unhang
from python_job import STALLED, run_alone
from ranks import UNHURRIED
from support import FREE_THREADED, clean_env, wait_until

HOOKS = """
    import unhang
    hooks = {name: lambda name=name: print(name) for name in ("clean", "abort", "on_failure")}
"""
TRACEBACK = "Traceback (most recent call last)"


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "sys.exit()"])
def test_success_runs_clean_alone(tmp_path, ending):
    ended = run_alone(tmp_path, HOOKS, f"with unhang.guard(**hooks): {ending}")
    assert ended == (0, "clean\n", "")


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(3)", 3, "SystemExit: 3"),
        ("sys.exit('no data')", 1, "SystemExit: no data"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "KeyboardInterrupt"),
        ("raise OSError('a\\0b \\udc80 \\x1b[2J')", 1, "OSError: a\\x00b \\udc80"),
    ],
)
def test_any_other_ending_is_failure(tmp_path, ending, status, message):
    ended = run_alone(tmp_path, HOOKS, f"with unhang.guard(**hooks): {ending}")
    assert (ended.status, ended.out) == (status, "on_failure\nabort\n")
    assert message in ended.err
    assert "\x1b" not in ended.err


def test_the_whole_traceback_is_printed_once_and_before_teardown(tmp_path):
    source = """
        import unhang
        def train():
            with unhang.guard(abort=lambda: print("aborting", file=sys.stderr)):
                raise MemoryError("no room") from KeyError("underneath")
        def main():
            train()
        main()
    """
    ended = run_alone(tmp_path, source)
    assert ended.status == 1
    assert ended.err.count(TRACEBACK) == 1
    assert re.search(r"underneath.*in <module>.*in main.*in train.*aborting\n$", ended.err, re.S)


def test_the_error_goes_on_unchanged_and_the_programs_excepthook_runs(tmp_path):
    source = """
        import unhang
        error = ValueError("mine")
        sys.excepthook = lambda _, seen, __: print(seen is error, vars(seen), seen.__context__)
        with unhang.guard(abort=lambda: 1 / 0, on_failure=lambda: [][0]):
            raise error
    """
    ended = run_alone(tmp_path, source)
    assert (ended.status, ended.out) == (1, "True {} None\n")
    assert "ZeroDivisionError" in ended.err
    assert "IndexError" in ended.err


def test_an_error_from_clean_is_raised_as_it_is(tmp_path):
    source = """
        import unhang
        error = OSError("cannot destroy")
        def clean():
            raise error
        try:
            with unhang.guard(clean=clean) as guard:
                pass
        except OSError as seen:
            guard.disarm()
            print(seen is error)
    """
    assert run_alone(tmp_path, source)[:2] == (0, "True\n")


@pytest.mark.parametrize(
    ("stuck", "shown"),
    [
        ("atexit.register(stuck_here, threading.Event().wait)", "MainThread"),
        ("atexit.register(stuck_here, hold_the_gil)", "holds the GIL"),
        ("threading.Thread(target=stuck_here, args=[threading.Event().wait]).start()", "Thread-1"),
        ("sys.modules['holder'] = Finaliser()", "shutting down"),
    ],
)
def test_the_deadline_outlasts_the_script_and_prints_stacks(tmp_path, stuck, shown):
    source = f"""
        import atexit, unhang
        def stuck_here(wait, *arguments):
            wait(*arguments)
        class Finaliser:
            def __del__(self, stuck_here=stuck_here, sleep=time.sleep):
                stuck_here(sleep, 600)
        {stuck}
        with unhang.guard(deadline=1.5):
            print("buffered")
            raise ValueError("first")
    """
    ended = run_alone(tmp_path, source, UNHANG_LAST_WORDS=2)
    assert (ended.status, ended.out) == (1, "buffered\n")
    shown = "Python stacks" if FREE_THREADED and " " in shown else shown
    assert re.search(rf"ValueError: first.*{shown}.*in stuck_here", ended.err, re.S)


def test_a_clean_that_fails_at_exit_sets_the_status_and_loses_no_output(tmp_path):
    source = """
        import gzip, unhang
        plain, log = open("plain", "w"), gzip.open("log.gz", "wt")
        plain.write("last words"), log.write("whole"), print("buffered")
        unhang.guard(clean=lambda: 1 / 0)
    """
    ended = run_alone(tmp_path, source)
    assert ended[:2] == (1, "buffered\n")
    assert ended.err.count(TRACEBACK) == 1
    assert (tmp_path / "plain").read_text() == "last words"
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"whole"


def test_a_stall_report_reads_stacks_without_the_gil(tmp_path):
    source = """
        import ctypes, unhang
        with unhang.guard(stall_report=0.5) as guard:
            system = ctypes.PyDLL(None).system
            guard.step()
            system(b"until grep -q module 0.err; do sleep 0.05; done")
    """
    ended = run_alone(tmp_path, source)
    assert ended.status == 0
    assert re.search(r"train.py:\d+ <module>", ended.err)
    assert ("holds the GIL" in ended.err) != FREE_THREADED
    assert "Python stacks" not in ended.err and "the stacks of" not in ended.err


def test_stall_timeout_shows_the_label_and_the_stack(tmp_path):
    source = """
        import unhang
        def load():
            unhang.step()
            threading.Event().wait()
        with unhang.guard(stall_timeout=0.3, deadline=0.3, grace=0.1):
            with unhang.label("load batch"):
                with unhang.label("inner"):
                    pass
                load()
    """
    ended = run_alone(tmp_path, source, **UNHURRIED)
    assert ended.status == STALLED
    assert '"load batch"' in ended.err
    assert re.search(r"train.py:\d+ load\b", ended.err)


def test_disarm_and_a_new_guard_end_the_deadline_and_let_go_of_the_error(tmp_path):
    source = """
        import unhang, weakref
        class Activations:
            pass
        def attempt(fails):
            global held
            activations = Activations()
            held = weakref.ref(activations)
            with unhang.guard(deadline=1):
                if fails:
                    raise MemoryError
                time.sleep(1.4)
        for fails in (True, False):
            try:
                attempt(fails)
            except MemoryError:
                pass
            assert held() is None
        guard = unhang.guard(deadline=1)
        guard.fail(ValueError("caught"))
        guard.disarm()
        time.sleep(1.4)
        print(unhang.step(), unhang.current_guard(), unhang.census())
    """
    assert run_alone(tmp_path, source)[:2] == (0, "True None []\n")


def test_a_prompt_is_not_killed(tmp_path):
    log = tmp_path / "log"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": clean_env()}
    with (
        log.open("w") as errors,
        subprocess.Popen([sys.executable, "-qi"], stderr=errors, bufsize=0, **options) as prompt,
    ):
        prompt.stdin.write(b"import time, unhang\n")
        prompt.stdin.write(b"with unhang.guard(deadline=0.05): raise ValueError('typo')\n\n")
        wait_until(lambda: "Python stacks" in log.read_text(), "the report")
        said, _ = prompt.communicate(b"time.sleep(0.5); print('alive')\n", timeout=60)
    assert (prompt.returncode, said) == (0, b"alive\n")
    assert log.read_text().count(TRACEBACK) == 1


def test_an_argument_beats_a_variable_which_beats_the_default(tmp_path):
    source = """
        import unhang
        try:
            with unhang.guard({}):
                raise ValueError
        except ValueError:
            time.sleep({})
    """
    assert run_alone(tmp_path, source.format("", 8), UNHANG_DEADLINE=0.05).status == 1
    assert run_alone(tmp_path, source.format("deadline=10.0", 0.4), UNHANG_DEADLINE=0.05)[0] == 0


@pytest.mark.parametrize(
    ("ending", "status", "out"),
    [
        ("pass", 0, "clean\n"),
        ("raise ValueError('late')", 1, "on_failure\nabort\n"),
        ("sys.excepthook = sys.__excepthook__; raise ValueError('late')", 1, "on_failure\nabort\n"),
        ("sys.exit(0)", 0, ""),
        ("sys.exit(3)", 3, ""),
    ],
)
def test_a_guard_that_is_open_at_exit_ends_as_the_script_did(tmp_path, ending, status, out):
    ended = run_alone(tmp_path, HOOKS, f"unhang.guard(**hooks)\n{ending}")
    assert (ended.status, ended.out) == (status, out)
    assert ended.err.count(TRACEBACK) == ("raise" in ending)
    assert ("failed" in ended.err) == (status != 0)


@pytest.mark.parametrize(
    ("ending", "out"), [("pass", ["clean", "own"]), ("1 / 0", ["abort", "on_failure"])]
)
def test_the_same_hook_in_nested_guards_runs_once(tmp_path, ending, out):
    source = f"""
        with unhang.guard(**hooks) as outer:
            with unhang.guard(**hooks) as inner:
                assert unhang.current_guard() is inner
                {ending}
            with unhang.guard(clean=lambda: print("own")):
                pass
            assert unhang.current_guard() is outer
    """
    ended = run_alone(tmp_path, HOOKS, source)
    assert sorted(ended.out.split()) == out
    assert ended.err.count(TRACEBACK) == (ending != "pass")


def test_a_forked_child_says_nothing_about_the_job(tmp_path):
    source = """
        with unhang.guard(**hooks) as guard:
            with guard.protect():
                child = os.fork()
            if child == 0:
                assert unhang.current_guard() is None and unhang.step()
                for use in (guard.step, guard.protect):
                    try:
                        use()
                    except unhang.Forked:
                        print("forked")
                with unhang.guard(clean=lambda: print("the child's own")):
                    pass
                sys.exit(7)
            assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            assert guard.step()
    """
    ended = run_alone(tmp_path, HOOKS, source, PYTHONWARNINGS="ignore")
    assert ended == (0, "forked\nforked\nthe child's own\nclean\n", "")


def test_disabled_it_is_a_finally(tmp_path):
    source = """
        with unhang.guard(**hooks, deadline=0, stop_signals="INT") as guard:
            assert len(os.listdir("/proc/self/task")) == 1 and sys.excepthook is sys.__excepthook__
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            with guard.protect(), guard.label("here"):
                assert guard.step()
            raise ValueError("as ever")
    """
    ended = run_alone(tmp_path, HOOKS, source, UNHANG_DISABLE=1)
    assert (ended.status, ended.out) == (1, "clean\n")
    assert ended.err.startswith(TRACEBACK)
    assert ended.err.endswith("ValueError: as ever\n")


def test_ctrl_c_as_a_stop_signal_stops_and_then_interrupts_again(tmp_path):
    source = """
        import unhang
        with unhang.guard(stop_signals=" sigint") as guard:
            os.kill(os.getpid(), signal.SIGINT)
            while guard.step():
                time.sleep(0.001)
        try:
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(30)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_alone(tmp_path, source)[:2] == (0, "interrupted\n")


def test_a_hook_thread_that_is_in_python_at_exit_does_no_harm(tmp_path):
    source = """
        import unhang
        asked = threading.Event()
        class Slow:
            def publish(self, card):
                pass
            def lookup(self, rank):
                asked.set()
                while True:
                    time.sleep(0.0001)
        with unhang.guard(rank=1, world_size=2, rendezvous=Slow(), join_timeout=0):
            asked.wait()
    """
    assert run_alone(tmp_path, source).status == 0


def test_without_a_guard_the_free_functions_do_nothing():
    @unhang.protect(timeout=math.inf)
    def save():
        return "saved"

    with unhang.label("anywhere"):
        assert (unhang.step(), save(), save()) == (True, "saved", "saved")
    assert unhang.current_guard() is None


def test_the_signature_is_the_documented_one():
    first = list(inspect.signature(unhang.guard).parameters.values())[:8]
    assert [(parameter.name, parameter.default) for parameter in first] == [
        ("clean", None), ("abort", None), ("on_failure", None), ("grace", 1.0), ("deadline", 10.0),
        ("on_deadline", "exit"), ("stall_timeout", None), ("stop_signals", ()),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("clean", "destroy", TypeError),
        ("grace", "1", TypeError),
        ("grace", True, TypeError),
        ("deadline", -1, ValueError),
        ("stall_timeout", math.nan, ValueError),
        ("on_deadline", "kill", ValueError),
        ("on_deadline", 1, TypeError),
        ("stop_signals", ["SIGNOPE"], ValueError),
        ("stop_signals", [signal.SIGKILL], ValueError),
        ("stop_signals", [1.5], TypeError),
        ("rank", 1, ValueError),
        ("rendezvous", 5, TypeError),
        ("report", "a\0b", ValueError),
        ("ports", "high", ValueError),
    ],
)
def test_a_bad_argument_is_named_at_the_call(name, value, error):
    with pytest.raises(error, match=name):
        unhang.guard(**{name: value})
    assert unhang.current_guard() is None


def test_a_guard_that_has_ended_says_so_and_leaves_nothing():
    hook = sys.excepthook
    with unhang.guard() as guard:
        with pytest.raises(TypeError, match="pid"):
            guard.adopt("12")
        with pytest.raises(ValueError, match="child"):
            guard.adopt(1)
        with pytest.raises(TypeError, match="label"):
            guard.label(3)
        with pytest.raises(TypeError, match="one process"):
            pickle.dumps(guard)
    for use in (guard.step, guard.protect, guard.__enter__):
        with pytest.raises(unhang.Closed, match="has ended"):
            use()
    guard.finish()
    guard.disarm()
    assert sys.excepthook is hook
    assert unhang.census() == []
