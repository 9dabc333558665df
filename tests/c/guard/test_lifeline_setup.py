"""Stale state, bad settings and strangers on the lifeline's port neither fail nor delay a job."""

import contextlib
import random
import signal
import socket
import stat
import struct

import pytest

from ranks import (
    INVALID,
    OK,
    UNAVAILABLE,
    all_do,
    assert_all_follow,
    assert_ends_well,
    tell,
    without,
)
from support import wait_until


def frame(body, version=1):
    return b"UH" + struct.pack("<BI", version, len(body)) + body


def test_what_a_killed_run_left_is_ignored(cluster):
    killed = cluster.job(6, UNHANG_GRACE=30)
    for rank in killed:
        rank.stop()
    for rank in killed:
        rank.close()
    cluster.card_file(1).write_text("not a card")
    assert_ends_well(cluster.job(4))


def test_a_failing_run_does_not_affect_the_next(cluster):
    failing = cluster.job(4, UNHANG_GRACE=30)
    failing[1].do("fail boom")
    assert_ends_well(cluster.job(4))


@pytest.mark.parametrize("variable", ["UNHANG_JOB_ID", "MASTER_PORT", "SLURM_JOB_ID"])
def test_two_jobs_share_a_host_and_a_directory(cluster, variable):
    first, second = (cluster.job(4, UNHANG_GRACE=0, **{variable: name}) for name in (1, 2))
    first[2].send("fail boom", "exit 1")
    assert_all_follow(without(first, 2), "boom")
    assert_ends_well(second)


def test_cards_are_private_and_no_log_has_a_token(cluster):
    ranks = cluster.job(2, UNHANG_GRACE=0, UNHANG_REPORT="report.json")
    assert stat.S_IMODE(cluster.rendezvous.stat().st_mode) == 0o700
    assert stat.S_IMODE(cluster.card_file(0).stat().st_mode) == 0o600
    words = [
        word for rank in (0, 1) for part in ("token", "answer") for word in cluster.card(rank)[part]
    ]
    ranks[1].send("fail boom", "exit 1")
    assert_all_follow(ranks[:1], "boom")
    logs = ranks[0].errors + ranks[1].errors + (cluster.folder / "report.json").read_text()
    assert not [word for word in words if str(word) in logs or f"{word:x}" in logs]


@pytest.mark.parametrize(
    ("claims", "error"),
    [
        ([(0, 3), (1, 3), (1, 3)], "two processes claim to be rank 1"),
        ([(0, 3), (0, 3), (1, 3)], "two processes claim to be rank 0"),
        ([(0, 3), (1, 3), (2, 4)], "disagree on the world size"),
    ],
)
def test_ranks_that_contradict_each_other_are_told_so(cluster, claims, error):
    ranks = [cluster.start(*claim, UNHANG_GRACE=0, UNHANG_JOIN="0.2") for claim in claims]
    for rank in ranks:
        assert rank.do("enter") == OK
    wait_until(lambda: sum(error in rank.errors for rank in ranks) >= 2, "the errors")
    told = [rank for rank in ranks if error in rank.errors]
    assert set(all_do(told, "lifeline 30000")) == {INVALID}
    assert_ends_well(ranks, quietly=False)


def test_an_established_job_keeps_its_lifeline_when_another_claims_a_rank(cluster):
    ranks = cluster.job(4, UNHANG_GRACE=0)
    all_do(ranks, "sleep 1200000")
    intruder = cluster.start(2, 4)
    assert [intruder.do("enter"), intruder.do("lifeline 30000"), intruder.do("fail elsewhere")] == [
        OK,
        INVALID,
        OK,
    ]
    ranks[1].signal(signal.SIGKILL)
    assert_all_follow(without(ranks, 1), "was lost")


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"UNHANG_RENDEZVOUS": " "}, "set UNHANG_RENDEZVOUS"),
        ({"UNHANG_RENDEZVOUS": "/dev/null/below"}, "cannot write to the rendezvous directory"),
        ({"UNHANG_INTERFACE": "nosuch0"}, 'matches "nosuch0" (UNHANG_INTERFACE); this host has'),
        ({"WORLD_SIZE": ""}, "the world size is unknown"),
    ],
)
def test_with_no_lifeline_the_guard_says_why_and_works_locally(cluster, env, why):
    rank = cluster.start(0, 2, **env)
    assert [rank.do("enter"), rank.do("lifeline 30000")] == [OK, UNAVAILABLE]
    rank.send("fail boom", "exit 1")
    assert (rank.wait(), rank.hooks) == (1, ["abort"])
    assert why in rank.errors


def test_the_interface_and_the_ports_can_be_set(cluster):
    ranks = cluster.job(3, UNHANG_INTERFACE="lo", UNHANG_PORTS=" 21000 - 21100 ")
    cards = [cluster.card(rank) for rank in range(3)]
    assert all(
        21000 <= card["port"] <= 21100 and card["addresses"] == ["127.0.0.1"] for card in cards
    )
    assert_ends_well(ranks)


def resident_kib(rank):
    with open(f"/proc/{rank.process.pid}/statm") as sizes:
        return int(sizes.read().split()[1]) * 4


def test_strangers_change_nothing(cluster):
    ranks = [cluster.start(rank, 4, UNHANG_GRACE=0, UNHANG_JOIN=0) for rank in range(4)]
    ranks[0].do("enter")
    wait_until(lambda: list(cluster.rendezvous.glob("*.card")), "the card")
    address = ("127.0.0.1", cluster.card(0)["port"])
    descriptors, memory = ranks[0].do("descriptors"), resident_kib(ranks[0])
    noise = random.Random(0)
    hello_with_a_wrong_token = frame(
        bytes([0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 1, ord("h"), 0, 80, 0, 0])
    )
    greetings = [
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        noise.randbytes(100_000),
        frame(noise.randbytes(64)),
        frame(b"x" * 64)[:20],
        frame(b"\x03", version=9),
        frame(b"\x04"),
        b"UH\x01\xff\xff\xff\xff",
        hello_with_a_wrong_token,
    ]
    with contextlib.ExitStack() as strangers:
        for greeting in greetings * 60:
            stranger = strangers.enter_context(socket.create_connection(address, timeout=30))
            with contextlib.suppress(ConnectionError):
                stranger.sendall(greeting)
        assert stranger.recv(1) == b""
        tell(ranks[1:], "enter")
        assert all_do(ranks, "lifeline 30000") == [OK] * 4
        assert ranks[0].do("descriptors") < descriptors + 80
        assert resident_kib(ranks[0]) < memory + 4096
        assert_ends_well(ranks)
