"""The native `unhang status` command, on real C ranks."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from asking import (
    JOB_REQUEST,
    REQUEST,
    Asker,
    build_command,
    connect,
    ranks_in,
    read_to_end,
    socket_name,
)
from ranks import TIMEOUT, Cluster, all_do, assert_ends_well, enter, settle, tell, without
from support import kill_tree, run, run_ok, wait_until

HOST = socket.gethostname()
PATIENT = {"UNHANG_GRACE": 60, "UNHANG_DEADLINE": 60}


@pytest.fixture(scope="session")
def command(rank_program):
    return build_command(rank_program.with_name("libunhang.so.0"))


@pytest.fixture
def ask(command):
    return Asker(command)


@pytest.fixture
def stranger(command):
    """A cluster and a command of a user who has no other process, and the words to become them."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("becoming another user needs root and setpriv")
    user = 200_000 + os.getpid()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(command.parent, name, dirs_exist_ok=True))
        os.chown(folder, user, user)
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        become += ["env", f"LD_LIBRARY_PATH={folder}"]
        cluster = Cluster(folder / "rank", folder)
        yield cluster, Asker(*become, folder / "unhang"), become
        cluster.close()


def pid(rank):
    return rank.process.pid


def finding(answer):
    return answer["finding"]["kind"], answer["finding"]["ranks"]


def test_the_odd_rank_comes_first_in_each_form_and_names_stay_text(cluster, ask, tmp_path):
    label = '<script>&"\x1b[2J\u202eé'
    ranks = cluster.job(6, UNHANG_FAN_OUT=2)
    all_do(without(ranks, 4), "train 9")
    ranks[4].send("train 8", f"label {label}", "block")
    is_settled = lambda it: ranks_in(it, "block") == [4] and len(it["groups"]) == 2
    answer = ask.until(pid(ranks[5]), is_settled)
    assert (answer["version"], answer["world_size"], answer["program"]) == (1, 6, "rank")
    assert finding(answer) == ("unknown", [])
    assert [group["ranks"] for group in answer["groups"]] == [[4], [0, 1, 2, 3, 5]]
    assert answer["groups"][1]["threads"][0]["sleeps_in"] == {"call": "read", "file": "a pipe"}
    places = [(it["ranks"], it["step"], it["label"]) for it in answer["progress"]]
    assert sorted(places) == [([0, 1, 2, 3, 5], 9, ""), ([4], 8, label)]

    text = ask.text_with(
        pid(ranks[0]),
        r"(?s) > block > pause.*\nranks 0-3, 5 .*read_line",
        "--svg",
        tmp_path / "job.svg",
    )
    job, verdict, _, odd, *rest = text.splitlines()
    assert job.startswith(f"rank, 6 ranks on {HOST}, step 9: ")
    assert verdict.endswith("look first at rank 4")
    assert odd.startswith("rank 4 ") and " > block > pause" in odd
    assert "in read() of a pipe" in rest[-1] and "libc" not in text
    escaped = r'step 8, in "<script>&"\u{1b}[2J\u{202e}é"'
    assert escaped in text
    ask.text_with(pid(ranks[0]), "libc.so", "--full")
    assert not {"\x1b", "\u202e"} & set(text + ask.text(pid(ranks[0]), "--json"))
    picture = ElementTree.parse(tmp_path / "job.svg").getroot()
    tags = {element.tag.partition("}")[2] for element in picture.iter()}
    assert tags == {"svg", "g", "rect", "text", "title"}
    lines = [element.text.strip() for element in picture.iterfind(".//{*}text")]
    assert escaped in " ".join(lines)


def test_a_job_is_healthy_only_while_it_advances(cluster, ask):
    ranks = cluster.job(3)
    before = ask.text(pid(ranks[0]))
    assert ": no step in " in before and "no rank was seen to advance" in before
    tell(ranks[1:], "train -1 1000")
    partly = ask.until(pid(ranks[0]), lambda it: "only ranks 1-2" in it["finding"]["summary"])
    assert finding(partly) == ("unknown", [])
    ranks[0].send("train -1 1000")
    ask.until(pid(ranks[0]), lambda it: finding(it) == ("healthy", []))


def test_a_count_of_collectives_that_was_only_read_late_is_no_advance(cluster, ask):
    (rank,) = cluster.job(1)
    rank.do("train 1")
    for count in (5, 6):
        rank.do(f"collectives {count}")
        assert finding(ask.json(pid(rank))) == ("unknown", [])


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_stopped_rank_is_named_and_hides_no_other(cluster, ask, stopped):
    ranks = cluster.job(7, UNHANG_FAN_OUT=2)
    ranks[stopped].stop()
    answer = ask.json(pid(ranks[stopped]))
    assert finding(answer) == ("silent", [stopped])
    assert f"process {pid(ranks[stopped])} is stopped" in answer["finding"]["summary"]
    assert ranks_in(answer, "read_line") == without(range(7), stopped)
    ranks[stopped].signal(signal.SIGCONT)
    assert_ends_well(ranks)


def test_a_lone_process_that_is_stopped_gets_an_answer_too(cluster, ask):
    (rank,) = cluster.job(1)
    rank.stop()
    assert f"rank 0 does not answer: process {pid(rank)} is stopped" in ask.text(pid(rank))


def test_a_rank_that_has_not_started_is_named(cluster, ask):
    ranks = [cluster.start(rank, 3, UNHANG_JOIN="0.1") for rank in (0, 2)]
    all_do(ranks, "enter")
    answer = ask.until(pid(ranks[1]), lambda it: ranks_in(it, "read_line") == [0, 2])
    assert finding(answer) == ("starting", [1])


def test_ranks_with_no_lifeline_are_asked_one_by_one(cluster, ask):
    ranks = [cluster.start(rank, 3, UNHANG_RENDEZVOUS="") for rank in (0, 2)]
    all_do(ranks, "enter")
    answer = ask.until(pid(ranks[0]), lambda it: ranks_in(it, "read_line") == [0, 2])
    assert [(it["kind"], it["ranks"]) for it in answer["unanswered"]] == [("out_of_reach", [1])]


def test_a_rank_that_hangs_in_teardown_is_named(cluster, ask):
    ranks = cluster.job(3, each=lambda rank: {"HOOK_clean": "hang"} if rank == 1 else {})
    ranks[1].send("finish")
    # One at a time, as word of rank 2's end is lost if the root leaves at the same moment.
    assert_ends_well([ranks[2]])
    ask.until(pid(ranks[1]), lambda it: [gone["kind"] for gone in it["unanswered"]] == ["finished"])
    assert_ends_well([ranks[0]])
    answer = ask.until(pid(ranks[1]), lambda it: finding(it) == ("exiting", [1]))
    assert ranks_in(answer, "clean") == [1]
    assert [(it["kind"], it["ranks"]) for it in answer["unanswered"]] == [("finished", [0, 2])]


def test_a_job_that_has_failed_says_so(cluster, ask):
    ranks = cluster.job(3, **PATIENT)
    ranks[2].do("fail the disk is full")
    answer = ask.until(pid(ranks[0]), lambda it: ranks_in(it, "read_line") == [0, 1, 2])
    assert finding(answer) == ("failed", [2])
    assert answer["finding"]["summary"].endswith("the disk is full")


def test_several_jobs_are_listed_and_only_this_users_count(cluster, ask, stranger):
    theirs, their_ask, become = stranger
    ours = cluster.job(2)
    nothing = their_ask.run()
    assert (nothing.returncode, nothing.stdout) == (1, "")
    assert "no job of this user's has an open guard" in nothing.stderr

    def job(name, size):
        place = {"UNHANG_RENDEZVOUS": theirs.folder / name}
        ranks = [theirs.start(rank, size, become, **place) for rank in range(size)]
        enter(ranks)
        return ranks

    first = job("first", 3)
    assert json.loads(their_ask.run("--json").stdout)["world_size"] == 3
    second, alone = job("second", 3), job("alone", 1)
    several = their_ask.run()
    assert several.returncode == 1 and "there are 3 jobs" in several.stderr
    assert all(f"--pid {pid(ranks[0])} " in several.stderr for ranks in (first, second, alone))
    all_do(second, "label second")
    for asker in (their_ask, ask):
        (progress,) = asker.json(pid(second[2]))["progress"]
        assert (progress["label"], progress["ranks"]) == ("second", [0, 1, 2])

    refused = their_ask.run("--pid", pid(ours[0]))
    assert refused.returncode == 1 and "only that user and root may ask" in refused.stderr


def test_another_user_gets_no_byte_from_the_socket(cluster, stranger):
    (rank,) = cluster.job(1)
    client = f"""if True:
        import os, socket, sys
        os.setuid(int(sys.argv[1]))
        client = socket.socket(socket.AF_UNIX)
        client.connect({socket_name(pid(rank))!r})
        try:
            client.send({REQUEST!r})
            print(len(client.recv(100)))
        except ConnectionError:
            print(0)"""
    received = lambda user: int(run_ok([sys.executable, "-c", client, user]).stdout)
    assert received(0) > 0
    assert received(stranger[0].folder.stat().st_uid) == 0


def test_a_socket_that_names_another_user_than_its_own_is_not_asked(stranger):
    theirs, their_ask, _ = stranger
    with socket.socket(socket.AF_UNIX) as mock:
        mock.bind(f"\0unhang/1/{theirs.folder.stat().st_uid}/{os.getpid()}/0/1/0/0/0")
        mock.listen()
        assert "no job of this user's" in their_ask.run().stderr
        assert read_to_end(mock.accept()[0]) == b""


def test_clients_that_misbehave_keep_nobody_else_out(cluster, ask):
    ranks = cluster.job(2)
    settle(ranks)
    before = [ranks[0].do("threads"), ranks[0].do("descriptors")]
    clients = [connect(pid(ranks[0])) for _ in range(100)]
    for client in clients[:20]:
        client.send(REQUEST)
    for number, client in enumerate(clients[20:30]):
        client.send(b"unhang\xff" * 100 * number + b"\xff")
    assert ranks_in(ask.json(pid(ranks[0])), "main") == [0, 1]
    assert [read_to_end(client) for client in clients[20:30]] == [b""] * 10
    assert ranks[0].do("descriptors") < before[1] + 40
    for client in clients:
        client.close()
    is_as_before = lambda: [ranks[0].do("threads"), ranks[0].do("descriptors")] <= before
    wait_until(is_as_before, "the clients' descriptors to close")
    assert_ends_well(ranks)


def test_the_socket_lasts_as_long_as_the_guard_and_no_child_keeps_it(cluster, ask):
    rank = cluster.start()
    is_refused = lambda: "is not a rank with an open guard" in ask.run("--pid", pid(rank)).stderr
    assert is_refused()
    rank.do("enter")
    rank.do("child")
    name = socket_name(pid(rank))
    assert ask.json(pid(rank))["world_size"] == 1
    rank.do("finish")
    assert is_refused()
    assert name[1:] not in Path("/proc/net/unix").read_text(errors="replace")


def test_a_guard_with_no_socket_is_told_from_a_process_with_no_guard(ask):
    source = "import ctypes; ctypes.CDLL(None).prctl(15, b'unhang-guard'); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", source], **pipes) as mock:
        mock.stdout.readline()
        result = ask.run("--pid", mock.pid)
        kill_tree(mock)
    assert result.returncode == 1 and "older release" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["status", "--pid", "2147483647"], 1, "there is no process 2147483647"),
        (["status", "--pid", "0"], 2, '--pid is "0"'),
        (["status", "--pid=-1"], 2, '--pid is "-1"'),
        (["status", "--svg"], 2, "missing argument"),
        (["status", "--jsn"], 2, "--jsn"),
        (["doctor", "now"], 2, "now"),
        (["run", "train.py"], 2, "cannot find"),
        ([], 2, "a command is missing"),
    ],
)
def test_a_wrong_argument_is_named(command, arguments, status, message):
    result = run([command, *arguments])
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_picture_that_cannot_be_written_is_an_error_beside_the_answer(cluster, ask, tmp_path):
    (rank,) = cluster.job(1)
    result = ask.run("--pid", pid(rank), "--svg", tmp_path / "missing" / "job.svg")
    assert result.returncode == 1 and "cannot write" in result.stderr
    assert "read_line" in result.stdout


def test_the_native_doctor_needs_no_python(command):
    variables = {"PMI_RANK": 1, "PMI_SIZE": 2, "UNHANG_SECRET": "hush", "PATH": "/nowhere"}
    lines = run_ok([command, "doctor"], env=variables).stdout.splitlines()
    found = dict(line.split(maxsplit=1) for line in lines)
    assert found["library"] == str(command.with_name("libunhang.so.0"))
    assert found["rank"] == "1 of 2, local rank unknown, from PMI_RANK, PMI_SIZE"
    assert found["variables"] == "UNHANG_SECRET=(not shown)"
    assert found["CUDA"].startswith(("no driver", "driver for CUDA"))


def test_the_stall_report_is_the_status_in_one_log(cluster):
    ranks = cluster.job(4, UNHANG_STALL_REPORT="1")
    ranks[3].send("step", "block")
    tell(without(ranks, 3), "step")
    (log,) = wait_until(lambda: [it for it in ranks if "4 ranks on" in it.errors], "the report")
    wait_until(lambda: "stacks, exiting=0" in ranks[0].errors, "the print_stacks hook")
    assert log.errors.startswith("unhang: no rank has advanced for ")
    assert " > block > pause" in log.errors and "look first at rank 3" in log.errors
    assert [it for it in ranks if "read_line" in it.errors] == [log]


@pytest.mark.parametrize("other", ["another", ""])
def test_a_card_opens_nothing_without_the_secret(cluster, other):
    secrets = ["hush", "hush", other]
    start = lambda rank: cluster.start(rank, 3, UNHANG_SECRET=secrets[rank], UNHANG_JOIN="0.1")
    ranks = [start(rank) for rank in range(3)]
    all_do(ranks, "enter")

    def labels_seen_by(rank):
        client = connect(pid(rank))
        client.send(JOB_REQUEST)
        return set(re.findall(rb"label-(\d)", read_to_end(client)))

    for number, rank in enumerate(ranks):
        rank.do(f"label label-{number}")
    assert ranks[2].do("lifeline 1500") == TIMEOUT
    assert ranks[0].do("lifeline 500") == TIMEOUT
    assert labels_seen_by(ranks[2]) == {b"2"}
    wait_until(lambda: labels_seen_by(ranks[0]) == {b"0", b"1"}, "ranks 0 and 1 to meet")
    assert "hush" not in cluster.card_file(0).read_text()
