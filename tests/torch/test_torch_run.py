"""`unhang run` on PyTorch scripts that know nothing of unhang."""

import re
import subprocess
from importlib.util import find_spec

import pytest
from torch_job import (
    FINALLY_DESTROY,
    GLOO_HANG,
    IMPORTS,
    PATIENT,
    by_hand,
    torchrun,
)

from python_job import FOLLOWED, UNHANG_RUN, Job, run_alone


def test_the_gloo_hang_is_real_under_plain_torchrun(tmp_path):
    with Job(tmp_path, IMPORTS, GLOO_HANG, FINALLY_DESTROY) as job:
        job.start(*torchrun(2)).wait_for("raising")
        with pytest.raises(subprocess.TimeoutExpired):
            job.processes[0].wait(2.5)
        assert "out of memory" not in job.ended(0).err


@pytest.mark.every_torch
def test_the_gloo_hang_ends_with_the_cause_on_every_rank(tmp_path):
    with Job(tmp_path, IMPORTS, GLOO_HANG, FINALLY_DESTROY) as job:
        # With this deadline, a rank that was stuck past the grace would outlast the test.
        [ended] = job.start(
            *torchrun(3, "-m", "unhang", "run"), UNHANG_DEADLINE=600, **PATIENT
        ).wait()
    assert ended.status == 1
    for rank in (0, 2):
        assert re.search(rf"rank {rank} stops: rank 1 .* MemoryError: out of memory", ended.err)
    logs, _, root_cause = ended.err.partition("Root Cause")
    assert logs.partition("ChildFailedError")[0].count("in train\n") == 1
    assert re.search(r"rank +: 1 .*in train.*out of memory", root_cause, re.S)


@pytest.mark.every_torch
def test_scripts_that_recover_remake_or_never_destroy_behave_as_they_did(tmp_path):
    source = """
        def start(name):
            store = f"file://{os.getcwd()}/{name}"
            dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
        def total():
            tensor = torch.ones(1)
            dist.all_reduce(tensor)
            return int(tensor)

        dist.init_process_group("gloo")
        dist.barrier()
        if RANK == 0:
            # Destroy blocks on this, until rank 1 has seen that the script went on.
            dist.all_reduce(torch.ones(1), async_op=True)
        else:
            wait_for("went on")
            total()
        try:
            raise MemoryError("caught")
        except MemoryError:
            dist.destroy_process_group()
        print(dist.is_initialized())
        mark("went on")

        start("second")
        print(total(), any(thread.name == "unhang-destroy" for thread in threading.enumerate()))
        part = dist.new_group()
        # Gloo fails a rank that is still connecting when its peer destroys the group.
        meet("connected")
        try:
            raise MemoryError("caught")
        except MemoryError:
            dist.destroy_process_group(part)
        dist.destroy_process_group()

        start("third")
        print(total(), flush=True)
        if RANK == 1:
            os._exit(0)
        import atexit, unhang
        atexit.register(lambda: print(dist.is_initialized()))
        while not unhang._native.guard_rank_finished(1):
            time.sleep(0.005)
    """
    with Job(tmp_path, IMPORTS, source) as job:
        ended = job.start_ranks(2, *UNHANG_RUN, **by_hand()).wait()
    both = "False\n2 False\n2\n"
    assert [rank[:2] for rank in ended] == [(0, both + "True\n"), (0, both)]
    assert not any("unhang" in rank.err for rank in ended)


def test_a_save_in_progress_is_finished_when_another_rank_fails(tmp_path):
    if not find_spec("safetensors"):
        pytest.skip("safetensors is not installed")
    # Each save is held up past the grace and the deadline, and the next begins inside it.
    source = """
        import safetensors.torch
        from torch.distributed.checkpoint import FileSystemWriter, save
        weights = {"weights": torch.ones(3)}
        def dawdle(name):
            mark(name)
            while "meanwhile" not in open(f"{RANK}.err").read():
                time.sleep(0.005)
            time.sleep(0.7)
        class SlowObject:
            def __reduce__(self):
                threads[0].start()
                dawdle("torch.save")
                return int, ()
        class SlowDict(dict):
            def items(self):
                if threads[1].ident is None:
                    threads[1].start()
                    dawdle("safetensors")
                    time.sleep(0.7)
                return super().items()
        class SlowWriter(FileSystemWriter):
            def write_data(self, *arguments):
                dawdle("distributed")
                time.sleep(1.4)
                return super().write_data(*arguments)
        writer = SlowWriter("c")
        threads = [
            threading.Thread(target=safetensors.torch.save_file, args=[SlowDict(weights), "b.st"]),
            threading.Thread(target=lambda: save(weights, storage_writer=writer, no_dist=True)),
        ]
        dist.init_process_group("gloo")
        if RANK == 0:
            torch.save(SlowObject(), "a.pt")
            dist.barrier()
        wait_for("torch.save", "safetensors", "distributed")
        raise ValueError("meanwhile")
    """
    with Job(tmp_path, IMPORTS, source) as job:
        env = by_hand(UNHANG_GRACE=0.05, UNHANG_DEADLINE=0.3)
        ended = job.start_ranks(2, *UNHANG_RUN, **env).wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert (tmp_path / "a.pt").read_bytes()[-22:].startswith(b"PK\x05\x06")
    assert (tmp_path / "b.st").exists()
    assert (tmp_path / "c/.metadata").exists()


@pytest.mark.every_torch
def test_an_async_save_survives_a_destroy_and_the_failure_of_a_rank(tmp_path):
    source = """
        import gc
        from torch.distributed.checkpoint import FileSystemWriter, async_save
        class SlowWriter(FileSystemWriter):
            def write_data(self, *arguments):
                mark(f"writing {self.path.name}{RANK}")
                time.sleep(0.3 if self.path.name == "healthy" else 1.5)
                return super().write_data(*arguments)
        def save(name):
            store = f"file://{os.getcwd()}/{name}.store"
            dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
            async_save({"weights": torch.ones(3)}, storage_writer=SlowWriter(name))

        save("healthy")
        dist.destroy_process_group()
        save("failed")
        log = open(f"log{RANK}", "w")
        log.write("buffered")
        gc.freeze()
        try:
            wait_for("writing failed1" if RANK == 1 else "never")
            raise ValueError("meanwhile")
        finally:
            dist.destroy_process_group()
    """
    with Job(tmp_path, IMPORTS, source) as job:
        ended = job.start_ranks(2, *UNHANG_RUN, **by_hand(UNHANG_GRACE=0.05)).wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert (tmp_path / "healthy/.metadata").exists()
    assert (tmp_path / "failed/.metadata").exists()
    assert (tmp_path / "log1").read_text() == "buffered"


# row: `unhang run train.py`
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_the_ranks_that_a_script_spawns_are_guarded(tmp_path, method):
    source = f"""
        def main(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            try:
                train()
            finally:
                dist.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.start_processes(main, nprocs=2, start_method="{method}")
    """
    ended = run_alone(tmp_path, IMPORTS, GLOO_HANG, source, command=UNHANG_RUN, **by_hand())
    assert ended.status == 1
    assert re.search(r"rank 0 stops: rank 1 .* MemoryError: out of memory", ended.err)


def test_uneven_input_in_an_unchanged_script(tmp_path):
    source = """
        def train():
            for batch in range(3 + RANK):
                dist.all_reduce(torch.ones(1))
    """
    # The short rank's connections close before it has finished.
    with Job(tmp_path, IMPORTS, source, FINALLY_DESTROY, "time.sleep(0.3)") as job:
        ended = job.start_ranks(2, *UNHANG_RUN, **by_hand()).wait()
    assert ended[1].status != 0
    assert re.search(r"uneven input", ended[1].err, re.I)
    assert set(re.findall(r"(\d+) collectives", ended[1].err)) == {"3", "4"}


@pytest.mark.every_torch
def test_a_rank_leaves_its_group_before_the_destroy_and_a_new_group_starts_afresh(
    tmp_path,
):
    source = """
        tensor = torch.ones(1)
        dist.init_process_group("gloo")
        meet("connected")
        dist.destroy_process_group()
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group("gloo", init_method=store, rank=RANK, world_size=2)
        # Rank 1 waits for longer than a proof takes, for a rank that has left the earlier group.
        time.sleep(6 if RANK == 0 else 0)
        dist.all_reduce(tensor)
        mark(f"went on{RANK}")

        dist.monitored_barrier()
        if RANK == 0:
            unanswered = [dist.isend(tensor, 1) for _ in range(3)]
        else:
            dist.all_reduce(tensor)
        # Here NCCL's destroy would wait for the node's other ranks.
        dist.distributed_c10d._unregister_all_process_groups = lambda: wait_for("never")
        dist.destroy_process_group()
    """
    with Job(tmp_path, IMPORTS, source) as job:
        ended = job.start_ranks(2, *UNHANG_RUN, **by_hand()).wait()
    assert all((tmp_path / f"went on{rank}").exists() for rank in (0, 1))
    assert all(rank.status != 0 for rank in ended)
    assert re.search(r"uneven input: rank 0", ended[1].err)


def test_a_group_destroyed_in_an_except_leaves_no_stale_count_of_the_others(tmp_path):
    source = """
        from unhang.torch._guard.counts import remembered
        dist.init_process_group("gloo")
        part = dist.new_group()
        for group in (None, part, part):
            dist.all_reduce(torch.ones(1), group=group)
        try:
            raise OSError("it recovers")
        except OSError:
            dist.destroy_process_group(part)
        print(*remembered.values())
        dist.destroy_process_group()
        print(*remembered.values())
    """
    with Job(tmp_path, IMPORTS, source) as job:
        [ended] = job.start_ranks(1, *UNHANG_RUN, **by_hand()).wait()
    assert (ended.status, ended.out.split()) == (0, ["2"])


# row: `python -m torch.distributed.launch -m unhang run train.py`
@pytest.mark.every_torch
def test_under_torch_distributed_launch(tmp_path):
    source = """
        import unhang
        mark(f"rank{RANK}", (sys.argv[1:], unhang.current_guard() is not None))
    """
    launch = [word.replace(".run", ".launch") for word in torchrun(2, "-m", "unhang", "run")]
    with Job(tmp_path, source) as job:
        assert job.start(*launch).wait()[0].status == 0
    assert [job.read(f"rank{r}") for r in (0, 1)] == [
        f"(['--local-rank={r}'], True)" for r in (0, 1)
    ]
