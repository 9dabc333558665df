"""An error that nobody collects is printed once. One that follows a stop never is."""

import re
import sys

import pytest
from flow_support import run_script

from ranks import UNHURRIED
from support import run

PRELUDE = """
import atexit, ctypes, gc, itertools, os, threading, time, unhang, unhang.compat

def fail(*_):
    raise OSError("disk full")

def one_then_fail():
    yield 1
    fail()

def failed(thing):
    while thing.stats().state != "failed":
        time.sleep(0.001)
    return thing

def settled(future):
    while not future.done():
        time.sleep(0.001)
    return future

def failed_queue():
    queue = unhang.Queue()
    queue.fail(OSError("disk full"))
    return queue

pool = unhang.Pool(2)
"""

# How each is made, and how its error is collected.
KINDS = {
    "job": ("settled(pool.submit(fail))", "it.result()"),
    "job's exception": ("settled(pool.submit(fail))", "raise it.exception()"),
    "initializer": ("failed(unhang.Pool(2, initializer=fail))", "it.submit(int)"),
    "prefetcher": ("failed(unhang.prefetch(one_then_fail()))", "list(it)"),
    "mapped function": ("failed(pool.map(fail, range(100)))", "list(it)"),
    "map's source": ("failed(pool.map(int, one_then_fail()))", "list(it)"),
    "last of two stages": ("failed(unhang.prefetch(pool.map(fail, [1])))", "list(it)"),
    "queue": ("failed_queue()", "it.get()"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_printed_when_dropped_and_at_exit_but_not_once_collected(kind, tmp_path):
    make, collect = KINDS[kind]
    script = f"""
os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 2)
it = {make}
try:
    {collect}
except Exception:
    del it
gc.collect()
os.write(2, b"collected\\n")

it = {make}
if os.fork() == 0:
    del it
    os._exit(0)
os.wait()
os.write(2, b"forked\\n")
del it
while "disk full" not in open("log").read():
    gc.collect()
os.write(2, b"dropped\\n")

ctypes.pythonapi.Py_IncRef(ctypes.py_object({make}))
raise SystemExit(3)
"""
    run_script(PRELUDE + script, status=3, cwd=tmp_path, env={"PYTHONWARNINGS": "ignore"})
    *marks, on_drop, dropped, at_exit = (tmp_path / "log").read_text().splitlines()
    assert [*marks, dropped] == ["collected", "forked", "dropped"]
    for line in (on_drop, at_exit):
        assert re.fullmatch(r"unhang: .* nobody collected the error: OSError: disk full", line)


def test_what_fails_because_of_a_stop_is_not_printed():
    script = """
def fail_after(event):
    yield 1
    event.wait()
    fail()

interrupted = threading.Event()
with unhang.prefetch(fail_after(interrupted), interrupt=interrupted.set) as stream:
    next(stream)

for stop in ("cancel", "close"):
    first = unhang.prefetch(itertools.count())
    second = unhang.prefetch(map(int, first), depth=None)
    getattr(first, stop)()
    failed(second).close()

class Loader(unhang.compat.AsyncDataLoaderMixin):
    shards = [[1, 2]]
    def _iterate(self):
        return self.shards.pop()
    def _process_batch(self, batch):
        return batch
loader = Loader()
assert list(loader) == [1, 2]
while all(row.state != "failed" for row in unhang.census()):
    time.sleep(0.001)
loader.close_async_loader()

cleaned_up = threading.Event()
left_open = unhang.prefetch(fail_after(cleaned_up))
atexit.register(lambda: (cleaned_up.set(), failed(left_open)))
"""
    assert run_script(PRELUDE + script).stderr == ""


def test_it_is_printed_when_the_guards_deadline_ends_the_process():
    script = """
saving = settled(pool.submit(fail))
try:
    with unhang.guard(deadline=0.1):
        raise KeyError("no checkpoint")
finally:
    threading.Event().wait()
"""
    assert "OSError: disk full" in run_script(PRELUDE + script, status=1, env=UNHURRIED).stderr


FORK = """
import multiprocessing
def rank():
    global it
    it = failed(unhang.prefetch(one_then_fail()))
child = multiprocessing.get_context("fork").Process(target=rank)
child.start()
child.join()
"""
FAILED_CLEAN = """
it = failed_queue()
unhang.guard(clean=lambda: 1 / 0).__enter__()
"""


@pytest.mark.parametrize(
    ("is_run", "ending", "status"),
    [
        (True, "it = failed_queue(); os._exit(0)", 0),
        (True, "it = failed_queue(); os._exit(3)", 3),
        (True, "it = failed_queue(); os.execvp('true', ['true'])", 0),
        (True, FORK, 0),
        (False, FORK, 0),
        (False, FAILED_CLEAN, 1),
    ],
    ids=["_exit(0)", "_exit(3)", "exec", "fork under run", "fork", "failed clean"],
)
def test_it_is_printed_once_when_no_exit_handler_runs(is_run, ending, status, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(PRELUDE + ending)
    result = run([sys.executable, *(["-m", "unhang", "run"] if is_run else []), script])
    assert (result.returncode, result.stderr.count("nobody collected")) == (status, 1)


def test_a_worker_that_first_runs_as_python_shuts_down_is_no_failure():
    """Its thread inherits the lowest priority, on a core that the main thread keeps busy."""
    script = """
import ctypes, os, threading
from unhang import Pool
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
def make():
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(Pool(32)))
maker = threading.Thread(target=make)
maker.start()
maker.join()
"""
    for _ in range(5):
        result = run([sys.executable, "-c", script])
        assert (result.returncode, result.stderr) == (0, "")
