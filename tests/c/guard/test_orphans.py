"""Adopted children die with the process, not before, and no other process is touched."""

import os
import signal
import time

import pytest

from ranks import INVALID, OK, settle
from support import has_ended, wait_until


@pytest.mark.parametrize("end", [f"raise {signal.SIGKILL:d}", "exit 0", "_exit 3"])
def test_children_die_with_their_rank_and_bystanders_live(cluster, end):
    (rank,) = cluster.job(1)
    pids = []
    for _ in range(2):
        pids.append(rank.do("child"))
        assert [rank.do(f"adopt {pids[-1]}") for _ in range(2)] == [OK, OK]
    # Forked last, it inherits whatever ties the others to the rank.
    bystander = rank.do("child")
    rank.send("finish", "free")
    rank.expect("free")
    time.sleep(0.2)
    assert not any(map(has_ended, pids))
    rank.send(end)
    wait_until(lambda: all(map(has_ended, pids)), "the adopted children to end")
    time.sleep(0.1)
    assert not has_ended(bystander)
    os.kill(bystander, signal.SIGKILL)


def test_only_the_ranks_own_children_are_accepted(cluster):
    (rank,) = cluster.job(1)
    stranger = cluster.start()
    for pid in (stranger.process.pid, rank.process.pid, 0, -stranger.process.pid, 2**40):
        assert rank.do(f"adopt {pid}") == INVALID
    assert "is not a child of this process" in rank.errors


def test_a_child_that_has_ended_costs_no_descriptor(cluster):
    (rank,) = cluster.job(1)
    settle([rank])
    counts = set()
    for _ in range(5):
        pid = rank.do("child")
        assert rank.do(f"adopt {pid}") == OK
        counts.add(rank.do("descriptors"))
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: has_ended(pid), "the child to end")
    assert len(counts) == 1
