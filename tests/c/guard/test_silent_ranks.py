"""A rank that is stopped hides nothing from the others, and a stranger learns no secret."""

import contextlib
import json
import signal
import socket
from pathlib import Path

import pytest

from ranks import (
    EXIT_FOLLOWED,
    OK,
    all_do,
    assert_all_follow,
    assert_ends_well,
    wait_for_words,
    without,
)
from support import wait_until

SIZE = 8
# Rank 0 has 1 and 2 below it, 1 has 3 and 4, 2 has 5 and 6, and 3 has 7.
DEEP = {"UNHANG_FAN_OUT": 2, "UNHANG_GRACE": 0}


def stop(ranks, *numbers):
    for number in numbers:
        ranks[number].stop()


@pytest.mark.parametrize(
    ("fan_out", "stopped", "culprit"),
    [(32, [0], 5), (2, [0], 7), (2, [1], 6), (2, [1], 7), (2, [0, 1, 2], 4)],
)
def test_a_failure_is_heard_round_stopped_ranks(cluster, fan_out, stopped, culprit):
    ranks = cluster.job(SIZE, UNHANG_GRACE=0, UNHANG_FAN_OUT=fan_out)
    stop(ranks, *stopped)
    ranks[culprit].send("fail boom", "exit 1")
    assert_all_follow(without(ranks, culprit, *stopped), "boom")
    assert not [rank.errors for rank in ranks if "was lost" in rank.errors]
    for number in stopped:
        ranks[number].signal(signal.SIGCONT)
    assert_all_follow([ranks[number] for number in stopped], "boom")


def test_one_stopped_rank_is_gone_round_with_no_rendezvous(cluster):
    ranks = cluster.job(SIZE, **DEEP)
    for number in range(SIZE):
        cluster.card_file(number).unlink()
    stop(ranks, 0)
    ranks[6].send("fail boom", "exit 1")
    assert_all_follow(without(ranks, 0, 6), "boom")


def test_a_save_behind_a_stopped_rank_holds_the_others(cluster):
    ranks = cluster.job(SIZE, **DEEP)
    stop(ranks, 0)
    assert ranks[7].do("protect 60000") == OK
    ranks[6].send("fail boom", "exit 1")
    wait_for_words(without(ranks, 0), "boom")
    # Longer than a rank waits for those that have not heard.
    ranks[7].do("sleep 2000000")
    assert ranks[6].is_alive
    ranks[7].send("unprotect")
    assert ranks[6].wait() == 1
    assert {rank.wait() for rank in without(ranks, 0, 6)} == {EXIT_FOLLOWED}


def test_a_stall_report_has_the_ranks_behind_a_stopped_one(cluster):
    ranks = cluster.job(SIZE, UNHANG_STALL_REPORT=2, **DEEP)
    stop(ranks, 1)
    all_do(without(ranks, 1), "train 3")
    wait_for_words(ranks[:1], "no answer")
    assert "ranks 0, 2-7" in ranks[0].errors
    ranks[1].signal(signal.SIGCONT)
    assert_ends_well(ranks, quietly=False)


def test_whoever_listens_at_a_stale_card_s_port_learns_no_secret(cluster):
    earlier = cluster.start(0, 2, UNHANG_JOIN=0)
    earlier.do("enter")
    wait_until(lambda: list(cluster.rendezvous.glob("*.card")), "the card")
    stale, path = cluster.card(0), cluster.card_file(0)
    earlier.close()
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        stranger.settimeout(30)
        stale |= {"port": stranger.getsockname()[1], "addresses": ["127.0.0.1"]}
        path.write_text(f"unhang-card-1 {json.dumps(stale)}")
        caller = cluster.start(1, 2, UNHANG_JOIN=0)
        caller.do("enter")
        with stranger.accept()[0] as call:
            call.settimeout(30)
            heard = call.recv(4096)
            # A response with a made-up nonce and proof.
            call.sendall(b"UH\x01\x23\0\0\0\x0b\x01\x02" + bytes(32))
            heard += b"".join(iter(lambda: call.recv(4096), b""))
    cards = (stale, cluster.card(1))
    secrets = [word for card in cards for part in ("token", "answer") for word in card[part]]
    assert heard
    assert not [word for word in secrets if varint(word) in heard]
    assert_ends_well([caller])


def varint(number):
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length(), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def is_at_rest(ranks):
    """Whether no thread ran between two looks. On loopback, nothing is then on its way."""

    def look():
        threads = [Path(f"/proc/{rank.process.pid}/task").glob("*/status") for rank in ranks]
        lines = "".join(path.read_text() for paths in threads for path in paths).splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        first = look()
        return first == look() and not any("running" in line for line in first)
    return False


def test_a_leaf_that_is_killed_under_a_stopped_rank_is_lost(cluster):
    ranks = cluster.job(4, UNHANG_GRACE=0)
    wait_until(lambda: is_at_rest(ranks), "the last handshakes")
    stop(ranks, 0)
    ranks[3].signal(signal.SIGKILL)
    assert_all_follow(ranks[1:3], "was lost")
