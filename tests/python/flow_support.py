"""What the tests of the queue, the prefetcher and the pool share."""

import gc
import itertools
import os
import threading

import pytest

import unhang
from support import run_python, wait_until

PATIENCE = 30


def native_threads():
    """The ids of this process's threads. `threading` does not see native ones."""
    return set(os.listdir("/proc/self/task"))


@pytest.fixture(autouse=True)
def nothing_is_left():
    """Import it into a test module to check each test for leaks."""
    before = native_threads()
    yield

    def is_clean():
        return not unhang.census() and native_threads() <= before

    if not is_clean():
        wait_until(lambda: gc.collect() >= 0 and is_clean(), "an empty census and no thread", 10)


class Endless:
    """Makes a generator that counts for ever, and records where it ran and was closed."""

    def __init__(self):
        self.made = 0
        self.ran_on = self.closed_on = None
        self.closed = threading.Event()

    def __iter__(self):
        self.ran_on = threading.get_native_id()
        try:
            for number in itertools.count():
                self.made += 1
                yield number
        finally:
            self.closed_on = threading.get_native_id()
            self.closed.set()

    def check_closed_by_its_thread(self):
        assert self.closed.wait(PATIENCE)
        assert self.closed_on == self.ran_on != threading.get_native_id()


class Background(threading.Thread):
    """Runs a call on a thread, and keeps its result or its exception."""

    def __init__(self, call, *args):
        super().__init__(daemon=True)
        self.call = lambda: call(*args)
        self.start()

    def run(self):
        try:
            self.result = self.call()
        except BaseException as error:
            self.result = error

    def outcome(self):
        self.join(PATIENCE)
        assert not self.is_alive()
        return self.result


class NoTruth:
    """Like an array, it cannot be compared with a sentinel."""

    def __eq__(self, other):
        raise AssertionError("an item was compared")

    def __bool__(self):
        raise AssertionError("an item was tested for truth")

    __hash__ = None


ODD_ITEMS = [None, StopIteration(), ValueError("data"), StopIteration, NoTruth(), (), 0, False]


def are_same(got, expected):
    return [id(item) for item in got] == [id(item) for item in expected]


def run_script(source, *args, status=0, timeout=PATIENCE, **options):
    result = run_python(source, *args, timeout=timeout, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result
