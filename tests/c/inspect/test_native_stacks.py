"""Native stacks of C, C++ and Rust, and what a snapshot does when files or the loader are stuck."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from inspecting import (
    ALL,
    NONE,
    asker,
    built,
    call_of,
    functions,
    line_of,
    places,
    program,
    running,
)

from native_support import CXX
from support import run_ok, wait_until

BUILDS = {
    "O0": ["-O0", "-g"],
    "O2": ["-O2", "-g", "-gz"],
    "frame-pointers": ["-O2", "-gdwarf-4", "-fno-omit-frame-pointer", "-no-pie"],
}
CALLS = {"main": "openat", "lock": "futex", "read": "read", "alloca": "read", "deep": "pause"}


@pytest.fixture
def folder(tmp_path):
    os.mkfifo(tmp_path / "shard")
    os.mkfifo(tmp_path / "unopened")
    return tmp_path


def trainer(build="O0"):
    return built(f"trainer-{build}", "trainer.cpp", "-pthread", *BUILDS[build], compiler=CXX)


def extension(*flags):
    return built(f"extension{len(flags)}.so", "extension.c", "-shared", "-fPIC", "-g", *flags)


def at(function, mark):
    return function, line_of("trainer.cpp", mark)


def asleep(subject, **calls):
    subject.once(lambda it: all(call_of(it[name]) == calls[name] for name in calls), native=NONE)
    return subject.snapshot()


def status(subject, name):
    lines = Path(f"/proc/{subject.process.pid}/status").read_text().splitlines()
    return dict(line.split(":", 1) for line in lines)[name].strip()


def wait_for_fifo(subject):
    """Until the main thread sleeps in opening one. This takes no snapshot."""
    wchan = Path(f"/proc/{subject.process.pid}/wchan")
    wait_until(lambda: wchan.read_text() in ("wait_for_partner", "fifo_open"), "the open")


def loading(source, *arguments, cwd, preload=()):
    source = f"import ctypes, sys; {source}"
    preloaded = ":".join(map(str, [*preload, asker()]))
    return running(sys.executable, "-c", source, *arguments, cwd=cwd, LD_PRELOAD=preloaded)


@pytest.mark.parametrize("build", BUILDS)
def test_cpp_threads_have_their_functions_and_lines(build, folder):
    ways = ["lock", "read", "alloca", "bigger", "deep", "handler", "compute"]
    with program(trainer(build), *ways, cwd=folder) as subject:
        seen = asleep(subject, **CALLS, handler="poll", bigger="read")
        caught = status(subject, "SigCgt")
        is_computing = lambda it: "shop::compute" in functions(it["compute"])
        signalled = subject.once(is_computing, native=ALL)
        assert status(subject, "SigCgt") == caught

    own = lambda name: places(seen[name], is_library=False)
    assert (seen["python"], seen["gaps"]) == (None, [])
    assert own("main") == [at("main", "main")]
    assert seen["main"]["sleeps_in"]["file"] == str(folder / "unopened")
    assert own("lock") == [
        at("shop::work", "work"),
        at("shop::Loader<int>::next", "next"),
        at("shop::Loader<int>::lock_shard", "lock_shard"),
    ]
    assert any("pthread_mutex_lock" in it for it in functions(seen["lock"]))
    assert own("read")[1:] == [at("shop::read_shard", "read_shard")]
    assert own("alloca")[1:] == [at("shop::on_the_stack", "on_the_stack")]
    assert own("bigger")[1:] == own("alloca")[1:]
    assert seen["read"]["sleeps_in"]["file"] == str(folder / "shard")
    assert functions(seen["handler"], is_library=False) == ["shop::work", "shop::handler"]
    [frame] = [it for it in seen["main"]["stack"]["frames"] if it["function"] == "main"]
    assert frame["file"].endswith("/trainer.cpp") and frame["module"] == str(trainer(build))
    assert not any(it["stack"]["lacks_outer_frames"] for it in seen["threads"])

    deep = seen["deep"]["stack"]
    assert len(deep["frames"]) <= 128
    assert functions(seen["deep"]).count("shop::recurse") + deep["cut"]["frames"] == 1001
    assert seen["compute"]["stack"]["frames"] == []
    assert places(signalled["compute"], is_library=False)[1:] == [at("shop::compute", "compute")]
    # The caller has its own frames, and none of the snapshot's making.
    assert "serve" in functions(seen["asker"])
    assert not any("Work::run" in it for it in functions(seen["asker"]))


def test_a_thread_that_polls_is_waited_for(folder):
    is_there = lambda it: at("shop::poll_for_file", "poll_for_file") in places(it["poll"])
    with program(trainer(), "poll", cwd=folder) as subject:
        subject.once(is_there)
        missed = [it for _ in range(100) if not is_there(it := subject.snapshot())]
    # The wait is bounded, so a busy machine may cost a few. One look alone misses one in six.
    assert len(missed) <= 5
    assert all(it["poll"]["stack"]["frames"] == [] for it in missed)


@pytest.mark.parametrize("level", ["0", "3"])
def test_rust(level, tmp_path):
    flags = ["-g", f"-Copt-level={level}", "--edition=2021"]
    path = built(f"rust-{level}", "trainer.rs", *flags, compiler="rustc")
    with program(path, cwd=tmp_path) as subject:
        seen = asleep(subject, main="futex")
    assert [it for it in places(seen["main"], is_library=False) if it[0] != "main"] == [
        ("trainer::main", line_of("trainer.rs", "main")),
        ("trainer::loader::next", line_of("trainer.rs", "next")),
    ]


def test_stripped_and_with_its_debug_information_beside_it(folder):
    run_ok(["objcopy", "--only-keep-debug", trainer(), "trainer.debug"], cwd=folder)
    strip = ["--strip-all", "--add-gnu-debuglink=trainer.debug"]
    run_ok(["objcopy", *strip, trainer(), "trainer"], cwd=folder)
    with program(folder / "trainer", cwd=folder) as subject:
        assert at("main", "main") in places(asleep(subject, main="openat")["main"])
        (folder / "trainer.debug").unlink()
        [_start, (offset, line)] = places(subject.snapshot()["main"], is_library=False)
    assert line is None
    assert run_ok(["addr2line", "-fe", trainer(), offset]).stdout.startswith("main\n")


def test_after_the_main_thread_has_ended(folder):
    with program(trainer(), "read", "exit", cwd=folder) as subject:
        seen = subject.once(
            lambda it: it["main"]["state"] == "exited" and call_of(it["read"]) == "read"
        )
    assert at("shop::read_shard", "read_shard") in places(seen["read"])
    assert seen["read"]["sleeps_in"]["file"] == str(folder / "shard")


def test_a_replaced_library_gives_no_wrong_lines(tmp_path):
    library = shutil.copy(extension(), tmp_path / "own.so")
    with loading("ctypes.CDLL(sys.argv[1]).outer()", library, cwd=tmp_path) as subject:
        subject.once(lambda it: "inner" in functions(it["main"]))
        os.replace(shutil.copy(extension("-O2"), tmp_path / "new.so"), library)
        seen = subject.snapshot()
    assert ("outer", None) in places(seen["main"])
    assert any("replaced" in gap.get("symbols", "") for gap in seen["gaps"])


def test_a_thread_stuck_in_a_constructor_holds_nothing_up(tmp_path):
    with loading("ctypes.CDLL(sys.argv[1])", extension("-DSTUCK_AT_LOAD"), cwd=tmp_path) as subject:
        seen = subject.once(lambda it: "inner" in functions(it["main"]))
    assert ("outer", line_of("extension.c", "outer")) in places(seen["main"])
    assert any("dlopen" in it for it in functions(seen["main"]))


def test_a_thread_stuck_opening_a_library_holds_nothing_up(folder):
    with loading("ctypes.CDLL(sys.argv[1])", folder / "unopened", cwd=folder) as subject:
        wait_for_fifo(subject)
        seen = subject.snapshot()
    assert seen["main"]["sleeps_in"]["file"] == str(folder / "unopened")
    assert functions(seen["main"])[:2] == ["<module>", "__init__"]
    assert "dynamic loader" in seen["gaps"][0]["native_frames"]


def test_a_dead_file_server_costs_one_thread_and_that_files_lines(tmp_path):
    library = shutil.copy(extension(), tmp_path / "dead.so")
    server = built("dead_server.so", "dead_server.c", "-shared", "-fPIC")
    source = "ctypes.CDLL(sys.argv[1]).outer()"
    with loading(source, library, cwd=tmp_path, preload=[server]) as subject:
        subject.once(
            lambda it: (
                "<module>" in functions(it["main"])
                and (it["main"]["sleeps_in"] or {}).get("name") == "read"
                and "pipe" in it["main"]["sleeps_in"]["file"]
            ),
            native=NONE,
        )
        is_given_up = lambda it: any("has not returned" in str(gap) for gap in it["gaps"])
        subject.once(is_given_up, timeout_ms=500)
        later = subject.once(lambda it: len(it["gaps"]) == 1 and len(it["threads"]) == 3)
    assert str(library) in later["gaps"][0]["symbols"]
    assert ("outer", None) in places(later["main"])
    assert "ffi_call" in functions(later["main"])
    assert [it["name"] for it in later["threads"] if it["is_housekeeping"]] == ["unhang-inspect"]


def test_the_guards_threads_are_housekeeping(tmp_path):
    source = "c = ctypes.CDLL(None); c.unhang_guard_new(None, (ctypes.c_void_p * 1)()); c.pause()"
    with loading(source, cwd=tmp_path) as subject:
        is_guarded = lambda it: (
            it["unhang-guard"]["is_housekeeping"] and call_of(it["main"]) == "pause"
        )
        seen = subject.once(is_guarded, native=NONE)
    assert not seen["main"]["is_housekeeping"] and not seen["asker"]["is_housekeeping"]


def test_a_thread_stuck_in_a_fork_handler_holds_nothing_up(folder):
    source = "c = ctypes.CDLL(None); c.__register_atfork(c.pause, None, None, None)"
    with loading(f"{source}; open('unopened'); c.fork()", cwd=folder) as subject:
        # Handlers that a snapshot adds from now on run before the program's.
        wait_for_fifo(subject)
        subject.snapshot(NONE)
        (folder / "unopened").write_text("")
        seen = asleep(subject, main="pause")
    assert any("fork" in it for it in functions(seen["main"]))
