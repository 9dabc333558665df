"""Callbacks from ctypes and cffi that the library still holds when Python shuts down."""

import os

import pytest

import unhang
from support import run_ok, run_python

# Each gives `callback(arguments, function)`, whose result is an address.
MAKERS = {
    "ctypes": """
def callback(count, function):
    kept.append(ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_size_t] * count)(function))
    return ctypes.cast(kept[-1], ctypes.c_void_p).value
""",
    "cffi": """
import cffi
def callback(count, function):
    kept.append(cffi.FFI().callback(f"int({','.join(['size_t'] * count)})", function))
    return int(cffi.FFI().cast("size_t", kept[-1]))
""",
}

# Every field that these scripts set is one word wide.
PRELUDE = f"""
import ctypes, sys, threading, time
lib, kept = ctypes.CDLL({unhang.get_library()!r}), []
def struct(*fields):
    kept.append((ctypes.c_size_t * (len(fields) + 1))(8 * (len(fields) + 1), *fields))
    return kept[-1]
def new(function, *arguments, handles=1):
    made = [ctypes.c_void_p() for _ in range(handles)]
    assert function(*arguments, *map(ctypes.byref, made)) == 0
    return made[0]
def say(*_):
    print("called")
    return 0
def for_ever(*_):
    started.set()
    while True:
        time.sleep(0.001)
started = threading.Event()
"""


@pytest.fixture(params=MAKERS)
def script(request):
    pytest.importorskip(request.param, reason=f"the callbacks come from {request.param}")
    return lambda *lines, **env: run_python(
        "\n".join([PRELUDE, MAKERS[request.param], *lines]), env=env, timeout=30
    )


EVERY_HOOK = "struct(*[callback(n, say) for n in (1, 1, 1, 2, 1, 2)], 0, callback(1, say))"


@pytest.mark.parametrize(("status", "skipped"), [(0, "clean"), (3, "abort")])
def test_an_exit_inside_a_guard_keeps_its_status(script, status, skipped):
    result = script(f"new(lib.unhang_guard_new, {EVERY_HOOK})", f"sys.exit({status})")
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert f"{skipped} cannot run, as Python has shut down" in result.stderr
    assert ("the program called exit(3)" in result.stderr) == (status == 3)


def test_a_lookup_may_be_under_way(script):
    result = script(
        "meeting = struct(callback(2, lambda *_: 0), callback(4, for_ever), 0, callback(1, say))",
        "guard = new(lib.unhang_guard_new, None)",
        "assert lib.unhang_guard_connect(guard, struct(2 << 32 | 1, 0), meeting) == 0",
        "started.wait()",
        "sys.exit(3)",
        UNHANG_JOIN=0,
        UNHANG_INTERFACE="lo",
    )
    assert (result.returncode, result.stdout) == (3, ""), result.stderr


def test_workers_that_run_and_jobs_that_wait(script):
    result = script(
        "pool, as_pointer = new(lib.unhang_pool_new, struct(1)), ctypes.c_void_p",
        "for job in for_ever, say:",
        "    run, release = as_pointer(callback(1, job)), as_pointer(callback(1, say))",
        "    assert lib.unhang_pool_submit(pool, run, None, release, None) == 0",
        "started.wait()",
        "sys.exit(3)",
    )
    assert (result.returncode, result.stdout) == (3, ""), result.stderr
    assert "Python has shut down under a worker" in result.stderr


def test_a_source_that_is_being_read(script):
    result = script(
        "source = struct(callback(2, for_ever), *[callback(n, say) for n in (1, 1, 1, 2)])",
        "new(lib.unhang_prefetch_new, source, None)",
        "started.wait()",
        "sys.exit(3)",
    )
    assert (result.returncode, result.stdout) == (3, ""), result.stderr


def test_compiled_hooks_still_run_after_python(script, tmp_path):
    source, library = tmp_path / "hooks.c", tmp_path / "hooks.so"
    source.write_text('#include <stdio.h>\nint clean(void* _) { return puts("clean") < 0; }')
    run_ok([os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library])
    result = script(
        f"clean = ctypes.cast(ctypes.CDLL('{library}').clean, ctypes.c_void_p).value",
        "new(lib.unhang_guard_new, struct(clean))",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "clean\n", "")
