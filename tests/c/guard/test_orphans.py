"""Adopted children die with the process, not before, and no other process is touched."""

import os
import select
import signal

import pytest

from ranks import INVALID, OK


def has_ended(pidfd, within):
    return bool(select.select([pidfd], [], [], within)[0])


@pytest.mark.parametrize("end", [f"raise {signal.SIGKILL:d}", "exit 0", "_exit 3"])
def test_children_die_with_their_rank_and_bystanders_live(cluster, end):
    (rank,) = cluster.job(1)
    pids = []
    for _ in range(2):
        pids.append(rank.do("child"))
        assert [rank.do(f"adopt {pids[-1]}") for _ in range(2)] == [OK, OK]
    # Forked last, it inherits whatever ties the others to the rank.
    *adopted, bystander = map(os.pidfd_open, [*pids, rank.do("child")])
    rank.send("finish", "free")
    rank.expect("free")
    assert not any(has_ended(child, 0.1) for child in adopted)
    rank.send(end)
    assert all(has_ended(child, 30) for child in adopted)
    assert not has_ended(bystander, 0.1)
    signal.pidfd_send_signal(bystander, signal.SIGKILL)
    for pidfd in [*adopted, bystander]:
        os.close(pidfd)


def test_only_the_ranks_own_children_are_accepted(cluster):
    (rank,) = cluster.job(1)
    stranger = cluster.start()
    for pid in (stranger.process.pid, rank.process.pid, 0, -stranger.process.pid, 2**40):
        assert rank.do(f"adopt {pid}") == INVALID
    assert "is not a child of this process" in rank.errors


def test_a_child_that_has_ended_costs_no_descriptor(cluster):
    (rank,) = cluster.job(1)
    counts = set()
    for _ in range(5):
        pid = rank.do("child")
        assert rank.do(f"adopt {pid}") == OK
        counts.add(rank.do("descriptors"))
        child = os.pidfd_open(pid)
        signal.pidfd_send_signal(child, signal.SIGKILL)
        assert has_ended(child, 30)
        os.close(child)
    assert len(counts) == 1
