"""The guard within one process: its two paths, its deadline and its settings."""

import json
import os
import signal
import subprocess
import time

import pytest

from ranks import FAILED, FORKED, INVALID, OK, UNHURRIED, assert_ends_well, assert_stay_alive
from support import wait_until


@pytest.fixture
def alone(cluster):
    return lambda **env: cluster.job(1, **env)[0]


def test_success_runs_clean_and_leaves_nothing(cluster):
    rank = cluster.start()
    before = rank.do("threads"), rank.do("descriptors")
    assert [rank.do(command) for command in ("enter", "train 5", "finish", "free")] == [OK] * 4
    wait_until(lambda: (rank.do("threads"), rank.do("descriptors")) == before, "the threads to go")
    assert (rank.hooks, rank.errors) == (["clean"], "")


def test_failure_prints_then_saves_then_aborts(alone):
    rank = alone(HOOK_save="wait")
    rank.send("train 3", "fail out of memory")
    rank.expect("save")
    assert "failed at step 3: out of memory\nthe traceback\n" in rank.errors
    rank.send("go on", "exit 1")
    assert rank.wait() == 1
    assert rank.hooks == ["save", "abort"]
    assert rank.errors.count("out of memory") == 1


@pytest.mark.parametrize(("status", "hooks"), [(0, ["clean"]), (3, ["abort"])])
def test_exit_inside_the_guard_picks_the_path(alone, status, hooks):
    rank = alone()
    rank.send("protect", f"exit {status}")
    assert (rank.wait(), rank.hooks) == (status, hooks)


def test_a_clean_that_fails_is_a_failure_with_no_abort(alone):
    rank = alone(HOOK_clean="fail")
    assert rank.do("finish") == FAILED
    assert rank.hooks == ["clean"]
    assert "clean failed: the hook broke" in rank.errors


def test_a_second_clean_that_hangs_does_not_hide_the_firsts_error(alone):
    rank = alone(HOOK_clean="fail", HOOK_second="hang", UNHANG_DEADLINE=1)
    rank.send("finish")
    assert (rank.wait(), rank.hooks) == (1, ["clean", "clean"])
    assert "clean failed: the hook broke" in rank.errors


def test_a_save_that_fails_does_not_hide_the_error(alone):
    rank = alone(HOOK_save="fail")
    rank.send("fail first", "exit 1")
    assert (rank.wait(), rank.hooks) == (1, ["save", "abort"])
    assert rank.errors.index("first") < rank.errors.index("on_failure failed: the hook broke")


@pytest.mark.parametrize(
    ("env", "script"),
    [
        ({"HOOK_abort": "hang"}, ["fail boom"]),
        ({}, ["fail boom", "free", "block"]),
        ({}, ["hang-at-exit", "fail boom", "exit 1"]),
        ({"UNHANG_LAST_WORDS": 1}, ["lock", "fail boom", "block"]),
        ({"HOOK_save": "hang", "UNHANG_PROTECT": "0.2"}, ["fail boom"]),
    ],
    ids=["in abort", "in a handler", "in atexit", "with stdio locked", "in on_failure"],
)
def test_the_deadline_ends_a_hang(alone, env, script):
    rank = alone(UNHANG_DEADLINE="0.2", **UNHURRIED | env)
    rank.send(*script)
    assert rank.wait() == 1
    assert "boom" in rank.errors


def test_the_deadline_flushes_and_prints_stacks(alone):
    rank = alone(UNHANG_DEADLINE="200 ms", **UNHURRIED)
    rank.send("print buffered", "fail boom", "block")
    assert rank.wait() == 1
    assert ("buffered", 0) in rank.heard
    assert rank.errors.index("is still running 0.2 s after") < rank.errors.index(
        "stacks, exiting=1"
    )


def test_no_write_can_delay_the_deadline(cluster, tmp_path):
    reader, writer = os.pipe2(os.O_NONBLOCK)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, b"x" * 4096)
    os.set_blocking(writer, True)
    dead_file = tmp_path / "nobody reads this"
    os.mkfifo(dead_file)
    rank = cluster.start(stderr=writer, UNHANG_DEADLINE="0.2", TORCHELASTIC_ERROR_FILE=dead_file)
    rank.send("enter", "fail boom", "block")
    assert rank.wait(timeout=5) == 1
    os.close(reader)
    os.close(writer)


def test_under_hydra_an_abort_waits_a_while_for_the_cause_to_be_read(cluster):
    rank = cluster.start(stderr=subprocess.PIPE, PMI_RANK=0, PMI_SIZE=1)
    with rank.process.stderr as unread:
        rank.do("enter")
        start = time.monotonic()
        rank.send("fail boom")
        rank.expect("abort")
        assert time.monotonic() - start >= 0.25
        assert b"boom" in unread.read(4096)


@pytest.mark.parametrize("recovery", [["disarm"], ["free", "enter"]])
def test_recovering_ends_the_deadline(alone, recovery):
    rank = alone(UNHANG_DEADLINE=1)
    rank.send("fail boom", *recovery)
    assert_stay_alive([rank], 1.5)
    assert rank.do("step") == OK
    rank.send("exit 0")
    assert rank.wait() == 0


def test_report_mode_never_exits(alone):
    rank = alone(UNHANG_DEADLINE="0.1", UNHANG_ON_DEADLINE=" Report ")
    rank.do("fail boom")
    wait_until(lambda: "stacks, exiting=0" in rank.errors, "the report")
    assert_stay_alive([rank], 0.4)


def test_a_stuck_clean_is_reported_and_then_ended(alone):
    rank = alone(
        HOOK_clean="hang", UNHANG_FINISH_REPORT="0.1", UNHANG_FINISH_TIMEOUT="0.3", UNHANG_GRACE=0
    )
    rank.send("finish")
    assert (rank.wait(), rank.hooks) == (124, ["clean"])
    assert rank.errors.count("clean has not returned") == 2


def test_nothing_after_a_clean_has_a_deadline(alone):
    rank = alone(UNHANG_FINISH_TIMEOUT=1, UNHANG_DEADLINE="0.1", UNHANG_GRACE=0)
    assert rank.do("finish") == OK
    assert_stay_alive([rank], 1.5)


def test_nested_guards_run_each_hook_once(alone):
    rank = alone()
    rank.send(
        "enter 0", "finish", "free", "enter 1", "finish", "free", "train 1", "finish", "exit 0"
    )
    assert rank.wait() == 0
    assert [line for line in rank.heard if line[0] == "clean"] == [("clean", 2), ("clean", 1)]


def test_an_outer_guard_goes_on_after_an_inner_retry(alone):
    rank = alone(UNHANG_DEADLINE=1)
    rank.send("enter 1", "fail first", "free", "enter 1", "finish", "free", "fail second", "block")
    assert (rank.wait(), rank.hooks) == (1, ["abort", "clean", "abort"])
    assert "second" in rank.errors


def test_a_forked_child_has_no_guard_and_no_say(alone):
    rank = alone()
    assert [rank.do(command) for command in ("protect", "fork", "unprotect")] == [OK, FORKED, OK]
    assert_ends_well([rank])
    assert rank.hooks == ["clean"]


def test_a_section_holds_sigterm(alone):
    rank = alone()
    assert [rank.do(command) for command in ("protect", f"raise {signal.SIGTERM:d}", "step")] == [
        OK
    ] * 3
    rank.send("unprotect")
    assert rank.wait() == -signal.SIGTERM


def test_a_section_holds_sigterm_only_for_its_limit(alone):
    rank = alone()
    rank.send("protect 200", f"raise {signal.SIGTERM:d}", "block")
    assert rank.wait() == -signal.SIGTERM


def test_the_error_file_is_as_torchrun_reads_it(alone, tmp_path):
    rank = alone(TORCHELASTIC_ERROR_FILE=tmp_path / "error.json")
    rank.do('fail a "quoted" \\ error')
    written = json.loads((tmp_path / "error.json").read_text())["message"]
    assert written["message"].endswith('a "quoted" \\ error')
    assert "the traceback" in written["extraInfo"]["py_callstack"]
    assert written["extraInfo"]["timestamp"].isdigit()


def test_disabled_is_a_pass_through(cluster):
    rank = cluster.start(0, 4, UNHANG_DISABLE="True", UNHANG_DEADLINE="nonsense")
    assert [rank.do(command) for command in ("enter", "train 2", "protect", "fail boom")] == [
        OK
    ] * 4
    assert (rank.do("threads"), rank.hooks, rank.errors) == (1, ["clean"], "")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("UNHANG_GRACE", "-1"),
        ("UNHANG_DEADLINE", "soon"),
        ("UNHANG_ON_DEADLINE", "die"),
        ("UNHANG_PORTS", "9-3"),
        ("UNHANG_STOP_SIGNALS", "TERM,KILL"),
        ("UNHANG_FAN_OUT", "1"),
        ("UNHANG_DISABLE", "maybe"),
        ("RANK", "first"),
    ],
)
def test_a_bad_variable_is_named(cluster, name, value):
    rank = cluster.start(**{name: value})
    assert rank.do("enter") == INVALID
    assert name in rank.errors
    assert rank.do("threads") == 1


def test_a_handler_may_exit_when_sigterm_is_let_go(alone):
    rank = alone()
    rank.send(f"exit-on {signal.SIGTERM:d}", "protect", f"raise {signal.SIGTERM:d}", "unprotect")
    assert (rank.wait(), rank.hooks) == (0, ["clean"])


def test_a_failing_exit_is_known_before_a_later_handler_can_hang(alone):
    rank = alone(UNHANG_DEADLINE=1)
    rank.send("hang-at-exit", "exit 3")
    assert (rank.wait(), rank.hooks) == (3, ["abort"])
    assert "the program called exit(3)" in rank.errors
