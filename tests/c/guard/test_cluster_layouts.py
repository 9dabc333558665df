"""Jobs on hosts that are laid out as clusters are, with no setting for the network."""

import signal

import pytest

from asking import Asker, build_command, ranks_in
from hosts import make_hosts
from ranks import OK, all_do, assert_all_follow, assert_ends_well, tell, wait_for_words, without
from support import run_ok

HOSTS, SIZE = 3, 6
LAYOUTS = {
    "IPv4": ("198.51.100.{}/24", "203.0.113.{}/24", "172.17.0.1/16"),
    "IPv6 only": ("2001:db8:1::{}/64", "2001:db8:2::{}/64", "fd00::1/64"),
}


@pytest.fixture(params=LAYOUTS)
def hosts(request):
    """Two networks, and a `docker0` that has the same address everywhere."""
    ethernet, fabric, docker = LAYOUTS[request.param]
    with make_hosts(HOSTS) as hosts:
        hosts.add_dead_end("docker0", docker)
        hosts.add_network("eth0", ethernet)
        hosts.add_network("ib0", fabric)
        for host in hosts.numbers if request.param == "IPv6 only" else ():
            hosts.ip(host, "address delete 127.0.0.1/8 dev lo")
        yield hosts


@pytest.fixture
def place(hosts, tmp_path):
    """Two ranks a host, whose name resolves to loopback, as Debian sets it up."""
    names = tmp_path / "hosts"
    names.write_text("".join(f"127.0.1.1 node{host}\n" for host in hosts.numbers))

    def of_rank(rank):
        # With the same ports everywhere, a call to docker0's address reaches the wrong rank.
        return {"prefix": hosts.as_node(rank // 2, names), "UNHANG_PORTS": "20000-20001"}

    assert run_ok([*of_rank(2)["prefix"], "hostname"]).stdout == "node1\n"
    return of_rank


def test_a_healthy_job_can_be_asked_from_any_host_and_ends_well(hosts, place, cluster):
    ranks = cluster.job(SIZE, place, UNHANG_FAN_OUT=2)
    assert all_do(ranks, "train 3") == [OK] * SIZE
    command = build_command(cluster.program.with_name("libunhang.so.0"))
    ask = Asker(*hosts.on(2)["prefix"], command)
    ask.until(ranks[5].process.pid, lambda it: ranks_in(it, "read_line") == [*range(SIZE)])
    assert_ends_well(ranks)


def test_a_killed_rank_is_named_with_its_host(place, cluster):
    ranks = cluster.job(SIZE, place, UNHANG_GRACE=0, UNHANG_FAN_OUT=2)
    ranks[3].signal(signal.SIGKILL)
    assert_all_follow(without(ranks, 3), "stops: rank 3 on node1 ")


def test_the_lifeline_moves_to_the_network_that_is_left(hosts, place, cluster):
    limits = {"UNHANG_UNREACHABLE": 2, "UNHANG_AGREE": 60}
    ranks = cluster.job(SIZE, place, UNHANG_STOP_SIGNALS="USR1", **limits)
    tell(ranks, "train -1 10000")
    [far_end, *_] = (far for _, far in hosts.connections(2) if far.endswith(":20000"))
    hosts.unplug(2, "eth0" if "198.51.100." in far_end or "db8:1:" in far_end else "ib0")
    ranks[5].signal(signal.SIGUSR1)
    wait_for_words(ranks[:1], "stops at step")
    assert_ends_well(ranks, quietly=False)
