"""A rank that a signal ends says which, where and from whom, and no victim is blamed."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from signal import SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGKILL, SIGSEGV, SIGTERM

import pytest

from ranks import (
    EXIT_FOLLOWED,
    EXIT_STALLED,
    OK,
    assert_all_follow,
    assert_ends_well,
    assert_stay_alive,
    enter,
    statuses,
    tell,
    wait_for_words,
    without,
)
from support import descendants, run, wait_until

HOST = socket.gethostname()
SOURCE = Path(__file__).with_name("crashes.c").read_text().splitlines()
LOST = f"rank 1 on {HOST} was lost: "
SILENT = f"{LOST}its process ended without a word"


def line_of(text):
    return next(at for at, line in enumerate(SOURCE, 1) if text in line)


def place(text, function):
    return f"at crashes.c:{line_of(text)} in {function}"


NULL = f"it crashed with SIGSEGV (address 0x0) {place('return *nowhere', 'read_null')}"
OVERFLOW = "it crashed with SIGSEGV (stack overflow) at crashes.c:"
ASSERT = f"it failed an assert (SIGABRT) {place('assert(zero', 'check_shape')}: "


def assert_named(mortals, ranks, number, words):
    assert ranks[1].wait() == -number, ranks[1].errors
    assert_all_follow(without(ranks, 1), LOST + words)
    assert ranks[1].errors.count(LOST + words) == 1, ranks[1].errors
    report = mortals.report
    assert (report["version"], report["kind"], report["rank"]) == (1, "lost", 1)
    assert report["death"]["signal"] == signal.Signals(number).name
    return report


@pytest.mark.parametrize("where", ["", "thread "], ids=["the main thread", "another thread"])
@pytest.mark.parametrize(
    ("command", "number", "function", "words"),
    [
        ("null", SIGSEGV, "read_null", NULL),
        ("wild", SIGSEGV, "call_null", "it crashed with SIGSEGV (address 0x0) at "),
        ("divide", SIGFPE, "divide", f"it crashed with SIGFPE {place('7 / zero', 'divide')}"),
        ("garbage", SIGILL, "run_garbage", "it crashed with SIGILL at crashes.c:"),
        ("abort", SIGABRT, "give_up", f"it crashed with SIGABRT {place('abort();', 'give_up')}"),
        ("assert", SIGABRT, "check_shape", ASSERT[:-2]),
        ("cut shard", SIGBUS, "read_shard", "it crashed with SIGBUS at crashes.c:"),
    ],
    ids=lambda it: it if it in ("null", "wild", "divide", "garbage", "abort", "assert") else "",
)
def test_a_crash_is_named_on_every_rank(mortals, where, command, number, function, words):
    ranks = mortals.job(3)
    ranks[1].send("train 4", where + command)
    report = assert_named(mortals, ranks, number, words)
    death = report["death"]
    assert (death["reason"], death["function"], report["step"]) == ("crash", function, 4)
    assert death["file"].endswith("crashes.c")
    assert (death["thread"] is not None) == bool(where)
    assert re.search(rf"obey_more\n(.*\n)*.*:{death['line']} {function}\n", report["traceback"])
    assert report["traceback"].rstrip() in ranks[1].errors
    assert ("Assertion `zero == 3' failed" in report["message"]) == (command == "assert")
    assert report["restart"] == "unknown"


@pytest.mark.parametrize("command", ["recurse", "recurse-in-pool"])
def test_a_stack_overflow_is_named(mortals, command):
    ranks = mortals.job(2)
    ranks[1].send(command)
    death = assert_named(mortals, ranks, SIGSEGV, OVERFLOW)["death"]
    assert (death["stack_overflow"], death["function"]) == (True, "recurse")


def test_a_bus_error_names_the_file_that_was_cut(mortals):
    ranks = mortals.job(2)
    ranks[1].send("cut shard 7")
    report, path = assert_named(mortals, ranks, SIGBUS, ""), str(mortals.folder / "shard 7")
    assert (
        f"byte 8192 of the mapped file {path}, which has been cut short to 100" in ranks[0].errors
    )
    assert report["death"]["mapped_file"] == {"path": path, "cut_short": True, "full_mount": None}


def test_a_bus_error_says_that_shared_memory_is_full(mortals):
    own = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$0"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", own]
    if (tried := run([*prefix, "true"])).returncode:
        pytest.skip(f"this user cannot mount a /dev/shm of its own: {tried.stderr}")
    ranks = mortals.job(2, prefix=prefix)
    ranks[1].send("fill-shm")
    report = assert_named(mortals, ranks, SIGBUS, "it crashed with SIGBUS at crashes.c:")
    assert report["message"].endswith("/dev/shm/batch (deleted), and /dev/shm is full")


def test_the_root_and_a_lone_rank_leave_a_report(mortals):
    for size in (3, 1):
        ranks = mortals.job(size)
        ranks[0].send("null")
        assert statuses(ranks) == [-SIGSEGV] + [EXIT_FOLLOWED] * (size - 1)
        assert (mortals.report["message"], mortals.report["world_size"]) == (NULL, size)


def test_a_crash_crosses_the_tree_with_its_details(mortals):
    ranks = mortals.job(7, UNHANG_FAN_OUT=2)
    ranks[6].send("null")
    assert_all_follow(ranks[:6], f"rank 6 on {HOST} was lost: {NULL}")
    assert mortals.report["death"]["line"] == line_of("return *nowhere")


@pytest.mark.parametrize("number", [SIGTERM, SIGHUP])
def test_an_ending_names_its_sender(mortals, number):
    ranks = mortals.job(3)
    kill = f"import os; os.kill({ranks[1].process.pid}, {number:d}); input()"
    with subprocess.Popen([sys.executable, "-Sc", kill], stdin=subprocess.PIPE) as sender:
        ranks[1].wait()
        name = Path(f"/proc/{sender.pid}/comm").read_text().strip()
        sender.kill()
    words = f"it was ended by {number.name} from {name} (pid {sender.pid}, user {os.getuid()})"
    report = assert_named(mortals, ranks, number, words)
    assert (report["death"]["sender"]["pid"], report["restart"]) == (sender.pid, "may_help")


def test_a_signal_that_a_section_held_keeps_its_sender(mortals):
    ranks = mortals.job(2)
    ranks[1].do("protect")
    ranks[1].signal(SIGTERM)
    ranks[1].send("steps", "unprotect")
    report = assert_named(mortals, ranks, SIGTERM, "it was ended by SIGTERM from its launcher, ")
    assert report["death"]["sender"]["pid"] == os.getpid()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_that_the_launcher_ends_is_not_blamed(mortals, victim):
    """The launcher sees the death first, as the ranks that could are stopped meanwhile."""
    ranks = mortals.job(3)
    for rank in without(ranks, 1):
        rank.stop()
    ranks[1].signal(SIGKILL)
    ranks[1].wait()
    ranks[victim].signal(SIGTERM)
    for rank in without(ranks, 1):
        rank.signal(signal.SIGCONT)
    assert ranks[victim].wait() == -SIGTERM
    statuses(ranks)
    assert "was ended by SIGTERM from its launcher" in ranks[victim].errors
    for rank in without(ranks, 1):
        assert SILENT in rank.last_cause
    assert mortals.report["rank"] == 1


def test_a_watchdogs_victim_yields_to_the_rank_that_it_waited_for(mortals):
    ranks = mortals.job(3)
    for rank, steps in zip(ranks, (5, 5, 4), strict=True):
        rank.send(f"train {steps}", "protect", "unprotect")  # The guard then knows the count.
        rank.expect("unprotect")
    assert_stay_alive(ranks, 1.1)  # Only a rank that has stood still counts as behind.
    ranks[1].send("thread watchdog")
    assert statuses(ranks) == [EXIT_STALLED, -SIGABRT, EXIT_STALLED]
    assert (mortals.report["kind"], mortals.report["rank"]) == ("stall", 2)
    for rank in ranks:
        assert f"rank 2 on {HOST} had stopped (step 4) behind rank 1 (step 5)" in rank.errors


def test_a_watchdogs_victim_yields_to_the_finding(mortals):
    ranks = mortals.job(3, UNHANG_STALL_REPORT="0.5")
    tell(ranks[:2], "call 5")  # all_reduce
    wait_for_words(ranks[:1], "for rank 2")
    ranks[0].send("thread watchdog")
    assert statuses(ranks) == [-SIGABRT, EXIT_STALLED, EXIT_STALLED]
    assert mortals.report["rank"] == 2
    assert "the engine then gave up on rank 0: the engine's watchdog" in ranks[1].errors


def test_a_watchdogs_abort_that_nothing_explains_is_the_engines(mortals):
    ranks = mortals.job(2)
    ranks[1].send("thread watchdog")
    assert statuses(ranks) == [EXIT_FOLLOWED, -SIGABRT]
    assert (mortals.report["kind"], mortals.report["death"]["reason"]) == ("engine", "watchdog")


@pytest.mark.parametrize("handler", [[], [f"install {SIGABRT:d} note"]], ids=["none", "a handler"])
def test_a_failed_assert_waits_for_a_peers_section(mortals, handler):
    saver, culprit = ranks = [mortals.start(rank, 2) for rank in range(2)]
    culprit.send(*handler)
    enter(ranks)
    saver.do("protect")
    culprit.send("thread assert", "train -1 1000")
    wait_for_words(ranks, LOST + ASSERT[:-2])
    assert_stay_alive(ranks, 0.5)
    saver.send("unprotect")
    assert statuses(ranks) == [EXIT_FOLLOWED, -SIGABRT]
    assert culprit.hooks == []


def test_a_crash_waits_for_no_save_that_had_not_begun_and_for_no_section_past_its_limit(mortals):
    ranks = mortals.job(3, lambda rank: {"HOOK_save": "wait"} if rank == 0 else {}, UNHANG_GRACE=30)
    ranks[2].do("protect 300")
    ranks[1].send("null")
    assert ranks[1].wait() == -SIGSEGV
    assert ranks[0].is_alive


def test_no_follower_ends_before_the_rank_that_crashed(mortals):
    """A launcher would kill it in the middle of its core dump, for which the stop stands."""
    ranks = mortals.job(2)
    ranks[0].do("protect")
    ranks[1].send("null")
    wait_for_words(ranks, NULL)
    ranks[1].stop()
    ranks[0].do("unprotect")
    assert_stay_alive(ranks, 0.5)
    ranks[1].signal(signal.SIGCONT)
    assert statuses(ranks) == [EXIT_FOLLOWED, -SIGSEGV]


def test_a_crash_after_a_failure_is_not_its_cause(mortals):
    ranks = mortals.job(2, UNHANG_GRACE=30)
    ranks[0].send("fail boom")
    wait_for_words(ranks, "boom")
    ranks[1].send("null")
    assert ranks[1].wait() == -SIGSEGV
    assert f"also, rank 1 {NULL[3:]}" in ranks[1].errors
    wait_until((mortals.folder / "report.json").exists, "the report")
    assert mortals.report["message"] == "boom"


def test_a_crash_in_a_worker_is_behind_the_ranks_error(mortals):
    ranks = mortals.job(2)
    assert ranks[1].do("worker") == SIGSEGV
    ranks[1].send("fail no batch", "exit 1")
    assert_all_follow(ranks[:1], f"failed at step 0: worker 2 {NULL[3:]}; then no batch")
    assert (mortals.report["kind"], mortals.report["death"]["worker"]) == ("error", "worker 2")
    assert ranks[1].wait() == 1
    assert "The stack of worker 2:" in ranks[1].errors


@pytest.mark.parametrize("arenas", [1, 16])
def test_a_crash_inside_malloc_is_named(mortals, arenas):
    """With one arena no thread can allocate, and the handler's own frame is all that gets out."""
    ranks = mortals.job(3, MALLOC_ARENA_MAX=arenas, UNHANG_LAST_WORDS="")
    ranks[1].send("thread corrupt")
    assert ranks[1].wait() == -SIGABRT
    assert_all_follow(without(ranks, 1), f"{LOST}it crashed with SIGABRT")


@pytest.mark.parametrize("attempt", range(3))
def test_two_threads_that_crash_at_once_give_one_true_account(mortals, attempt):
    ranks = mortals.job(2)
    ranks[1].send("two-threads")
    number = -ranks[1].wait()
    death = assert_named(mortals, ranks, number, "it crashed with ")["death"]
    assert (number, death["function"]) in [(SIGSEGV, "read_null"), (SIGILL, "run_garbage")]


def test_a_crash_in_a_forked_child_is_not_its_ranks(mortals):
    ranks = mortals.job(2)
    assert ranks[1].do("child-crashes") == SIGSEGV
    assert_ends_well(ranks)


@pytest.mark.parametrize("how", ["mend", "jump"])
@pytest.mark.parametrize("end", ["well", "_exit 3", "abort"])
def test_words_are_withdrawn_when_the_program_recovers(mortals, how, end):
    ranks = mortals.job(2)
    ranks[1].send(f"install {SIGSEGV:d} {how}", "watch")
    assert ranks[1].do("fault 2000") == 2000
    if end == "well":
        return assert_ends_well(ranks)
    ranks[1].send(end)
    assert_all_follow(ranks[:1], SILENT if end != "abort" else f"{LOST}it crashed with SIGABRT")


def test_a_handler_that_works_once_still_saves_the_program(mortals):
    ranks = mortals.job(2)
    ranks[1].send(f"install {SIGSEGV:d} mend once", "watch")
    assert ranks[1].do("fault 1") == 1
    assert_ends_well(ranks)


def test_a_handler_that_exits_keeps_its_status_and_the_words_count(mortals):
    ranks = mortals.job(2)
    ranks[1].send(f"install {SIGSEGV:d} leave", "watch", "null")
    assert ranks[1].wait() == 100 + SIGSEGV
    assert_all_follow(ranks[:1], LOST + NULL)


@pytest.mark.parametrize("watch", [[], ["watch"]])
@pytest.mark.parametrize("how", ["chain", "chain once", "plain"])
def test_a_handler_that_calls_the_one_before_it_still_survives_sigterm(mortals, watch, how):
    ranks = mortals.job(2)
    ranks[1].send(f"install {SIGTERM:d} {how}", *watch, f"raise {SIGTERM:d}")
    assert (ranks[1].expect("handled"), ranks[1].expect("raise")) == (1, OK)
    assert_ends_well(ranks)


def test_a_handler_that_calls_the_one_before_it_may_still_recover_from_a_fault(mortals):
    ranks = mortals.job(2)
    ranks[1].send(f"install {SIGSEGV:d} chain and jump")
    assert ranks[1].do("fault 1") == 1
    assert_ends_well(ranks)


@pytest.mark.parametrize("how", ["chain", "restore"])
def test_a_handler_that_only_forwards_or_was_taken_away_still_ends_in_a_crash(mortals, how):
    ranks = mortals.job(2)
    ranks[1].send(f"install {SIGSEGV:d} {how}", "watch", "null")
    assert_named(mortals, ranks, SIGSEGV, NULL)


def test_sigterm_ends_a_rank_that_unblocks_it_only_to_wait(mortals):
    ranks = mortals.job(2)
    ranks[1].send(f"suspend {SIGTERM:d}")
    assert_named(mortals, ranks, SIGTERM, "it was ended by SIGTERM from itself")


def test_an_ignored_signal_stays_ignored_and_every_signal_is_given_back(mortals):
    rank = mortals.start()
    rank.send(f"ignore {SIGHUP:d}", f"ignore {SIGFPE:d}", "enter", f"raise {SIGFPE:d}")
    rank.expect("raise")
    taken = lambda: [it for it in (SIGHUP, SIGFPE, SIGTERM, SIGSEGV) if rank.catches(it)]
    assert taken() == [SIGTERM, SIGSEGV]
    assert (rank.do("finish"), taken()) == (OK, [])


def test_a_native_program_finds_sigterm_as_it_left_it_unless_it_asks(mortals):
    (rank,) = mortals.job(1, UNHANG_NAME_SENDERS="")
    assert [rank.catches(it) for it in (SIGTERM, SIGHUP, SIGSEGV)] == [False, False, True]


@pytest.mark.parametrize("off", ["0", " Off "])
def test_last_words_can_be_turned_off(mortals, off):
    ranks = mortals.job(2, UNHANG_LAST_WORDS=off)
    assert not ranks[1].catches(SIGSEGV)
    ranks[1].send("null")
    assert_all_follow(ranks[:1], SILENT)


def test_the_core_is_dumped_as_without_the_guard(mortals):
    if Path("/proc/sys/kernel/core_pattern").read_text().startswith(("|", "/", "@")):
        pytest.skip("this machine would keep the cores outside the test's folder")

    def end_of(*commands):
        rank = mortals.start()
        rank.send("allow-core", *commands, "null")
        ended = os.waitid(os.P_PID, rank.process.pid, os.WEXITED | os.WNOWAIT)
        cores = list(mortals.folder.glob("core*"))
        # The note NT_SIGINFO, and its signal, errno and code.
        notes = [it.read_bytes().partition(b"IGISCORE\0\0\0\0")[2][:12] for it in cores]
        for core in cores:
            core.unlink()
        return ended.si_code, ended.si_status, notes

    stock = end_of()
    if stock[0] != os.CLD_DUMPED:
        pytest.skip("this user may dump no core")
    assert end_of("enter") == stock


def test_the_first_process_of_a_container_still_ignores_sigterm(mortals):
    prefix = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if (tried := run([*prefix, "true"])).returncode:
        pytest.skip(f"this user cannot make a pid namespace: {tried.stderr}")
    (rank,) = mortals.job(1, prefix=prefix)
    (first,) = descendants(rank.process.pid)
    for number in (SIGTERM, SIGABRT):
        os.kill(first, number)
    assert_ends_well([rank])


def test_address_sanitizer_reports_as_ever(mortals, build_mortal):
    mortals.program = build_mortal("-fsanitize=address")
    ranks = mortals.job(2, ASAN_OPTIONS="exitcode=42:detect_leaks=0")
    ranks[1].send("null")
    assert ranks[1].wait() == 42
    assert re.search(r"AddressSanitizer: SEGV (.*\n)+ +#0 \S+ in read_null", ranks[1].errors)
    assert_all_follow(ranks[:1], LOST + NULL)
