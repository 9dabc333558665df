"""The two ends of a script under `unhang run`, with no torch: who stays, and who is reported."""

import contextlib
import re
import signal
import socket
import sys

import pytest

from asking import Asker, ranks_in
from python_job import FOLLOWED, UNHANG_RUN, Job, free_port, run_alone
from support import wait_until

ASK = Asker(sys.executable, "-m", "unhang")


def as_rank_1(port):
    place = {"RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return place | {"UNHANG_STARTUP_NOTICE": 600}


def wait_for_words(job, words, index=0):
    return wait_until(lambda: re.search(words, job.ended(index).err), repr(words), 60)


@pytest.mark.parametrize(
    "source", ["", "import argparse; argparse.ArgumentParser().parse_args(['-h'])"]
)
def test_a_script_that_makes_no_group_calls_nobody(tmp_path, source):
    with socket.create_server(("127.0.0.1", 0)) as master:
        ended = run_alone(
            tmp_path, source, command=UNHANG_RUN, **as_rank_1(master.getsockname()[1])
        )
        assert (ended.status, ended.err) == (0, "")
        master.setblocking(False)
        with pytest.raises(BlockingIOError):
            master.accept()


def test_a_script_that_could_make_no_group_fails_as_it_does_with_no_master(tmp_path):
    env = as_rank_1(free_port())
    with_master = run_alone(tmp_path, "1 / 0", command=UNHANG_RUN, **env)
    assert with_master == run_alone(tmp_path, "1 / 0", command=UNHANG_RUN, RANK=1, WORLD_SIZE=2)


def test_a_helper_with_its_ranks_variables_does_not_speak_for_the_rank(tmp_path):
    source = """
        import subprocess
        if "helper" in sys.argv:
            import no_such_package
        print(subprocess.run([sys.executable, __file__, "helper"]).returncode)
    """
    assert run_alone(tmp_path, source, command=UNHANG_RUN, **as_rank_1(free_port()))[:2] == (
        0,
        "1\n",
    )


def test_a_signal_ends_the_stay_of_a_failed_rank(tmp_path):
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import no_such_package
    """
    with Job(tmp_path, source) as job:
        for _ in range(2):
            job.start(*UNHANG_RUN, **as_rank_1(free_port()), UNHANG_DEADLINE=2)
        for index, number in enumerate([signal.SIGTERM, signal.SIGINT]):
            wait_for_words(job, "rank 1 stays up to 600 s", index)
            job.processes[index].send_signal(number)
        assert [ended.status for ended in job.wait()] == [-signal.SIGTERM, 1]


def test_a_stay_has_a_limit_though_something_else_listens_at_the_address(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = as_rank_1(deaf.getsockname()[1]) | {"UNHANG_STARTUP_NOTICE": 0.1}
        ended = run_alone(tmp_path, "import no_such_package", command=UNHANG_RUN, **env)
    assert ended.status == 1
    assert "still running" not in ended.err


def test_ranks_that_are_kept_alive_are_reported_and_never_killed(tmp_path):
    source = """
        import atexit, multiprocessing, unhang
        def linger():
            wait_for("go")
        unhang.current_guard().wait_for_ranks(60)
        meet("ready")
        if RANK > 0:
            wait_for("rank 0 has gone")
        if RANK == 1:
            threading.Thread(target=linger).start()
        if RANK == 2:
            atexit.register(linger)
        if RANK == 3:
            multiprocessing.get_context("fork").Process(target=linger).start()
        if RANK > 0:
            meet("kept", [1, 2, 3])
            unhang.step()
    """
    keepers = {
        1: r"it waits for a thread that is no daemon.*train.py:\d+ linger",
        2: r"an exit handler is at train.py:\d+.*train.py:\d+ linger",
        3: r"it waits for a child, and has process \d+ \(",
    }
    limits = {"UNHANG_FINISH_REPORT": 3, "UNHANG_STALL_TIMEOUT": 2, "UNHANG_FINISH_TIMEOUT": 1}
    with Job(tmp_path, source) as job:
        for rank in range(4):
            place = {"RANK": rank, "WORLD_SIZE": 4, "UNHANG_RENDEZVOUS": tmp_path / "cards"}
            job.start(*UNHANG_RUN, **place, **(limits if rank else {}))
        assert job.processes[0].wait(60) == 0
        (tmp_path / "rank 0 has gone").touch()
        for rank, words in keepers.items():
            verdict = f"rank {rank} is exiting, and kept alive: {words}"
            wait_for_words(job, f"(?s)the script of rank {rank} ended .*{verdict}", rank)
        answer = ASK.until(job.processes[1].pid, lambda it: it["finding"]["kind"] == "exiting")
        assert answer["finding"]["ranks"] == [1, 2, 3]
        assert ranks_in(answer, "linger") == [1, 2]
        (tmp_path / "go").touch()
        assert [(it.status, it.err.count("unhang: ")) for it in job.wait()] == [
            (0, 0),
            *[(0, 1)] * 3,
        ]


LAUNCHER = """\
import os, subprocess, sys
for rank in "01":
    env = dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    wrapper = '"$@"; echo $? >new$RANK; mv new$RANK status$RANK'
    last = subprocess.Popen(["sh", "-c", wrapper, "sh", *sys.argv[1:]], env=env)
last.wait()
"""
ORPHAN = """
    import unhang
    with unhang.guard(on_failure=lambda: mark(f"saved{RANK}"), grace=60) as guard:
        meet("running")
        while guard.step() and not os.path.exists("go"):
            time.sleep(0.01)
"""


@contextlib.contextmanager
def orphans(folder, **env):
    with Job(folder, ORPHAN) as job:
        try:
            job.start(sys.executable, "-c", LAUNCHER, *UNHANG_RUN, **env).wait_for(
                "running0", "running1"
            )
            job.processes[0].kill()
            yield job
        finally:
            (folder / "go").touch()
        job.wait_for("status0", "status1")


def test_ranks_whose_launcher_was_killed_say_so_once_and_run_on(tmp_path):
    with orphans(tmp_path) as job:
        wait_for_words(
            job, rf"the launcher of rank 0 on \S+, process {job.processes[0].pid} .* has ended"
        )
    assert [job.read(f"status{rank}") for rank in (0, 1)] == ["0\n"] * 2
    assert job.ended(0).err.count("unhang: ") == 1


def test_they_save_and_end_on_request(tmp_path):
    with orphans(tmp_path, UNHANG_ON_ORPHAN="exit", UNHANG_REPORT="report.json") as job:
        job.wait_for("status0", "status1", "saved0", "saved1")
    assert [job.read(f"status{rank}") for rank in (0, 1)] == [f"{FOLLOWED}\n"] * 2
    assert len(re.findall("stops: the launcher of rank . .* has ended", job.ended(0).err)) == 2
    assert '"kind": "orphaned"' in job.read("report.json")


def test_a_rank_variable_that_the_script_sets_does_not_hide_the_launcher(tmp_path):
    source = """
        import unhang
        os.environ["RANK"] = "0"
        with unhang.guard() as guard:
            mark("running")
            while guard.step():
                time.sleep(0.01)
    """
    launcher = "import subprocess, sys; subprocess.run(sys.argv[1:])"
    rank = ["env", "-u", "RANK", "PMI_RANK=0", "PMI_SIZE=1", "timeout", "60", sys.executable]
    with Job(tmp_path, source) as job:
        job.start(sys.executable, "-c", launcher, *rank, UNHANG_ON_ORPHAN="exit")
        job.wait_for("running")
        job.processes[0].kill()
        wait_for_words(job, f"process {job.processes[0].pid} .* has ended")


def test_a_shell_that_leaves_its_ranks_in_the_background_is_no_launcher(tmp_path):
    source = """
        import unhang
        shell = os.getppid()
        mark("running")
        while os.getppid() == shell:
            time.sleep(0.01)
        time.sleep(1.7)  # that nothing happens can only be shown by waiting
        mark("ended", unhang.step())
    """
    line = 'RANK=0 WORLD_SIZE=1 nohup "$@" & until [ -e running ]; do sleep 0.02; done'
    with Job(tmp_path, source) as job:
        job.start("sh", "-c", line, "sh", *UNHANG_RUN, UNHANG_ON_ORPHAN="exit").wait_for("ended")
        assert (job.read("ended"), job.ended(0).err) == ("True", "")


@pytest.mark.parametrize(
    "name", ["ON_ORPHAN", "ON_STARTUP_FAILURE", "STARTUP_NOTICE", "SAVE_WHEN_STUCK"]
)
def test_a_bad_value_is_named(tmp_path, name):
    ended = run_alone(tmp_path, "", command=UNHANG_RUN, **{f"UNHANG_{name}": "maybe"})
    assert ended.status == 2
    assert f'UNHANG_{name} is "maybe"; give ' in ended.err
