"""On request, a rank that has not noticed a failure runs its on_failure on another thread."""

import pytest

from ranks import EXIT_FAILED, EXIT_FOLLOWED, assert_stay_alive, statuses, wait_for_words

ELSEWHERE = "rank 0 has not noticed the failure, so its on_failure runs on another thread"
QUICK = {"UNHANG_GRACE": 0.1}


def stuck_beside_a_failure(cluster, **env):
    ranks = cluster.job(2, each=lambda rank: {} if rank else env, **QUICK)
    ranks[0].send("block")
    ranks[1].send("fail out of memory", "exit 1")
    return ranks


@pytest.mark.parametrize("request_", ["SAVE_WHEN_STUCK", "UNHANG_SAVE_WHEN_STUCK"])
def test_it_saves_and_then_follows(cluster, request_):
    ranks = stuck_beside_a_failure(cluster, HOOK_save="ok", **{request_: 1})
    assert statuses(ranks) == [EXIT_FOLLOWED, EXIT_FAILED]
    assert ranks[0].hooks == ["save"]
    assert ranks[0].errors.count(ELSEWHERE) == 1


def test_it_does_not_unless_asked(cluster):
    ranks = stuck_beside_a_failure(cluster, HOOK_save="ok")
    assert statuses(ranks) == [EXIT_FOLLOWED, EXIT_FAILED]
    assert ranks[0].hooks == []


def test_the_save_holds_every_rank(cluster):
    ranks = stuck_beside_a_failure(cluster, HOOK_save="wait", SAVE_WHEN_STUCK=1)
    ranks[0].expect("save")
    assert_stay_alive(ranks, 1)
    ranks[0].send("go on")
    assert statuses(ranks) == [EXIT_FOLLOWED, EXIT_FAILED]


@pytest.mark.parametrize("hook", ["hang", "fail"])
def test_a_save_that_goes_wrong_does_not_keep_the_job(cluster, hook):
    limit = 1 if hook == "hang" else 600
    ranks = stuck_beside_a_failure(cluster, HOOK_save=hook, SAVE_WHEN_STUCK=1, UNHANG_PROTECT=limit)
    assert statuses(ranks) == [EXIT_FOLLOWED, EXIT_FAILED]
    assert ("on_failure failed: the hook broke" in ranks[0].errors) == (hook == "fail")


def test_a_trainer_that_comes_back_waits_for_the_save_which_runs_once(cluster):
    env = {"HOOK_save": "hang", "SAVE_WHEN_STUCK": 1}
    ranks = cluster.job(2, each=lambda rank: {} if rank else env, **QUICK)
    ranks[1].send("fail out of memory", "exit 1")
    wait_for_words(ranks[:1], ELSEWHERE)
    ranks[0].expect("save")
    ranks[0].send("train 1")
    assert_stay_alive(ranks, 1)
    ranks[0].process.kill()
    ranks[0].wait()
    assert ranks[0].hooks == ["save"]
