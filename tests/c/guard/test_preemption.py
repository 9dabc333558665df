"""A signal to any rank stops all ranks at one step, or none."""

import signal

import pytest

from ranks import FAILED, OK, STOP, all_do, assert_ends_well, tell, without
from support import wait_until

SIGNALS = {"UNHANG_STOP_SIGNALS": "sigterm, USR1"}


@pytest.mark.parametrize("signalled", [[0], [6], [1, 3, 5]], ids=str)
def test_ranks_at_different_steps_stop_at_one(cluster, signalled):
    ranks = cluster.job(7, UNHANG_FAN_OUT=2, **SIGNALS)
    for number, rank in enumerate(ranks):
        rank.do(f"train {10 + number}")
    for number in signalled:
        ranks[number].signal(signal.SIGTERM)
    wait_until(lambda: "stops at step 17" in ranks[0].errors, "the agreement")
    assert all_do(ranks, "train -1") == [STOP] * 7
    assert all_do(ranks, "steps") == [17] * 7
    assert_ends_well(ranks, quietly=False)


@pytest.mark.parametrize("attempt", range(5))
def test_ranks_that_step_flat_out_stop_at_one(cluster, attempt):
    ranks = cluster.job(5, UNHANG_FAN_OUT=2, **SIGNALS)
    tell(ranks, "train 1", "train -1")
    for rank in ranks:
        rank.expect("train")
    ranks[attempt].signal(signal.SIGUSR1)
    assert [rank.expect("train") for rank in ranks] == [STOP] * 5
    assert len(set(all_do(ranks, "steps"))) == 1


def test_the_programs_handler_still_runs_and_is_put_back(cluster):
    rank = cluster.start(**SIGNALS)
    rank.send(f"handle {signal.SIGUSR1:d}", "enter", f"raise {signal.SIGUSR1:d}")
    rank.expect("handled")
    assert [rank.do(command) for command in ("step", "finish")] == [STOP, OK]
    assert rank.do(f"handle {signal.SIGUSR1:d}") == 1
    rank.signal(signal.SIGTERM)
    assert rank.wait() == -signal.SIGTERM


def test_with_no_agreement_no_rank_stops_until_the_next_signal(cluster):
    ranks = cluster.job(4, UNHANG_AGREE="1.5", **SIGNALS)
    ranks[3].stop()
    assert [ranks[1].do(f"raise {signal.SIGTERM:d}"), ranks[1].do("train 3")] == [OK, OK]
    wait_until(lambda: "no rank stops: rank 3 did not answer" in ranks[1].errors, "the reason")
    ranks[3].signal(signal.SIGCONT)
    assert all_do(without(ranks, 1), "train 3") == [OK] * 3
    ranks[1].signal(signal.SIGTERM)
    wait_until(lambda: "stops at step 4" in ranks[0].errors, "the agreement")
    assert all_do(ranks, "step") == [STOP] * 4


def test_with_no_lifeline_no_rank_stops(cluster):
    rank = cluster.start(1, 2, UNHANG_RENDEZVOUS="", **SIGNALS)
    assert [rank.do(command) for command in ("enter", f"raise {signal.SIGTERM:d}", "train 3")] == [
        OK
    ] * 3
    wait_until(lambda: "no rank stops: there is no lifeline" in rank.errors, "the reason")


def test_a_known_failure_outranks_a_stop(cluster):
    ranks = cluster.job(2, UNHANG_GRACE=30, **SIGNALS)
    ranks[0].signal(signal.SIGTERM)
    wait_until(lambda: "stops at step" in ranks[0].errors, "the agreement")
    ranks[0].do("fail boom")
    assert ranks[1].do("step") == FAILED


def test_a_verdict_that_would_come_too_late_is_not_given(cluster):
    ranks = cluster.job(4, UNHANG_AGREE="0.2", **SIGNALS)
    ranks[0].stop()
    tell(ranks[1:], f"raise {signal.SIGTERM:d}")
    assert all_do(ranks[1:], "train 3") == [OK] * 3
    ranks[0].signal(signal.SIGCONT)
    ranks[0].do("sleep 200000")
    assert all_do(ranks, "train 3") == [OK] * 4


def test_an_inner_guard_keeps_an_agreed_stop(cluster):
    (rank,) = cluster.job(1, **SIGNALS)
    rank.send(f"raise {signal.SIGTERM:d}", "enter 1")
    assert rank.do("step") == STOP
