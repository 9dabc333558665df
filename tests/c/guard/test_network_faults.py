"""Ranks on hosts of their own (network namespaces), and faults in the network between them."""

import signal

import pytest

from asking import Asker, build_command, ranks_in
from hosts import make_hosts
from ranks import OK, all_do, assert_all_follow, assert_ends_well, assert_stay_alive, tell, without
from support import run, wait_until

SIZE = 4


@pytest.fixture
def hosts(request):
    """Each host has a dead-end interface that is listed first, and one on a common bridge."""
    with make_hosts(SIZE) as hosts:
        hosts.add_dead_end("dead0", "192.0.2.{}/24")
        hosts.add_network("eth0", getattr(request, "param", "198.51.100.{}/24"))
        yield hosts


@pytest.mark.parametrize(
    "hosts", ["198.51.100.{}/24", "2001:db8::{}/64"], indirect=True, ids=["IPv4", "IPv6"]
)
def test_ranks_find_the_interface_that_works(hosts, cluster):
    ranks = cluster.job(SIZE, hosts.on, UNHANG_GRACE=0)
    ranks[2].signal(signal.SIGKILL)
    assert_all_follow(without(ranks, 2), "was lost")


def test_status_reaches_other_hosts_round_a_stopped_rank_and_signals_only_its_own(hosts, cluster):
    ranks = cluster.job(SIZE, hosts.on, UNHANG_FAN_OUT=2)
    command = build_command(cluster.program.with_name("libunhang.so.0"))
    ask, pid = Asker(*hosts.on(3)["prefix"], command), ranks[3].process.pid
    assert "in another network namespace" in Asker(command).run("--pid", pid).stderr
    tell(ranks[2:], "spin")
    is_busy = lambda answer: [
        sorted(rank for it in group["threads"] if it["state"] == "running" for rank in it["ranks"])
        for group in answer["groups"]
        if not group["stack"]
    ]
    ask.until(pid, lambda it: ranks_in(it, "read_line") == [0, 1] and is_busy(it) == [[2, 3]])
    ask.until(
        pid, lambda it: ranks_in(it, "main") == [0, 1, 3] and is_busy(it) == [[2]], "--native"
    )
    ranks[1].stop()  # rank 3's only neighbour
    answer = ask.until(pid, lambda it: it["finding"]["ranks"] == [1])
    assert answer["finding"]["summary"] == "rank 1 does not answer"
    assert ranks_in(answer, "read_line") == [0]


def test_a_reset_connection_is_mended(hosts, cluster):
    ranks = cluster.job(SIZE, hosts.on, UNHANG_GRACE=0)
    for host in (0, 2, 0):
        before = wait_until(
            lambda: len(found := hosts.connections(0)) == SIZE - 1 and found, "a whole tree"
        )
        run([*hosts.on(host)["prefix"], "ss", "-K", "state", "established"])
        if hosts.connections(0) == before:
            pytest.skip("this kernel cannot reset a connection on request (ss -K)")
    assert_stay_alive(ranks, 2.5)
    assert [rank.errors for rank in ranks] == [""] * SIZE
    ranks[3].send("fail after the resets", "exit 1")
    assert_all_follow(ranks[:3], "after the resets")


def test_an_outage_while_steps_go_on_kills_nothing(hosts, cluster):
    ranks = cluster.job(
        SIZE, hosts.on, UNHANG_GRACE=0, UNHANG_UNREACHABLE=2, UNHANG_STOP_SIGNALS="USR1"
    )
    tell(ranks, "train -1 10000")
    hosts.unplug(2)
    wait_until(
        lambda: all("has not reached" in ranks[rank].errors for rank in (0, 2)), "the reports"
    )
    assert_stay_alive(ranks, 1)
    hosts.plug(2)
    wait_until(lambda: hosts.connections(2), "the lifeline to mend")
    ranks[2].signal(signal.SIGUSR1)
    wait_until(lambda: "stops at step" in ranks[0].errors, "an agreement over the mended lifeline")
    assert_ends_well(ranks, quietly=False)


def test_a_rank_that_finishes_during_an_outage_is_not_lost(hosts, cluster):
    ranks = cluster.job(SIZE, hosts.on, UNHANG_GRACE=0, UNHANG_UNREACHABLE=2)
    hosts.unplug(2)
    wait_until(
        lambda: all("has not reached" in ranks[rank].errors for rank in (0, 2)), "the reports"
    )
    assert_ends_well([ranks[2]], quietly=False)
    hosts.plug(2)
    wait_until(lambda: "ended while the lifeline was down" in ranks[0].errors, "the finding")
    assert_ends_well(without(ranks, 2), quietly=False)


@pytest.mark.parametrize("vanished", [0, 3])
def test_a_host_that_vanishes_is_named(hosts, cluster, vanished):
    ranks = cluster.job(
        SIZE, hosts.on, UNHANG_GRACE=0, UNHANG_UNREACHABLE=2, UNHANG_REPORT="report.json"
    )
    assert all_do(ranks, "train 3") == [OK] * SIZE
    hosts.unplug(vanished)
    ranks[vanished].signal(signal.SIGKILL)
    assert_all_follow(without(ranks, vanished), "is unreachable")
    assert all(f"stops: rank {vanished} on " in rank.errors for rank in without(ranks, vanished))
    assert '"restart": "may_help"' in (cluster.folder / "report.json").read_text()
