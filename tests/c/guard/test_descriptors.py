"""The guard never takes, writes to or closes a descriptor that the program counts on."""

import pytest

from ranks import OK, assert_all_follow, assert_ends_well, enter


def test_a_closed_standard_stream_stays_free(cluster):
    ranks = [cluster.start(rank, 2, UNHANG_GRACE=0) for rank in range(2)]
    ranks[0].do("close 2")
    enter(ranks)
    assert [ranks[0].do(command) for command in ("is-open 2", "log-to 2", "protect")] == [0, 2, OK]
    ranks[0].send("unprotect")
    ranks[1].send("fail boom", "exit 1")
    assert ranks[0].wait() == 75
    (line,) = (cluster.folder / "log").read_text().splitlines()
    assert line.startswith("unhang: rank 0 stops: ")


@pytest.mark.parametrize("limit", [1024, 4096])
def test_closing_the_usual_range_costs_no_rank_and_no_child(cluster, limit):
    prefix = ["sh", "-c", f'ulimit -n {limit} && exec "$0"']
    ranks = cluster.job(2, prefix=prefix, UNHANG_GRACE=0)
    assert ranks[0].do(f"adopt {ranks[0].do('child')}") == OK
    assert ranks[0].do("take 999") == 0
    ranks[1].send("fail boom", "exit 1")
    assert_all_follow(ranks[:1], "boom")


def test_a_program_that_takes_them_all_keeps_its_files_and_its_guard(cluster):
    (rank,) = cluster.job(1, UNHANG_STOP_SIGNALS="USR1")
    taken = rank.do("take 2000")
    assert taken > 0
    rank.send("protect", "unprotect", "raise 10", "fork")
    assert [rank.do("step"), rank.do("finish"), rank.do("free")] == [10, OK, OK]
    # One more, as each call leaves its own open.
    assert rank.do("take 2000") == taken + 1
    assert (cluster.folder / "mine").read_bytes() == b""
    rank.send("enter")
    assert_ends_well([rank], quietly=False)
