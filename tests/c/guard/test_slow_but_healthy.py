"""A healthy job is never harmed, however slow or oddly timed."""

import signal
import socket

import pytest

from ranks import (
    BACKGROUND,
    OK,
    TIMEOUT,
    all_do,
    assert_all_follow,
    assert_ends_well,
    assert_stay_alive,
    enter,
    settle,
    tell,
    wait_for_hold,
    without,
)  # fmt: skip
from support import wait_until

HOST = socket.gethostname()
HAIR_TRIGGER = {"UNHANG_GRACE": 0, "UNHANG_DEADLINE": "0.1", "UNHANG_PROTECT": "0.1"}


def test_an_idle_guard_has_two_threads_and_leaves_nothing(cluster):
    ranks = [cluster.start(rank, 4) for rank in range(4)]
    descriptors = all_do(ranks, "descriptors")
    enter(ranks)
    wait_until(lambda: all_do(ranks, "threads") == [3] * 4, "the set-up to end")
    assert all_do(ranks, "finish") == [OK] * 4
    wait_until(lambda: all_do(ranks, "threads") == [1] * 4, "the threads to go")
    assert all_do(ranks, "descriptors") == descriptors
    assert list(cluster.rendezvous.iterdir()) == []


def test_the_clock_on_clean_waits_for_the_last_rank(cluster):
    limits = {"UNHANG_FINISH_REPORT": 1, "UNHANG_FINISH_TIMEOUT": 1}
    ranks = cluster.job(
        4, lambda rank: {"HOOK_clean": "wait" if rank else ""}, **limits, **HAIR_TRIGGER
    )
    ranks[0].do("protect")
    tell(ranks[1:], "finish")
    assert_stay_alive(ranks, 1.6)
    tell(ranks[1:], "go on", "exit 0")
    assert_ends_well(ranks[:1])
    assert [(rank.wait(), rank.errors) for rank in ranks[1:]] == [(0, "")] * 3


@pytest.mark.parametrize("inner", [[], ["enter 1"]], ids=["the only guard", "an inner guard"])
def test_clean_waits_for_a_save_in_flight_even_past_its_limit(cluster, inner):
    (rank,) = cluster.job(1, **HAIR_TRIGGER)
    rank.send(*inner, f"protect 0 {BACKGROUND}", "finish")
    wait_until(lambda: "still waits for a protected section" in rank.errors, "the note")
    assert_stay_alive([rank], 0.3)
    rank.signal(signal.SIGKILL)
    rank.wait()
    assert rank.hooks == []


@pytest.mark.parametrize("stopped", [0, 1, 6])
def test_a_stopped_rank_is_not_lost(cluster, stopped):
    ranks = cluster.job(7, UNHANG_FAN_OUT=2, UNHANG_UNREACHABLE="0.3", **HAIR_TRIGGER)
    all_do(ranks, "train 2")
    ranks[stopped].stop()
    assert_stay_alive(ranks, 1.5)
    assert_ends_well(without(ranks, stopped))
    ranks[stopped].signal(signal.SIGCONT)
    assert_ends_well([ranks[stopped]])


def test_ranks_reattach_as_others_finish(cluster):
    ranks = cluster.job(9, UNHANG_FAN_OUT=2, UNHANG_GRACE=0)
    for rank in ranks[:4]:
        assert_ends_well([rank])
    ranks[8].send("fail late", "exit 1")
    assert_all_follow(ranks[4:8], "late")


def test_unequal_counts_prove_nothing(cluster):
    ranks = cluster.job(4, **HAIR_TRIGGER)
    ranks[2].send("collectives 30", "train 9")
    ranks[0].send("collectives 10", "train 3")
    ranks[1].send("collectives 100")
    assert_ends_well(ranks[:1])
    assert_ends_well(ranks[1:2])
    ranks[3].send("collectives 50", "waiting 1")
    assert_stay_alive(ranks[2:], 4.2)
    assert_ends_well(ranks[2:])


@pytest.mark.parametrize("late", [0, 1, 6])
def test_a_rank_that_starts_late_joins_beside_training(cluster, late):
    ranks = [
        cluster.start(rank, 7, UNHANG_FAN_OUT=2, UNHANG_JOIN="0.1", UNHANG_GRACE=0)
        for rank in range(7)
    ]
    early = without(ranks, late)
    assert set(all_do(early, "enter") + all_do(early, "train 3")) == {OK}
    assert set(all_do(early, "lifeline 1200")) == {TIMEOUT}
    enter([ranks[late]])
    assert set(all_do(early, "lifeline 30000")) == {OK}
    ranks[late].signal(signal.SIGKILL)
    assert_all_follow(early, f"rank {late} on {HOST} was lost")


def test_a_rank_that_never_joins_is_never_lost(cluster):
    ranks = [cluster.start(rank, 4, UNHANG_JOIN="0.1", **HAIR_TRIGGER) for rank in (0, 1, 3)]
    tell(ranks, "enter", "train 20 10000")
    assert_ends_well(ranks)


def test_a_stall_is_reported_once_with_the_odd_rank_first(cluster):
    ranks = cluster.job(6, UNHANG_FAN_OUT=2, UNHANG_STALL_REPORT=1, **HAIR_TRIGGER)
    tell(without(ranks, 4), "train 9")
    ranks[4].send("train 8", "label load batch")
    wait_until(lambda: "stacks" in ranks[4].errors, "the odd rank's stacks")
    assert_stay_alive(ranks, 2)
    (report,) = [
        line
        for rank in ranks
        for line in rank.errors.splitlines()
        if "no rank has advanced" in line
    ]
    assert report.endswith(
        f'rank 4 on {HOST}: step 8, in "load batch"; ranks 0-3, 5 on {HOST}: step 9'
    )
    assert_ends_well(ranks, quietly=False)


def test_a_stall_is_reported_when_the_root_is_stopped(cluster):
    ranks = cluster.job(3, UNHANG_FAN_OUT=2, UNHANG_STALL_REPORT="0.3")
    all_do(ranks, "collectives 4")
    ranks[0].stop()
    wait_until(lambda: "no answer; ranks 1-2" in ranks[1].errors, "the report")
    assert "4 collectives" in ranks[1].errors


@pytest.mark.parametrize(
    "work", [["train 250 10000"], ["protect 0", "sleep 2500000", "train 1", "unprotect"]]
)
def test_one_busy_rank_is_no_stall(cluster, work):
    ranks = cluster.job(4, UNHANG_STALL_TIMEOUT=1, UNHANG_GRACE=0)
    tell(ranks, "train 1")
    ranks[3].send(*work, "steps")
    ranks[3].expect("steps")
    assert_ends_well(ranks)


def test_there_is_no_stall_before_the_first_step(cluster):
    ranks = cluster.job(2, UNHANG_STALL_TIMEOUT="0.2", **HAIR_TRIGGER)
    assert_stay_alive(ranks, 1)
    assert_ends_well(ranks)


def test_a_section_holds_sigterm_on_every_rank(cluster):
    ranks = cluster.job(4, UNHANG_FAN_OUT=2)
    ranks[3].send(*["protect", "unprotect"] * 40, "protect", "steps")
    ranks[3].expect("steps")
    settle(ranks)
    wait_for_hold(ranks)
    ranks[2].send("sleep 100000", f"raise {signal.SIGTERM:d}")
    ranks[2].expect("raise")
    assert_stay_alive(ranks, 0.3)
    ranks[3].send("unprotect")
    assert ranks[2].wait() == -signal.SIGTERM


def test_a_job_that_was_suspended_has_not_stalled(cluster):
    ranks = cluster.job(3, UNHANG_STALL_TIMEOUT="1.5", UNHANG_GRACE=0)
    tell(ranks, "train 1", "sleep 300000")
    for rank in ranks:
        rank.expect("sleep")
        rank.stop()
    assert_stay_alive(ranks, 2)
    for rank in ranks:
        rank.signal(signal.SIGCONT)
    assert_stay_alive(ranks, 0.3)
    assert_ends_well(ranks)


def test_calls_that_went_stale_in_a_slow_ranks_backlog_are_no_conflict(cluster):
    ranks = [
        cluster.start(rank, 82, UNHANG_FAN_OUT=40, UNHANG_JOIN=0) for rank in (0, 1, *range(41, 81))
    ]
    all_do(ranks[1:2], "enter")
    wait_until(lambda: list(cluster.rendezvous.glob("*-1.card")), "the card")
    ranks[1].stop()
    all_do(without(ranks, 1), "enter")
    assert_stay_alive(ranks, 2.5)
    ranks[1].signal(signal.SIGCONT)
    assert_stay_alive(ranks, 1)
    assert_ends_well(ranks)


def test_a_collective_that_is_only_queued_is_not_missing(cluster):
    """Rank 1 has made more on other groups, and waits for rank 2 in one that rank 0 has entered."""
    ranks = cluster.job(3, lambda rank: {"HOOK_clean": "" if rank else "wait"}, **HAIR_TRIGGER)
    ranks[0].send("collectives 8", "entered 8", "finish")
    ranks[0].expect("clean")
    ranks[1].send("collectives 9", "entered 8", "awaited 8")
    assert_stay_alive(ranks, 5.5)
    ranks[0].send("go on", "exit 0")
    assert_ends_well(ranks[1:])
    assert (ranks[0].wait(), ranks[0].errors) == (0, "")


def test_a_guard_that_another_thread_enters_during_clean_is_a_job_of_its_own(cluster):
    (rank,) = cluster.job(1, HOOK_clean="wait", UNHANG_FINISH_TIMEOUT=1, **HAIR_TRIGGER)
    rank.send("finish", "thread enter 1")
    assert rank.expect("enter") == OK
    rank.send("go on")
    assert rank.expect("finish") == OK
    assert_stay_alive([rank], 1.5)
    assert rank.do("train 3") == OK
    rank.send("finish", "go on", "exit 0")
    assert (rank.wait(), rank.hooks, rank.errors) == (0, ["clean", "clean"], "")


def test_a_guard_inside_a_clean_hook_runs_its_own_clean(cluster):
    (rank,) = cluster.job(1, HOOK_clean="wait")
    rank.send("finish", "enter 1", "finish", "go on", "go on", "exit 0")
    assert (rank.wait(), rank.hooks, rank.errors) == (0, ["clean", "clean"], "")
