"""The guard names a stuck job's culprit by itself, and ends the job only on a proof."""

import json

from ranks import (
    EXIT_STALLED,
    OK,
    UNHURRIED,
    all_do,
    assert_ends_well,
    assert_stay_alive,
    statuses,
    tell,
    wait_for_words,
    without,
)

BARRIER, ALL_REDUCE, RETURN = "call 3", "call 5", "call -1"
QUICK = {"UNHANG_GRACE": "0.1", "UNHANG_DEADLOCK": 1}


def mismatched(cluster, **env):
    ranks = cluster.job(3, **QUICK | env)
    assert [*all_do(ranks[:2], ALL_REDUCE), ranks[2].do(BARRIER)] == [OK] * 3
    return ranks


def test_a_proven_mismatch_is_the_cause_on_every_rank(cluster):
    ranks = mismatched(cluster, UNHANG_REPORT="report.json")
    assert statuses(ranks) == [EXIT_STALLED] * 3
    cause = "stops: mismatch: collective 1 of group world differs: rank 2 called barrier"
    assert all(cause in rank.errors for rank in ranks)
    report = json.loads((cluster.folder / "report.json").read_text())
    assert (report["kind"], report["rank"]) == ("mismatch", 2)


def test_it_is_only_reported_where_the_user_says_so(cluster):
    ranks = mismatched(cluster, UNHANG_DEADLOCK="forever", UNHANG_STALL_REPORT="0.5")
    wait_for_words(without(ranks, 1), "rank 2 called barrier")
    assert_stay_alive(ranks, 2)
    assert [rank.errors.count("rank 2 called barrier") for rank in ranks] == [1, 0, 1]


def test_an_absent_rank_is_named_with_its_line_and_so_is_its_return(cluster):
    """With no setting but the one that would end a deadlock, and before the first step."""
    ranks = cluster.job(3, **QUICK)
    all_do(ranks[:2], ALL_REDUCE)
    assert_stay_alive(ranks, 20)
    assert [rank.errors for rank in ranks] == [""] * 3
    wait_for_words(without(ranks, 1), "ranks 0-1 wait in all_reduce 1 for rank 2, at ")
    assert "read_line" in ranks[2].errors
    ranks[2].do(ALL_REDUCE)
    tell(ranks, RETURN, "train 1")
    wait_for_words(without(ranks, 1), "the job moves again")
    assert_ends_well(ranks, quietly=False)
    assert ranks[1].errors == ""


def test_the_finding_replaces_an_engines_timeout(cluster):
    ranks = cluster.job(3, UNHANG_STALL_REPORT="0.5", **QUICK, **UNHURRIED)
    all_do(ranks[:2], ALL_REDUCE)
    wait_for_words(ranks[:1], "for rank 2")
    ranks[1].send("fail NCCL timeout", "exit 1")
    assert statuses(ranks) == [EXIT_STALLED] * 3
    for rank in ranks:
        # If the finding comes late, it is printed as a correction.
        assert ": ranks 0-1 wait in all_reduce 1 for rank 2" in rank.last_cause
        assert "the engine then gave up on rank 1: NCCL timeout" in rank.last_cause


def test_and_it_leads_the_stall_timeout(cluster):
    ranks = cluster.job(2, UNHANG_STALL_TIMEOUT=1, **QUICK)
    ranks[0].do(ALL_REDUCE)
    assert statuses(ranks) == [EXIT_STALLED] * 2
    assert "stops: rank 0 waits in all_reduce 1 for rank 1" in ranks[1].errors


def test_nothing_is_said_early_while_a_section_is_open(cluster):
    ranks = cluster.job(2, **QUICK)
    ranks[1].send("protect", BARRIER)
    ranks[1].expect("call")
    ranks[0].do(ALL_REDUCE)
    assert_stay_alive(ranks, 3)
    assert [rank.errors for rank in ranks] == ["", ""]
