"""`once` and the singleton over it: one construction, and no way to hang."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import unhang
from support import run_python
from unhang.compat import SingletonMeta


def race(*calls):
    """Each call's result or exception, with all of them started together."""
    start = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(lambda call=call: (start.wait(), call())[1]) for call in calls]
    return [future.exception() or future.result() for future in futures]


def test_racing_threads_build_one_singleton_where_the_plain_check_builds_many():
    class Plain(type):
        def __call__(cls):
            if "instance" not in vars(cls):
                cls.instance = super().__call__()
            return cls.instance

    def constructions(metaclass, timeout):
        built, everyone_inside = [], threading.Event()

        class Manager(metaclass=metaclass):
            def __init__(self):
                built.append(self)
                if len(built) == 16:
                    everyone_inside.set()
                everyone_inside.wait(timeout)

        assert set(race(*[Manager] * 16)) <= set(built)
        return len(built)

    assert constructions(Plain, 30) == 16
    assert constructions(SingletonMeta, 0.1) == 1


def test_singletons_nest_retry_and_are_one_for_each_exact_class():
    class Config(metaclass=SingletonMeta):
        def __init__(self, path="default"):
            self.path = path.lower()

    class Manager(Config):
        def __init__(self):
            (self.config,) = race(lambda: Config("FILE"))

    with pytest.raises(AttributeError):
        Config(None)
    assert Manager() is Manager() is not Config()
    assert Manager().config is Config()
    assert Config().path == "file"
    with pytest.raises(AssertionError, match="Config is a singleton"):
        Config(path="other")


def test_a_function_runs_once_for_each_set_of_arguments():
    calls = []

    @unhang.once
    def load(device="cpu"):
        """Loads."""
        calls.append(device)

    assert race(*[load, lambda: load("cuda"), lambda: load(device="xpu")] * 4) == [None] * 12
    assert sorted(calls) == ["cpu", "cuda", "xpu"]
    assert (load.__name__, load.__doc__) == ("load", "Loads.")
    with pytest.raises(TypeError, match="must be hashable"):
        load([])


def test_each_failure_goes_to_its_own_caller_and_the_next_one_tries():
    outcomes = [KeyboardInterrupt(), OSError("no disk"), "loaded"]
    pending = iter(outcomes)

    @unhang.once
    def load():
        if isinstance(outcome := next(pending), BaseException):
            raise outcome
        return outcome

    assert sorted(race(*[load] * 5), key=outcomes.index) == [*outcomes, "loaded", "loaded"]


def test_keys_run_side_by_side():
    both_inside = threading.Barrier(2, timeout=30)
    assert sorted(race(unhang.once(both_inside.wait), unhang.once(both_inside.wait))) == [0, 1]


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cycle_is_an_error_that_names_its_keys(threads):
    all_inside = unhang.once(lambda name: barrier.wait())
    barrier = threading.Barrier(threads, timeout=30)

    @unhang.once
    def tokenizer():
        all_inside("tokenizer")
        model()

    @unhang.once
    def model():
        all_inside("model")
        tokenizer()

    for error in race(*[tokenizer, model][:threads]):
        assert isinstance(error, unhang.Cycle)
        assert "tokenizer at" in str(error) and "model at" in str(error)


def test_what_cannot_be_shared_is_refused():
    async def coroutine():
        pass

    for function in (5, coroutine, lambda: (yield)):
        with pytest.raises(TypeError, match=r"once\(\)"):
            unhang.once(function)


def test_nothing_outlives_the_function():
    load = unhang.once(threading.Event)
    result = weakref.ref(load())
    del load
    gc.collect()
    assert result() is None
    source = """
        import unhang
        def pages(): return int(open("/proc/self/statm").read().split()[1])
        def use(times):
            for n in range(times):
                def function(): pass
                function.__qualname__ = f"{n:4000}"
                unhang.once(function)()
        use(100)
        before = pages()
        use(5000)
        print(pages() - before)
    """
    assert int(run_python(source).stdout) < 500  # the keys would take 5,000 pages


STUCK = """
        import os, signal, sys, threading, unhang, warnings
        warnings.simplefilter("ignore")
        inside, parent = threading.Event(), os.getpid()
        @unhang.once
        def load():
            inside.set()
            return threading.Event().wait() if os.getpid() == parent else "afresh"
        threading.Thread(target=load, daemon=True).start()
        inside.wait()
"""


def test_ctrl_c_ends_the_wait():
    source = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            load()
        except KeyboardInterrupt:
            sys.exit(3)
    """
    assert run_python(STUCK + source, timeout=30).returncode == 3


def test_a_forked_child_keeps_what_was_done_and_starts_the_rest_afresh():
    source = """
        pid, fork = unhang.once(os.getpid), unhang.once(os.fork)
        pid()
        if fork() == 0:
            print(load(), pid() == parent, fork())
        else:
            os.wait()
    """
    assert run_python(STUCK + source, timeout=30).stdout == "afresh True 0\n"


def test_a_finaliser_does_not_wait_for_a_thread_that_exit_has_stopped():
    source = """
        class Late:
            def __del__(self, load=load, write=os.write):
                try:
                    load()
                except TimeoutError:
                    write(1, b"gave up")
        sys.modules["late"] = type(sys)("late")
        sys.modules["late"].value = Late()
    """
    result = run_python(STUCK + source, timeout=30)
    assert (result.returncode, result.stdout) == (0, "gave up")


def test_in_c_a_child_keeps_the_keys_that_were_done_while_other_threads_use_the_table():
    source = """
        import ctypes, os, threading, unhang, warnings
        warnings.simplefilter("ignore")
        lib = ctypes.CDLL("libunhang.so.0")
        def begin(key):
            claim = ctypes.c_void_p()
            assert lib.unhang_once_begin(key, ctypes.c_int64(0), ctypes.byref(claim)) == 0
            return claim
        def churn():
            while True:
                lib.unhang_once_end(begin(b"churn" * 100_000), 0)
        lib.unhang_once_end(begin(b"\\xff"), 1)
        running = begin(b"running")
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(30):
            if os.fork() == 0:
                os._exit(bool(begin(b"\\xff") or not begin(b"\\xfe") or not begin(b"running")))
            assert os.wait()[1] == 0
    """
    result = run_python(source, timeout=30)
    assert result.returncode == 0, result.stderr
