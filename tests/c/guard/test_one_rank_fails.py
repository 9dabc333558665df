"""When one rank fails, every rank exits non-zero and names the first cause."""

import json
import os
import re
import signal
import socket

import pytest

from ranks import (
    CANCELLED,
    COLLECTIVE,
    EXIT_FAILED,
    EXIT_FOLLOWED,
    EXIT_STALLED,
    FAILED,
    OK,
    UNHURRIED,
    all_do,
    assert_all_follow,
    assert_ends_well,
    assert_stay_alive,
    enter,
    statuses,
    tell,
    wait_for_hold,
    without,
)  # fmt: skip
from support import ROOT, wait_until

HOST = socket.gethostname()
QUICK = {"UNHANG_GRACE": "0.1"}


def wait_for_notice(ranks):
    wait_until(lambda: all(" stops: " in rank.errors for rank in ranks), "the notice")


@pytest.mark.parametrize("survivors_do", ["block", "train -1 1000"])
@pytest.mark.parametrize("steps", [0, 7])
def test_an_error_reaches_every_rank(cluster, survivors_do, steps):
    ranks = cluster.job(4, **QUICK, **UNHURRIED)
    tell(without(ranks, 2), survivors_do)
    ranks[2].send(f"train {steps}", "fail out of memory", "exit 1")
    cause = f"rank 2 on {HOST} failed at step {steps}: out of memory"
    assert_all_follow(without(ranks, 2), cause)
    assert ranks[2].wait() == EXIT_FAILED
    assert ranks[2].errors == f"unhang: {cause}\nthe traceback\n"
    assert ranks[0].errors == f"unhang: rank 0 stops: {cause}\n"
    assert list(cluster.rendezvous.iterdir()) == []


@pytest.mark.parametrize("victim", [0, 1, 8], ids=["the root", "an inner node", "a leaf"])
@pytest.mark.parametrize(
    "death", [f"raise {signal.SIGKILL:d}", f"raise {signal.SIGSEGV:d}", "_exit 0"]
)
def test_a_rank_that_dies_without_a_word_is_lost(cluster, victim, death):
    ranks = cluster.job(9, UNHANG_FAN_OUT=2, **QUICK)
    ranks[victim].send(death)
    assert_all_follow(without(ranks, victim), f"rank {victim} on {HOST} was lost")


def test_a_forked_child_does_not_keep_a_dead_rank_alive(cluster):
    ranks = cluster.job(4, **QUICK)
    child = ranks[1].do("child")
    ranks[1].signal(signal.SIGKILL)
    try:
        assert_all_follow(without(ranks, 1), f"rank 1 on {HOST} was lost")
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("attempt", range(5))
def test_two_at_once_give_one_cause(cluster, attempt):
    each = lambda rank: {"UNHANG_GRACE": 30} if rank in (3, 6) else QUICK
    ranks = cluster.job(7, each, UNHANG_FAN_OUT=2, **UNHURRIED)
    ranks[3].send("fail left", "exit 1")
    ranks[6].send("fail right", "exit 1")
    assert sorted(statuses(ranks)) == [EXIT_FAILED] + [EXIT_FOLLOWED] * 6
    causes = [re.findall(r"stops: (.*)", rank.errors) for rank in ranks]
    assert len({cause for named in causes for cause in named}) == 1
    assert sum(map(len, causes)) == 6
    assert "left" in ranks[3].errors
    assert "right" in ranks[6].errors


@pytest.mark.parametrize(
    ("then", "cause"),
    [("fail the real error", "the real error"), ("_exit 9", f"rank 3 on {HOST} was lost")],
)
def test_an_engines_error_yields_to_a_better_cause(cluster, then, cause):
    ranks = cluster.job(4, **QUICK)
    ranks[1].send("fail gloo: Connection closed by peer", "exit 1")
    ranks[3].send("sleep 20000", then, "exit 1")
    assert_all_follow(ranks[:3], cause)
    assert "gloo" not in ranks[1].errors


def test_an_engines_error_is_the_cause_when_there_is_no_other(cluster):
    ranks = cluster.job(4, **QUICK)
    ranks[1].send("fail NCCL timeout", "exit 1")
    assert_all_follow(without(ranks, 1), "failed at step 0: NCCL timeout")
    assert ranks[1].wait() == EXIT_FAILED
    assert "the traceback" in ranks[1].errors


@pytest.mark.parametrize("fault", ["fail", "kill"])
def test_a_failure_during_teardown_ends_those_stuck_in_clean(cluster, fault):
    ranks = cluster.job(
        4, lambda rank: {"HOOK_clean": "wait" if fault == "kill" or rank != 2 else "fail"}, **QUICK
    )
    tell(without(ranks, 2), "finish")
    for rank in without(ranks, 2):
        rank.expect("clean")
    ranks[2].send("finish")
    ranks[2].expect("clean")
    if fault == "kill":
        ranks[2].signal(signal.SIGKILL)
    for rank in without(ranks, 2):
        assert (rank.wait(), rank.hooks) == (EXIT_FOLLOWED, ["clean"])
        assert f"stops: rank 2 on {HOST}" in rank.errors


def test_finishing_after_anothers_failure_aborts(cluster):
    ranks = cluster.job(2, UNHANG_GRACE=30)
    ranks[0].send("fail boom")
    wait_for_notice([ranks[1]])
    assert (ranks[1].do("finish"), ranks[1].hooks) == (FAILED, ["abort"])


def test_a_cancelled_wait_carries_the_cause_and_counts_as_noticing(cluster):
    ranks = cluster.job(2, UNHANG_GRACE=1)
    ranks[1].send("consume")
    ranks[1].expect("consuming")
    ranks[0].send("fail boom")
    assert ranks[1].expect("consume") == CANCELLED
    assert f"the wait said: rank 0 on {HOST} failed at step 0: boom" in ranks[1].errors
    assert_stay_alive([ranks[1]], 1.5)


def test_a_stopped_rank_delays_the_others_only_briefly(cluster):
    ranks = cluster.job(4, UNHANG_NOTICE="0.4", **QUICK)
    ranks[3].stop()
    ranks[1].send("fail boom", "exit 1")
    assert statuses(ranks[:3]) == [EXIT_FOLLOWED, EXIT_FAILED, EXIT_FOLLOWED]
    ranks[3].signal(signal.SIGCONT)
    assert_all_follow([ranks[3]], "boom")


@pytest.mark.parametrize("fault", ["fail boom", "_exit 9"])
def test_a_section_holds_every_ranks_exit_across_the_tree(cluster, fault):
    ranks = cluster.job(
        7, UNHANG_FAN_OUT=2, UNHANG_GRACE=0, UNHANG_DEADLINE="0.3", UNHANG_PROTECT="0.1"
    )
    ranks[6].do("protect 60000")
    wait_for_hold(ranks)
    ranks[0].send(fault, "exit 1")
    wait_for_notice(ranks[1:])
    ranks[3].signal(signal.SIGTERM)
    assert_stay_alive(ranks[1:] if fault == "_exit 9" else ranks, 1)
    assert ranks[6].do("step") == OK
    ranks[6].send("unprotect")
    assert 0 not in statuses(ranks)


def test_a_holder_that_answers_late_still_holds_the_exit(cluster):
    holder, failed = cluster.job(2, UNHANG_GRACE=0, UNHANG_DEADLINE="0.1", **UNHURRIED)
    holder.do("protect")
    wait_for_hold([failed])
    holder.stop()
    failed.send("fail boom", "exit 1")
    assert_stay_alive([failed], 0.5)
    holder.signal(signal.SIGCONT)
    holder.send("unprotect")
    assert statuses([holder, failed]) == [EXIT_FOLLOWED, EXIT_FAILED]


@pytest.mark.parametrize(
    "section", ["protect 300", f"protect 0 {COLLECTIVE}"], ids=["past its limit", "collective"]
)
def test_a_section_that_cannot_finish_holds_nothing(cluster, section):
    ranks = cluster.job(4, **QUICK)
    ranks[0].do(section)
    ranks[1].send("fail boom", "exit 1")
    assert_all_follow(without(ranks, 1), "boom")


def test_a_holder_that_dies_holds_nothing(cluster):
    ranks = cluster.job(4, **QUICK)
    ranks[2].do("protect")
    ranks[1].send("fail boom", "exit 1")
    wait_for_notice(without(ranks, 1))
    ranks[2].signal(signal.SIGKILL)
    assert_all_follow(without(ranks, 1, 2), "boom")


def test_the_failed_rank_waits_for_anothers_emergency_save(cluster):
    ranks = cluster.job(4, lambda rank: {"HOOK_save": "wait"} if rank == 0 else {})
    ranks[0].send("train -1 200000")
    ranks[3].send("fail boom", "exit 1")
    ranks[0].expect("save")
    assert_stay_alive(ranks, 1.2)
    ranks[0].send("go on")
    assert_all_follow(ranks[:3], "boom")
    assert ranks[0].hooks == ["save", "abort"]


def test_a_retry_loop_gets_a_new_lifeline(cluster):
    ranks = cluster.job(4, UNHANG_GRACE=30)
    ranks[1].send("fail boom")
    wait_for_notice(without(ranks, 1))
    assert all_do(ranks, "step") == [FAILED] * 4
    tell(ranks, "fail boom", "free")
    enter(ranks)
    assert all_do(ranks, "train 3") == [OK] * 4
    assert_ends_well(ranks, quietly=False)


def test_another_ranks_text_is_printed_as_text(cluster):
    ranks = cluster.job(2, **QUICK)
    ranks[1].send("fail \x1b[2J\rwiped", "exit 1")
    assert_all_follow([ranks[0]], r"\u{1b}[2J\rwiped")
    assert "\x1b" not in ranks[0].errors + ranks[1].errors


def test_reports_for_programs(cluster, tmp_path):
    report = tmp_path / "new folder" / "report.json"
    ranks = cluster.job(
        4,
        lambda rank: {"TORCHELASTIC_ERROR_FILE": tmp_path / f"{rank}.json"},
        UNHANG_REPORT=report,
        **QUICK,
    )
    ranks[2].send("train 7", "fail out of memory", "exit 1")
    statuses(ranks)
    written = json.loads(report.read_text())
    recorded = json.loads((ROOT / "tests/formats/failure-report-1.json").read_text())
    recorded |= {
        "host": HOST,
        "time": written["time"],
        "summary": recorded["summary"].replace("node7", HOST),
    }
    assert {name: written[name] for name in recorded} == recorded
    assert list(report.parent.iterdir()) == [report]
    files = [json.loads((tmp_path / f"{rank}.json").read_text())["message"] for rank in range(4)]
    times = [int(file["extraInfo"]["timestamp"]) for file in files]
    assert times[2] < min(without(times, 2))
    assert {file["message"] for file in files} == {written["summary"]}


@pytest.mark.parametrize(
    "proof", [["waiting 2", "block"], ["fail gloo: Connection closed by peer", "exit 1"]]
)
def test_uneven_input_names_the_rank_and_the_counts(cluster, proof):
    ranks = cluster.job(4, **QUICK)
    ranks[2].send("collectives 17", "train 5", "finish", "exit 0")
    assert ranks[2].wait() == 0
    ranks[1].send("collectives 18", "train 5", *proof)
    cause = f"uneven input: rank 2 on {HOST} finished (step 5, 17 collectives)"
    cause += " while rank 1 (step 5, 18 collectives)"
    assert_all_follow(without(ranks, 1, 2), cause)
    assert ranks[1].wait() != 0


def test_stall_timeout_ends_every_rank(cluster):
    ranks = cluster.job(4, UNHANG_STALL_TIMEOUT=2, **QUICK)
    tell(ranks, "train 3", "block")
    assert statuses(ranks) == [EXIT_STALLED] * 4
    assert all(f"(stall_timeout): ranks 0-3 on {HOST}: step 3" in rank.errors for rank in ranks)


def test_an_inner_guard_does_not_erase_a_failure_that_is_news(cluster):
    ranks = cluster.job(2, UNHANG_GRACE=30)
    ranks[1].send("fail boom", "exit 1")
    wait_for_notice(ranks[:1])
    ranks[0].send("enter 1", "train 1")
    assert_all_follow(ranks[:1], "boom")


def test_a_rank_that_wakes_late_does_not_blame_a_follower(cluster):
    ranks = cluster.job(3, UNHANG_NOTICE="0.4", UNHANG_GRACE=0)
    ranks[2].stop()
    ranks[1].send("fail gloo timed out", "exit 1")
    assert statuses(ranks[:2]) == [EXIT_FOLLOWED, EXIT_FAILED]
    ranks[2].signal(signal.SIGCONT)
    assert_all_follow(ranks[2:], "gloo timed out")


def test_a_holder_that_dies_with_its_parent_holds_nothing(cluster):
    ranks = cluster.job(5, UNHANG_FAN_OUT=2, **QUICK)
    ranks[3].send("protect", "sleep 100000")
    ranks[3].expect("sleep")
    ranks[1].stop()
    for victim in (3, 1):
        ranks[victim].close()
    assert_all_follow(without(ranks, 1, 3), "was lost")
