"""Programs to inspect, for any Python: python_scenarios.py ASKER NAME ARGUMENT..."""

import asyncio
import contextlib
import ctypes
import gc
import hashlib
import importlib
import json
import os
import re
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

SECRET = "-".join(["open", "sesame"])
NEVER = threading.Event()


def start(name, target, *arguments):
    thread = threading.Thread(target=target, name=name, args=arguments, daemon=True)
    thread.start()
    return thread


def park(secret=SECRET):
    os.read(os.pipe()[0], len(secret))


def generator():
    yield from (park() for _ in range(1))


async def coroutine(depth):
    await asyncio.sleep(0)
    await coroutine(depth - 1) if depth else park()


def recurse(depth):
    return recurse(depth - 1) if depth else park()


class Constructed:
    def __init__(self, parks):
        if parks:
            park()


def construct():
    """The interpreter specialises the call, and puts a frame of its own in between."""
    for count in range(100):
        Constructed(count == 99)


def handle():
    try:
        raise ValueError(SECRET)
    except ValueError:
        with contextlib.nullcontext():
            max(
                [1],
                key=lambda _: park(),
            )


def far_apart():
    source = "def café():\n 読む()\n" + "\n" * 5000 + "def 読む():\n 𠮷()\n"
    source += "def 𠮷():\n print(\n" + "\n" * 300 + "  len(''), end=''.join(map(park, 'x'))\n )\n"
    names = {"park": park}
    exec(compile(source, "données/🙂.py", "exec"), names)
    names["café"]()


class Subclass(threading.Thread):
    def run(self):
        vars(self)["extra"] = SECRET
        park()


def stacks():
    """Parks threads in all kinds of frames, and writes what `traceback` makes of them."""
    sys.setrecursionlimit(50_000)
    threading.stack_size(256 << 20)
    threads = [
        start("generator", lambda: list(generator())),
        start("coroutine", asyncio.run, coroutine(3)),
        start("constructor", construct),
        start("handler", handle),
        start("nön-ascii 糸 and long", far_apart),
        start("shallow", recurse, 100),
        start("deep", recurse, 900),
        start("absurd", recurse, 20_000),
        Subclass(name="subclass", daemon=True),
    ]
    threads[-1].start()
    for thread in threads:
        while "pipe" not in Path(f"/proc/self/task/{thread.native_id}/wchan").read_text():
            time.sleep(0.001)
    expected = {}
    for thread in threads:
        frames = traceback.walk_stack(sys._current_frames()[thread.ident])
        rows = [[it.f_code.co_filename, it.f_code.co_name, line] for it, line in frames]
        expected[thread.name] = {"id": thread.native_id, "frames": rows[::-1]}
    Path("expected.json").write_text(json.dumps(expected))
    hold_the_gil()


def hold_the_gil():
    start("waiter", sleep_in_full, [])
    match, text = re.compile("(a+)+$").match, "a" * 80 + "b"
    match(text)  # regex


def leaf():
    pass


def spinner():
    while True:
        leaf()
        yield


def spin():
    for _ in spinner():
        leaf()


def spinning():
    spin()


def at_shutdown():
    class Last:
        def __del__(self, read=os.read, pipe=os.pipe, is_late=sys.is_finalizing):
            assert is_late()
            read(pipe()[0], 1)  # shutdown

    sys.modules["last"] = Last()


def forked():
    """Only the child has the library."""
    if os.fork():
        os.wait()
    ctypes.CDLL(sys.argv[1])
    park()


def in_extension(library):
    os.mkfifo("shard")
    start("opener", open, "shard")
    ctypes.CDLL(library).outer()  # extension


def crowd():
    threading.stack_size(256 << 10)
    for number in range(2000):
        start(f"idle {number}", NEVER.wait)
    hold_the_gil()


def other_layout(word, value):
    """Changes a word of _Py_DebugOffsets, which the interpreter itself does not use."""
    (ctypes.c_uint64 * 64).in_dll(ctypes.pythonapi, "_PyRuntime")[int(word)] = int(value)
    ctypes.CDLL(sys.argv[1])
    park()


def sleep_in_full(early):
    """Python's own calls would go on after a signal, and hide it."""
    libc = ctypes.CDLL(None)
    while True:
        if libc.poll(None, 0, 3) != 0 or libc.usleep(3000) != 0:
            early.append(1)


def churn(*libraries):
    """Does all that could trip a reader, until the file "enough" is there, and then exits."""
    warnings.simplefilter("ignore")
    early, digests = [], set()
    start("sleeper", sleep_in_full, early)
    start("spinner", spin)
    sys.setswitchinterval(0.0005)

    def compute(number):
        names = {"secret": SECRET + str(number)}
        exec(f"def made_{number}(): return [secret * 2 for _ in range(50)]", names)
        names[f"made_{number}"]()
        digests.add(hashlib.sha256(json.dumps(list(range(500))).encode()).hexdigest())

    while not digests or not os.path.exists("enough"):
        threads = [start("brief", compute, number) for number in range(4)]
        importlib.import_module("fractions")
        del sys.modules["fractions"]
        gc.collect()
        if (child := os.fork()) == 0:
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        for library in libraries:
            importlib.import_module("_ctypes").dlclose(ctypes.CDLL(library)._handle)
        for thread in threads:
            thread.join()
    Path("result.json").write_text(json.dumps({"early": len(early), "digests": list(digests)}))


if __name__ == "__main__":
    if sys.argv[2] not in ("forked", "other_layout"):
        ctypes.CDLL(sys.argv[1])
    globals()[sys.argv[2]](*sys.argv[3:])
