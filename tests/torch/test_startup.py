"""Start-up under `unhang run`: a rank that fails, is late or is lost before init_process_group."""

import json
import os
import re
import signal
import textwrap

import pytest
from torch_job import by_hand
from warm_jobs import Server

from python_job import FOLLOWED, PRELUDE, UNHANG_RUN, Job, free_port
from support import has_ended, wait_until

HELPERS = """
    import unhang
    def until_awaited():
        while [*map(unhang.status()["finding"].get, ("kind", "ranks"))] != ["starting", [RANK]]:
            time.sleep(0.05)
    def train(**options):
        import torch.distributed as dist
        dist.init_process_group("gloo", **options)
        dist.barrier()
        print("trained", flush=True)
        os.chdir(os.environ["TEST_FOLDER"])
        mark(f"trained{dist.get_rank()}")
        wait_for(*(f"trained{rank}" for rank in range(dist.get_world_size())))
        os._exit(0)  # Python's shutdown takes long with torch
"""
RANK_1_FAILS = """
    if RANK == 1:
        until_awaited()
        import no_such_package
    train()
"""
MISSING = "rank 1 on \\S+ failed: ModuleNotFoundError: No module named 'no_such_package'"
# With it, a rank that stayed for nobody would outlast the test.
FOR_EVER = {"UNHANG_STARTUP_NOTICE": 600}


def srun(ranks, job=7):
    return {"SLURM_PROCID": 0, "SLURM_NTASKS": ranks, "SLURM_JOB_ID": job, "SLURM_STEP_ID": 0}


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.close()


@pytest.fixture
def start(server, tmp_path):
    def start(ranks, source, folder=".", **env):
        return server.start(
            tmp_path / folder,
            ranks,
            HELPERS,
            source,
            **(by_hand(**FOR_EVER, TEST_FOLDER=tmp_path) | env),
        )

    return start


def wait_for_words(job, rank, words):
    job.pid(rank)
    return wait_until(lambda: re.search(words, job.output()[rank]), repr(words), 90)


@pytest.mark.every_torch
@pytest.mark.parametrize(
    "env", [srun(3), {"UNHANG_ON_STARTUP_FAILURE": " Exit "}], ids=["srun", "asked"]
)
def test_ranks_that_wait_print_the_error_and_end(start, tmp_path, env):
    with start(3, RANK_1_FAILS, UNHANG_REPORT="report.json", **env) as job:
        assert job.wait() == [FOLLOWED, 1, FOLLOWED]
        for rank in (0, 2):
            assert len(re.findall(f"rank {rank} stops: {MISSING}", job.output()[rank])) == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["kind"], report["rank"]) == ("error", 1)
    assert "import no_such_package" in report["traceback"]


def test_a_rank_that_fails_before_there_is_a_store_stays_for_it_and_for_latecomers(start):
    source = """
        import argparse
        if RANK == 1:
            argparse.ArgumentParser().parse_args(["--lr"])
        wait_for(f"go{RANK}")
        train()
    """
    with start(3, source, **srun(3)) as job:
        wait_for_words(job, 1, "rank 1 stays up to 600 s to tell the ranks that will meet at 127")
        for rank in (0, 2):
            job.mark(f"go{rank}")
            wait_for_words(job, rank, r"stops: rank 1 .* \(unrecognized arguments: --lr\)")
        assert job.wait() == [FOLLOWED, 2, FOLLOWED]


def test_a_rank_that_may_be_started_again_is_waited_for(start):
    env = by_hand()
    again = """
        os.environ.update(RANK="1", WORLD_SIZE="2")
        train()
    """
    with start(2, RANK_1_FAILS, **env) as job:
        wait_for_words(job, 0, f"rank 0 waits for rank 1 to be started again .*: {MISSING}")
        wait_until(lambda: has_ended(job.pid(1)), "its exit")
        with start(1, again, "again", **env) as second:
            assert (second.wait(), job.wait()) == ([0], [0, 1])
        assert job.output()[0].count("no_such_package") == 1
        assert "trained" in job.output()[0]


def test_under_srun_a_failure_that_a_wrapper_may_retry_ends_nobody(start, tmp_path):
    env = by_hand(**srun(2))
    source = """
        if RANK == 1:
            wait_for("go")
        train()
    """
    (folder := tmp_path / "cold").mkdir()
    with start(2, source, **env) as job, Job(folder, "import no_such_package") as cold:
        retrying = ["sh", "-c", '"$@" || true', "sh", *UNHANG_RUN]
        cold.start(*retrying, RANK=1, WORLD_SIZE=2, **env, **FOR_EVER)
        wait_for_words(job, 0, "rank 0 waits for rank 1 to be started again.*no_such_package")
        cold.wait()
        job.mark("go")
        assert job.wait() == [0, 0]


def test_another_jobs_failure_at_the_same_store_is_not_this_jobs(start, tmp_path):
    env = by_hand(**srun(2))
    source = """
        if RANK == 1:
            until_awaited()
            wait_for("go")
        train()
    """
    intruder = """
        import torch.distributed as dist
        os.environ.update(RANK="1", WORLD_SIZE="2", SLURM_JOB_ID="8")
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), wait_for_workers=False)
        import atexit
        atexit.register(lambda: (store.wait(["unhang/start/8/0/2/0/beat"]), print("posted")))
        raise KeyError("theirs")
    """
    with start(2, source, **env) as job:
        with start(1, intruder, "other", **env, UNHANG_STARTUP_NOTICE=1) as other:
            assert other.wait() == [1]
            assert "posted" in other.output()[0]
        job.mark("go")
        assert (job.wait(), job.output()) == ([0, 0], ["trained\n"] * 2)


def test_a_script_that_one_host_lacks_is_a_failure_too(start, tmp_path):
    env = by_hand(**srun(2))
    (folder := tmp_path / "cold").mkdir()
    with start(1, 'os.environ["WORLD_SIZE"] = "2"; train()', **env) as job, Job(folder) as cold:
        cold.script.unlink()
        [ended] = cold.start(*UNHANG_RUN, RANK=1, WORLD_SIZE=2, **env, **FOR_EVER).wait()
        assert (ended.status, job.wait()) == (2, [FOLLOWED])
        assert "cannot open" in ended.err
        assert re.search("rank 0 stops: rank 1 .* cannot open .*train.py", job.output()[0])


def test_the_failure_of_the_rank_that_would_serve_the_store_reaches_its_host(start):
    source = """
        if RANK == 0:
            until_awaited()
            open("no-such-data")
        train()
    """
    with start(3, source, **srun(3)) as job:
        assert job.wait() == [1, FOLLOWED, FOLLOWED]
        for rank in (1, 2):
            assert re.search(f"rank {rank} stops: rank 0 .*no-such-data", job.output()[rank])


def test_ranks_that_all_fail_do_not_stay_for_each_other(start):
    with start(3, 'meet("here"); raise ValueError("a typo")', **srun(3)) as job:
        assert job.wait() == [1, 1, 1]


def test_a_failure_reaches_ranks_whose_engine_did_not_wait_for_it(start):
    source = """
        import torch.distributed as dist
        if RANK == 1:
            wait_for("returned")
            until_awaited()
            raise KeyError("late")
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 1, True)
        dist.init_process_group("gloo")
        mark("returned")
        dist.barrier()
    """
    agent = {"TORCHELASTIC_USE_AGENT_STORE": True, "LOCAL_WORLD_SIZE": 2, "UNHANG_JOIN": 0}
    # Gloo then waits for nobody until its first collective, as NCCL does.
    with start(2, source, **agent, **srun(2), TORCH_GLOO_LAZY_INIT=1) as job:
        assert job.wait() == [FOLLOWED, 1]
        assert re.search("rank 0 stops: rank 1 .*KeyError: 'late'", job.output()[0])


@pytest.mark.every_torch
def test_ranks_that_are_stuck_or_not_started_are_named_and_nobody_is_ended(start):
    env = by_hand()
    source = """
        os.environ["WORLD_SIZE"] = "3"
        if RANK == 2:
            os._exit(0)
        if RANK == 1:
            mark("stuck"), wait_for("go")  # stuck
        wait_for("stuck", "begin")
        train()
    """
    last = 'os.environ.update(RANK="2", WORLD_SIZE="3"); train()'
    with start(3, source, **env, **srun(3), UNHANG_STALL_REPORT=1) as job:
        wait_until(lambda: has_ended(job.pid(2)), "rank 2 to leave")
        job.mark("begin")
        wait_for_words(
            job, 0, "starting: ranks 1-2 have not reached init_process_group, where rank 0"
        )
        wait_for_words(job, 0, rf"(?s)\nrank 1 .*{job.line('# stuck')} ")
        job.mark("go")
        with start(1, last, "last", **env, **srun(3)) as late:
            assert (late.wait(), job.wait()) == ([0], [0, 0, 0])
        assert "".join(job.output()).count("unhang: starting: ranks") == 1


def test_a_rank_that_cannot_reach_the_master_says_which_address_it_tried(start):
    wrong = free_port()
    source = f"""
        import datetime
        patient = datetime.timedelta(seconds=600)
        if RANK == 1:
            train(init_method="tcp://127.0.0.1:{wrong}", rank=1, world_size=2, timeout=patient)
        train()
    """
    with start(2, source, UNHANG_STALL_REPORT=1) as job:
        wait_for_words(job, 1, f"rank 1 cannot reach the master at 127.0.0.1:{wrong}: ")
        wait_for_words(job, 0, "starting: rank 1 has not reached init_process_group")


def test_on_several_nodes_an_earlier_attempt_or_a_node_with_restarts_left_ends_nobody(start):
    """The agents' store outlasts an attempt, and a node that did not fail keeps its count."""
    env = by_hand(
        TORCHELASTIC_USE_AGENT_STORE=True, TORCHELASTIC_RESTART_COUNT=0, LOCAL_WORLD_SIZE=1
    )
    agent = """
        import torch.distributed as dist
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 1, True)
        mark("up")
        wait_for("done")
    """
    again = """
        if RANK == 1:
            wait_for("go")
        train()
    """
    restarts_left = {"TORCHELASTIC_MAX_RESTARTS": 1, "TORCHELASTIC_RUN_ID": "another"}
    with start(1, agent, "agent", **env) as store:
        store.wait_for("up")
        with start(2, RANK_1_FAILS, "first", **env) as first:
            assert first.wait() == [FOLLOWED, 1]
        with start(2, again, "second", **env, UNHANG_STALL_REPORT=2.5) as second:
            wait_for_words(second, 0, "starting: rank 1 has not reached")
            assert not has_ended(second.pid(0))
            assert "no_such_package" not in second.output()[0]
        with start(2, RANK_1_FAILS, "third", **env, **restarts_left) as third:
            wait_for_words(third, 0, f"rank 0 waits for rank 1 to be started again .*{MISSING}")
            wait_until(lambda: has_ended(third.pid(1)), "rank 1 to leave")
            assert not has_ended(third.pid(0))
        store.mark("done")
        store.wait()


# torchrun itself, from a process that has torch loaded. Its ranks are ordinary processes.
AGENT = """
    from torch.distributed.run import main
    for name in ("UNHANG_DISABLE", "RANK", "WORLD_SIZE"):
        del os.environ[name]
    port = os.environ["MASTER_PORT"]
    nodes = ["--master-addr=127.0.0.1", f"--master-port={{port}}", f"--node-rank={{RANK}}"]
    main([*nodes, *{options!r}.split(), "-m", "unhang", "run", "worker.py"])
"""


@pytest.fixture
def torchrun(start, tmp_path):
    def torchrun(nodes, options, source, **env):
        (tmp_path / "worker.py").write_text(
            PRELUDE + textwrap.dedent(HELPERS) + textwrap.dedent(source)
        )
        options = f"--nnodes={nodes} {options}"
        return start(nodes, AGENT.format(options=options), UNHANG_DISABLE=1, **env)

    return torchrun


def test_under_torchrun_the_error_is_printed_and_the_next_attempt_is_left_alone(torchrun):
    source = """
        if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            until_awaited()
            import no_such_package
        if RANK == 1:
            until_awaited()
            mark("awaited")
            time.sleep(600)
        train()
    """
    with torchrun(1, "--nproc-per-node=2 --max-restarts=1", source, UNHANG_STALL_REPORT=2) as job:
        job.wait_for("awaited")
        seen = len(job.output()[0])
        log = lambda: job.output()[0].partition("rank 0 stops")[2]
        wait_until(
            lambda: "starting: rank 1 has not reached" in log(), "the second attempt's report", 90
        )
        assert len(re.findall(f"rank 0 stops: {MISSING}", job.output()[0])) == 1
        assert "no_such_package" not in job.output()[0][seen:]
        os.kill(job.pid(), signal.SIGTERM)
        job.wait()


def test_under_torchrun_on_two_nodes_an_early_failure_ends_the_other_node(torchrun):
    source = """
        if RANK == 0:
            import no_such_package
        train()
    """
    with torchrun(2, "--nproc-per-node=1", source) as job:
        assert job.wait() == [1, 1]
        assert re.search("rank 1 stops: rank 0 .*no_such_package", job.output()[1])


def test_ranks_of_a_torchrun_that_was_killed_say_so_once(torchrun):
    source = """
        meet("running")
        wait_for("go")
        mark(f"ended{RANK}")
    """
    with torchrun(1, "--nproc-per-node=2", source) as job:
        job.wait_for("running0", "running1")
        try:
            os.kill(job.pid(), signal.SIGKILL)
            wait_for_words(job, 0, rf"launcher of rank 0 on \S+, process {job.pid()} .* has ended")
        finally:
            job.mark("go")
        job.wait_for("ended0", "ended1")
        assert job.output()[0].count("has ended") == 1


def test_on_failure_saves_a_rank_that_is_stuck_in_a_collective(start, tmp_path):
    source = """
        import torch, torch.distributed as dist, unhang.torch
        def save():
            torch.save(weights, f"saved{RANK}")
            print("on the main thread:", threading.current_thread() is threading.main_thread())
        weights = torch.full([3], RANK)
        dist.init_process_group("gloo")
        with unhang.torch.guard(on_failure=save, save_when_stuck=True, grace=0.1):
            dist.barrier()
            if RANK == 1:
                wait_for("past the last step")
                raise MemoryError
            mark("past the last step")
            dist.all_reduce(torch.ones(1))
    """
    with start(2, source) as job:
        assert job.wait() == [FOLLOWED, 1]
        for rank in (0, 1):
            assert (tmp_path / f"saved{rank}").stat().st_size > 0
            assert f"on the main thread: {rank == 1}" in job.output()[rank]
