"""The guard never takes, writes to or closes a descriptor that the program counts on."""

from pathlib import Path

import pytest

from asking import Asker, build_command
from ranks import OK, assert_all_follow, assert_ends_well, enter, settle
from support import EMULATOR, run_ok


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
    settle(ranks)
    assert ranks[0].do("take 999") == 0
    ranks[1].send("fail boom", "exit 1")
    assert_all_follow(ranks[:1], "boom")


@pytest.mark.skipif(bool(EMULATOR), reason="it preloads a library built for this machine")
def test_no_file_is_read_or_written_through_a_number_that_the_program_may_take(cluster):
    """Those are the cards, /proc for a status, and the report. A shared disk can take seconds."""
    witness, source = cluster.folder / "witness.so", Path(__file__).with_name("low_descriptors.c")
    run_ok(["cc", "-shared", "-fPIC", source, "-ldl", "-o", witness])
    ranks = cluster.job(2, LD_PRELOAD=witness, UNHANG_GRACE=0, UNHANG_REPORT="report.json")
    ask = Asker(build_command(cluster.program.with_name("libunhang.so.0")))
    assert ask.json(ranks[0].process.pid)["groups"]
    ranks[1].send("fail boom", "exit 1")
    assert_all_follow(ranks[:1], "boom")
    ranks[1].wait()
    assert "boom" in (cluster.folder / "report.json").read_text()
    lines = [line for rank in ranks for line in rank.errors.splitlines()]
    assert [line for line in lines if "low descriptor" in line] == []


def test_a_program_that_takes_them_all_keeps_its_files_and_its_guard(cluster):
    (rank,) = cluster.job(1, UNHANG_STOP_SIGNALS="USR1")
    settle([rank])
    taken = rank.do("take 2000")
    assert taken > 0
    rank.send("protect", "unprotect", "raise 10", "fork")
    assert [rank.do("step"), rank.do("finish"), rank.do("free")] == [10, OK, OK]
    settle([rank])
    # One more, as each call leaves its own open.
    assert rank.do("take 2000") == taken + 1
    assert (cluster.folder / "mine").read_bytes() == b""
    rank.send("enter")
    assert_ends_well([rank], quietly=False)
