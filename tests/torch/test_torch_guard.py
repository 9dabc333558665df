"""`unhang.torch.guard()` on real Gloo ranks, under each launcher."""

import gzip
import re
import shutil
import sys

import pytest
import torch
from torch_job import GLOO_HANG, IMPORTS, PATIENT, by_hand, torchrun

from python_job import FOLLOWED, STALLED, Job, run_alone

START = """
    import unhang, unhang.torch
    dist.init_process_group("gloo")
"""


def test_one_process_needs_no_group(tmp_path):
    source = """
        import unhang.torch
        with unhang.torch.guard(clean=lambda: print("clean")) as guard:
            assert guard.step()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with unhang.torch.guard():
            pass
        print(dist.is_initialized(), unhang.census())
    """
    assert run_alone(tmp_path, IMPORTS, source) == (0, "clean\nFalse []\n", "")


@pytest.mark.every_torch
def test_a_healthy_job_keeps_its_async_checkpoint_and_nothing_else(tmp_path):
    source = """
        import weakref, unhang, unhang.torch
        from torch.distributed.checkpoint import FileSystemWriter, async_save
        dist.init_process_group("gloo")
        class Slow(FileSystemWriter):
            def write_data(self, *arguments):
                wait_for("leaving0", "leaving1")
                time.sleep(0.3)
                return super().write_data(*arguments)
        group = weakref.ref(dist.group.WORLD)
        with unhang.torch.guard() as guard:
            guard.wait_for_ranks(0)
            with unhang.torch.guard():
                dist.barrier()
            assert dist.is_initialized()
            async_save({"weights": torch.ones(3)}, storage_writer=Slow("saved"))
            mark(f"leaving{RANK}")
        assert not dist.is_initialized() and os.path.exists("saved/.metadata")

        store = f"file://{os.getcwd()}/store"
        dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
        with unhang.torch.guard() as guard:
            guard.wait_for_ranks(0)
            dist.barrier()
        print(group(), unhang.census())
    """
    with Job(tmp_path, IMPORTS, source) as job:
        ended = job.start_ranks(2, **by_hand()).wait()
    assert [rank[:2] for rank in ended] == [(0, "None []\n")] * 2
    # A save that takes over 4 s is shown, with its stack.
    slow_save = r"unhang: this rank has waited 4 s for an async_save.*\n(Thread .*\n|  File .*\n)*"
    assert not any("unhang" in re.sub(slow_save, "", rank.err) for rank in ended)


def test_torchrun_restarts_and_its_summary_names_the_rank_that_failed(tmp_path):
    source = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        def load_shard():
            raise OSError(f"shard of attempt {attempt}")
        with unhang.torch.guard() as guard:
            guard.wait_for_ranks(0)
            dist.barrier()
            if RANK == attempt:
                load_shard()
            dist.barrier()
    """
    # Gloo itself trips over the earlier attempt's keys, unless each attempt has its own prefix.
    start = """
        import unhang, unhang.torch
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        for key in store.list_keys():
            if RANK == 0 and "cpu" in key:
                store.delete_key(key)
        meet("swept" + os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("gloo")
    """
    with Job(tmp_path, IMPORTS, start, source) as job:
        [ended] = job.start(*torchrun(2, "--max-restarts=1"), **PATIENT).wait()
    assert ended.status == 1
    assert re.search(r"rank 1 stops: rank 0 .* OSError: shard of attempt 0", ended.err)
    assert re.search(r"rank 0 stops: rank 1 .* OSError: shard of attempt 1", ended.err)
    root_cause = ended.err.partition("Root Cause")[2]
    assert re.search(r"rank +: 1 .*in load_shard.*shard of attempt 1", root_cause, re.S)


LAUNCHED = """
    import unhang, unhang.torch
    me = unhang.rank()
    dist.init_process_group("gloo", rank=me.rank, world_size=me.world_size)
    with unhang.torch.guard():
        train()
"""


def test_under_mpirun(tmp_path):
    mpirun = shutil.which("mpirun.openmpi") or pytest.skip("Open MPI is not installed")
    command = [mpirun, "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable]
    with Job(tmp_path, IMPORTS, GLOO_HANG, LAUNCHED) as job:
        [ended] = job.start(*command, **by_hand()).wait()
    assert ended.status != 0
    assert re.search(r"rank 0 stops: rank 1 .* MemoryError: out of memory", ended.err)
    assert ended.err.count("Traceback") == 1


def test_with_the_variables_of_srun(tmp_path):
    # The rank that fails still runs its atexit handlers and closes its files.
    log = """
        import atexit, gzip
        log = gzip.open(f"log{os.environ['SLURM_PROCID']}.gz", "wt")
        atexit.register(log.write, "last words")
    """
    env = by_hand(SLURM_STEP_NUM_TASKS=2, SLURM_NTASKS=2)
    with Job(tmp_path, log, IMPORTS, GLOO_HANG, LAUNCHED) as job:
        for rank in range(2):
            job.start(SLURM_PROCID=rank, SLURM_LOCALID=rank, **env)
        ended = job.wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert all("MemoryError: out of memory" in rank.err for rank in ended)
    assert [rank.err.count("Traceback") for rank in ended] == [0, 1]
    assert gzip.decompress((tmp_path / "log1.gz").read_bytes()) == b"last words"


def test_under_mp_spawn(tmp_path):
    source = """
        import unhang.torch
        def main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            with unhang.torch.guard():
                train()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(main, nprocs=2)
    """
    ended = run_alone(tmp_path, IMPORTS, GLOO_HANG, source, **by_hand())
    assert ended.status == 1
    assert re.search(r"rank 0 stops: rank 1 .* MemoryError: out of memory", ended.err)


UNEVEN = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    with unhang.torch.guard():
        for batch in range(3 if RANK == 1 else 4):
            {step}
    {afterwards}
"""
DDP_STEP = "model(torch.ones(2)).sum().backward()"
# The model keeps the group's connections open, so no error comes from the engine.
LINGER = "wait_for('never')"


@pytest.mark.parametrize(
    ("step", "afterwards"),
    [
        (DDP_STEP, ""),
        (DDP_STEP, LINGER),
        pytest.param("dist.all_reduce(torch.ones(1))", LINGER, marks=pytest.mark.every_torch),
    ],
    ids=["engine error", "waiting in backward", "waiting in all_reduce"],
)
def test_uneven_input_is_named_with_the_counts(tmp_path, step, afterwards):
    with Job(tmp_path, IMPORTS, START, UNEVEN.format(step=step, afterwards=afterwards)) as job:
        job.start_ranks(2, **by_hand())
        assert job.processes[0].wait(90) != 0
        report = job.ended(0).err
    assert re.search(r"uneven input.*rank 1|rank 1.*uneven input", report, re.I)
    first, second = sorted(set(map(int, re.findall(r"(\d+) collectives", report))))
    assert second == first + 1


@pytest.mark.every_torch
def test_a_collective_that_a_finished_rank_has_only_queued_is_not_missing(tmp_path):
    # The pair's collective and its sends each put rank 1's sequence numbers above rank 0's.
    source = """
        tensor = torch.ones(1)
        pair, queued = dist.new_group([1, 2]), []
        def clean():
            for work in queued:
                work.wait()
        with unhang.torch.guard(clean=clean):
            if RANK > 0:
                dist.all_reduce(tensor, group=pair)
                dist.send(tensor, 2) if RANK == 1 else dist.recv(tensor, 1)
                dist.recv(tensor) if RANK == 1 else dist.send(tensor, 1)
            if RANK == 0:
                queued.append(dist.all_reduce(tensor, async_op=True))
                mark("leaving")
            else:
                wait_for("leaving")
                time.sleep(6.5 if RANK == 2 else 0)
                dist.all_reduce(tensor)
    """
    with Job(tmp_path, IMPORTS, START, source) as job:
        ended = job.start_ranks(3, **by_hand()).wait()
    assert [rank.status for rank in ended] == [0, 0, 0]
    assert not any("unhang" in rank.err for rank in ended)


@pytest.mark.every_torch
def test_each_rank_counts_the_same_collectives_or_gives_no_count(tmp_path):
    source = """
        dist.init_process_group("gloo")
        tensor = torch.ones(1)
        early = dist.new_group()
        dist.all_reduce(tensor, group=early)
        from unhang.torch._guard import counts
        for _ in range(3 if RANK < 2 else 0):
            dist.send(tensor, 1) if RANK == 0 else dist.recv(tensor)
        dist.monitored_barrier()
        dist.all_reduce(tensor)
        queued = dist.barrier(async_op=True)
        counts.calls()
        found = {count.group: count for count in counts.exact()}
        print(found[dist.group.WORLD].entered, found[dist.group.WORLD].name)
        assert (early in found) == (torch.__version__ >= "2.8")
        queued.wait()
        meet("counted")
    """
    with Job(tmp_path, IMPORTS, source) as job:
        ended = job.start_ranks(3, **by_hand()).wait()
    # In torch 2.13 the monitored barrier takes two numbers.
    assert ended[0].out.startswith("4 " if torch.__version__.startswith("2.13") else "2 ")
    assert [rank[:2] for rank in ended] == [(0, ended[0].out)] * 3


def test_a_pipeline_whose_first_stage_finishes_early_is_left_alone(tmp_path):
    # Rank 1 has the highest count, and waits for rank 2 in a collective that rank 0 is done with.
    source = """
        tensor, group = torch.ones(1), dist.group.WORLD
        with unhang.torch.guard():
            for _ in range(3):
                if RANK > 0:
                    dist.recv(tensor, RANK - 1)
                if RANK < 2:
                    dist.send(tensor, RANK + 1)
            if RANK == 2:
                wait_for("finished0")
                time.sleep(5.5)
            dist.gather(tensor, [torch.ones(1) for _ in range(3)] if RANK == 1 else None, dst=1)
        meet("finished")
    """
    with Job(tmp_path, IMPORTS, START, source) as job:
        assert [rank.status for rank in job.start_ranks(3, **by_hand()).wait()] == [0, 0, 0]


def test_the_stall_report_counts_collectives_with_no_call_to_step(tmp_path):
    source = """
        with unhang.torch.guard(stall_timeout=3, grace=0.2):
            for batch in range(8):
                time.sleep(0.2)
                if RANK == 1 and batch == 7:
                    wait_for("never")
                dist.all_reduce(torch.ones(1))
    """
    with Job(tmp_path, IMPORTS, START, source) as job:
        ended = job.start_ranks(2, **by_hand()).wait()
    assert STALLED in [rank.status for rank in ended]
    report = "".join(rank.err for rank in ended)
    assert re.search(r"rank 0[^;\n]* 8 collectives", report)
    assert re.search(r"rank 1[^;\n]* 7 collectives", report)
