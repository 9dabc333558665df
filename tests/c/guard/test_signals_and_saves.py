"""No signal, no second `exit` and no quicker rank cuts a save short."""

import signal

import pytest

from ranks import (
    BACKGROUND,
    COLLECTIVE,
    EXIT_FOLLOWED,
    OK,
    SURVIVES_ERRORS,
    UNHURRIED,
    all_do,
    assert_all_follow,
    assert_ends_well,
    assert_stay_alive,
    enter,
    statuses,
    tell,
    wait_for_hold,
    wait_for_words,
)
from support import wait_until

INT, TERM, USR1 = map(int, (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1))
HAIR_TRIGGER = {"UNHANG_GRACE": 0, "UNHANG_DEADLINE": "0.1"}


@pytest.mark.parametrize(
    ("number", "quick_end"),
    [(INT, ["fail interrupted", "exit 1"]), (TERM, ["exit 143"]), (USR1, ["_exit 1"])],
)
def test_after_a_signal_to_all_a_rank_saves_in_its_own_time(cluster, number, quick_end):
    slow, quick = ranks = [cluster.start(rank, 2, **HAIR_TRIGGER) for rank in range(2)]
    slow.do(f"handle {number}")
    enter(ranks)
    quick.send(f"handle {number}", "watch")
    assert all_do(ranks, f"raise {number}") == [OK, OK]
    quick.send(*quick_end)
    assert quick.wait() != 0
    wait_for_words([slow], "may be saving")
    assert_stay_alive([slow], 0.6)
    slow.send("exit 1")
    assert slow.wait() == EXIT_FOLLOWED


def test_that_time_has_the_limit_of_a_section(cluster):
    (rank,) = cluster.job(1, UNHANG_PROTECT="0.5", **HAIR_TRIGGER)
    rank.send(f"handle {INT}", "watch", f"raise {INT}", "fail interrupted", "block")
    assert rank.wait() == 1


def test_the_signal_that_a_launcher_sends_after_a_failure_earns_no_time(cluster):
    stuck, failed = cluster.job(2, UNHANG_GRACE=1)
    stuck.send(f"handle {TERM}", "watch")
    stuck.expect("watch")
    failed.send("fail boom", "exit 1")
    failed.wait()
    stuck.signal(TERM)
    assert_all_follow([stuck], "boom")


def test_a_handler_that_chains_or_never_returns_works_as_before(cluster):
    rank = cluster.start()
    rank.send(f"handle {USR1}", "enter", f"chain {USR1}", "watch", f"raise {USR1}")
    rank.expect("raise")
    assert [word for word, _ in rank.heard[4:]] == ["chained", "handled", "raise"]
    assert rank.do(f"jumps {TERM}") == 2
    assert_ends_well([rank])


def test_a_handler_that_chains_to_itself_through_ours_runs_once(cluster):
    rank = cluster.start()
    rank.send(f"chain {USR1}", "enter", f"chain {USR1}", "watch", f"raise {USR1}")
    rank.expect("raise")
    assert [word for word, _ in rank.heard[4:]] == ["chained", "raise"]


def test_a_second_ctrl_c_gets_through_a_chain_of_handlers(cluster):
    rank = cluster.start()
    rank.send(f"handle {INT}", "enter", f"chain {INT}", "protect", *[f"raise {INT}"] * 2, "steps")
    rank.expect("steps")
    assert [word for word, _ in rank.heard[4:-1]] == ["raise", "chained", "handled", "raise"]


def test_an_ignored_signal_stays_ignored_in_a_section(cluster):
    (rank,) = cluster.job(1)
    assert [rank.do(command) for command in (f"ignore {INT}", "protect")] == [OK, OK]
    assert (rank.catches(TERM), rank.catches(INT)) == (True, False)


def test_a_hold_that_ran_out_does_not_spoil_the_next(cluster):
    (rank,) = cluster.job(1)
    rank.send(f"handle {TERM}", f"protect 100 {BACKGROUND}", f"raise {TERM}")
    rank.expect("handled")
    rank.send("sleep 300000", "protect", f"raise {TERM}", "steps")
    rank.expect("steps")
    assert rank.heard.count(("handled", 1)) == 1


def test_a_signal_in_one_guard_earns_time_in_the_next(cluster):
    (rank,) = cluster.job(1, **HAIR_TRIGGER)
    rank.send(f"handle {TERM}", "watch", f"raise {TERM}", "finish", "free", "enter", "fail boom")
    wait_for_words([rank], "may be saving")
    assert_stay_alive([rank], 0.5)


def test_a_guard_that_is_entered_during_clean_cuts_no_section_of_that(cluster):
    ranks = cluster.job(2, HOOK_clean="wait", UNHANG_JOIN=0)
    ranks[0].send("finish", "protect", f"raise {TERM}", "thread enter 1")
    assert (ranks[0].expect("enter"), ranks[0].do("step")) == (OK, OK)
    ranks[0].send("unprotect")
    assert ranks[0].wait() == -TERM


def test_a_section_of_the_main_thread_holds_the_first_ctrl_c(cluster):
    (rank,) = cluster.job(1)
    assert [rank.do(command) for command in ("protect", f"raise {INT}", "step")] == [OK] * 3
    wait_for_words([rank], "holds Ctrl-C")
    rank.send("unprotect")
    assert rank.wait() == -INT


@pytest.mark.parametrize(
    "script",
    [
        ["protect", f"raise {INT}", f"raise {INT}"],
        ["protect 200", f"raise {INT}"],
        [f"protect 0 {COLLECTIVE}", f"raise {INT}"],
        [f"protect 0 {BACKGROUND}", f"raise {INT}"],
    ],
    ids=["a second one", "past the limit", "collective", "in the background"],
)
def test_ctrl_c_gets_through_otherwise(cluster, script):
    (rank,) = cluster.job(1)
    rank.send(*script, "block")
    assert rank.wait() == -INT


def test_a_short_section_after_a_long_one_holds_sigterm_only_for_its_own_limit(cluster):
    saver, peer = cluster.job(2)
    saver.do("protect")
    wait_for_hold([peer])
    saver.do("unprotect")
    wait_until(lambda: not peer.catches(TERM), "its end")
    saver.do("protect 300")
    wait_for_hold([peer])
    peer.signal(TERM)
    assert peer.wait() == -TERM


@pytest.mark.parametrize(("status", "threads"), [(1, 2), (1, 100), (0, 2)])
def test_no_thread_that_calls_exit_cuts_a_section(cluster, status, threads):
    (rank,) = cluster.job(1)
    rank.send(f"protect 0 {BACKGROUND}", f"thread exit {status}", "sleep 400000")
    rank.send(*[f"thread exit {status}"] * (threads - 1), "sleep 400000", "steps")
    rank.expect("steps")
    rank.send("unprotect")
    assert rank.wait() == status


def test_a_second_exit_waits_for_the_emergency_save(cluster):
    (rank,) = cluster.job(1, HOOK_save="wait")
    rank.send("exit 1")
    rank.expect("save")
    rank.send("thread exit 1", "sleep 400000")
    rank.expect("sleep")
    rank.send("go on")
    assert rank.wait() == 1


def test_a_save_that_needs_only_the_others_threads_outlasts_an_error_but_not_a_loss(cluster):
    ranks = cluster.job(3, **HAIR_TRIGGER, **UNHURRIED)
    ranks[0].do(f"protect 0 {COLLECTIVE | BACKGROUND | SURVIVES_ERRORS}")
    wait_for_hold(ranks[1:])
    ranks[1].send("fail boom", "exit 1")
    wait_for_words(ranks, "boom")
    assert_stay_alive(ranks, 0.6)
    ranks[2].signal(signal.SIGKILL)
    assert 0 not in statuses(ranks)


def test_a_stuck_ranks_dump_is_written_before_any_rank_exits(cluster):
    each = lambda rank: {} if rank else {"HOOK_dump": 1}
    stuck, failed = cluster.job(2, each, UNHANG_GRACE=0, **UNHURRIED)
    stuck.send("block")
    failed.send("fail boom", "exit 1")
    assert failed.wait() == 1
    stuck.signal(signal.SIGKILL)
    assert stuck.expect("dumped") == 1


def test_a_stuck_job_says_why_it_does_not_reach_its_stop(cluster):
    ranks = cluster.job(2, UNHANG_STOP_SIGNALS="TERM", UNHANG_AGREE=1)
    ranks[1].do("label load batch")
    ranks[1].signal(TERM)
    wait_for_words(ranks[:1], "the job is to stop at step 1, but no rank has advanced")
    assert '"load batch"' in ranks[0].errors
    tell(ranks, "train -1")
    assert_ends_well(ranks, quietly=False)


def test_many_open_sections_cost_no_more_each(cluster):
    """If each looked at all the others, this would outlast the rank's patience."""
    (rank,) = cluster.job(1)
    assert rank.do("sections 30000") == 0
