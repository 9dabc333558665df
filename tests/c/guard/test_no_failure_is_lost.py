"""A failure is known before it is described, and reaches ranks that are in their next guard."""

import signal

import pytest

from ranks import (
    EXIT_FOLLOWED,
    OK,
    TIMEOUT,
    all_do,
    assert_all_follow,
    assert_ends_well,
    assert_stay_alive,
    statuses,
    tell,
    wait_for_words,
    without,
)

QUICK = {"UNHANG_GRACE": "0.1"}


def test_the_description_takes_the_place_of_the_name(cluster):
    ranks = cluster.job(2, **QUICK)
    ranks[1].send("name MemoryError", "sleep 500000", "fail MemoryError: no room", "exit 1")
    assert statuses(ranks) == [EXIT_FOLLOWED, 1]
    assert [rank.errors.count("MemoryError") for rank in ranks] == [1, 1]
    assert all("MemoryError: no room" in rank.errors for rank in ranks)


@pytest.mark.parametrize("then", ["block", "exit 0", f"raise {signal.SIGKILL:d}"])
def test_an_error_that_is_never_described_is_still_the_cause(cluster, then):
    ranks = cluster.job(2, UNHANG_DEADLINE=1, **QUICK)
    ranks[1].send("name MemoryError", f"raise {signal.SIGTERM:d}", then)
    assert_all_follow(ranks[:1], "failed at step 0: MemoryError (its message could not be read")
    assert ranks[1].wait() != 0


def go_on_without(cluster, straggler, **env):
    """All other ranks are in their second guard, and wait there for the straggler."""
    ranks = cluster.job(5, UNHANG_FAN_OUT=2, UNHANG_JOIN=0, **QUICK, **env)
    ahead = without(ranks, straggler)
    tell(ahead, "finish", "free", "enter")
    assert [rank.expect("free") or rank.expect("enter") for rank in ahead] == [OK] * 4
    return ranks[straggler], ahead


@pytest.mark.parametrize("straggler", [0, 1, 4])
def test_a_late_failure_reaches_the_next_guard(cluster, straggler):
    late, ahead = go_on_without(cluster, straggler)
    late.send("fail too late", "exit 1")
    for rank in ahead:
        assert rank.wait() == EXIT_FOLLOWED
        assert f"stops: rank {straggler} on " in rank.errors
        assert rank.errors.endswith("too late\n")


@pytest.mark.parametrize("straggler", [0, 4])
def test_so_does_a_late_death(cluster, straggler):
    late, ahead = go_on_without(cluster, straggler)
    late.do("protect")
    late.do("sleep 2500000")
    late.signal(signal.SIGKILL)
    assert statuses(ahead) == [EXIT_FOLLOWED] * 4
    assert all(rank.errors.count("was lost") == 1 for rank in ahead)


@pytest.mark.parametrize("straggler", [0, 4])
def test_it_lapses_when_the_rank_recovers(cluster, straggler):
    late, ahead = go_on_without(cluster, straggler)
    late.do("fail too late")
    wait_for_words(ahead, "will stop unless an earlier guard recovers")
    assert_stay_alive(ahead, 0.5)
    late.send("free", "enter")
    ranks = [late, *ahead]
    assert all_do(ranks, "lifeline 30000") + all_do(ranks, "train 3") == [OK] * 10
    assert_ends_well(ranks, quietly=False)


def test_a_section_in_the_next_guard_holds_the_stragglers_exit(cluster):
    late, ahead = go_on_without(cluster, 0)
    ahead[0].send("protect", "sleep 300000")
    ahead[0].expect("sleep")
    late.send("fail too late", "exit 1")
    wait_for_words(ahead, "too late")
    assert_stay_alive([late, *ahead], 0.8)
    ahead[0].send("unprotect")
    assert 0 not in statuses([late, *ahead])


@pytest.fixture
def apart(cluster, tmp_path):
    each = lambda rank: {"UNHANG_RENDEZVOUS": tmp_path / f"cards{rank}", "UNHANG_JOIN": 0}
    ranks = [cluster.start(rank, 2, **each(rank)) for rank in range(2)]
    assert all_do(ranks, "enter") + all_do(ranks, "lifeline 100") == [OK, OK, TIMEOUT, TIMEOUT]
    return ranks


def test_ranks_with_different_directories_say_so_once_they_train(apart):
    tell(apart, "train 1")
    wait_for_words(apart, "share one rendezvous directory")
    assert "rank 1 still has no lifeline to rank 0" in apart[1].errors
    assert_ends_well(apart, quietly=False)


def test_and_when_one_of_them_fails(apart):
    apart[1].send("fail boom", "exit 1")
    assert apart[1].wait() == 1
    assert "rank 1 cannot tell rank 0" in apart[1].errors
    assert "share one rendezvous directory" in apart[1].errors


@pytest.mark.parametrize(
    "proof", [["awaited 8", "block"], ["fail gloo: Connection reset", "exit 1"]]
)
def test_a_rank_that_has_left_a_group_is_named_before_it_has_finished(cluster, proof):
    short, waiting = cluster.job(2, **QUICK)
    short.send("collectives 7", "entered 7", "leave-group")
    short.expect("leave-group")
    waiting.send("collectives 8", "entered 8", *proof)
    assert_all_follow([short], "uneven input: rank 0 ")
    assert waiting.wait() != 0
    assert "(8 collectives)" in waiting.errors


def test_a_misspelt_variable_is_named_once(cluster):
    (rank,) = cluster.job(1, UNHANG_DEADLNE=5, UNHANG_UNUSED="")
    assert_ends_well([rank], quietly=False)
    assert rank.errors == (
        "unhang: UNHANG_DEADLNE is not a variable of unhang's, and has no effect; "
        "the nearest is UNHANG_DEADLINE\n"
    )
