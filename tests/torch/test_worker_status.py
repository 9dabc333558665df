"""`unhang status` on ranks whose stock loader has worker processes."""

import os
import re
import signal
import sys

import pytest
from torch_job import IMPORTS, PATIENT, torchrun

from asking import Asker, line_of, ranks_in
from python_job import Job

ASKER = Asker(sys.executable, "-m", "unhang")

SHARDS = """
    class Shards(torch.utils.data.Dataset):
        def __init__(self, stuck_at):
            self.stuck_at = stuck_at
        def __len__(self):
            return 12
        def __getitem__(self, index):
            if index == self.stuck_at:
                mark("worker", os.getpid())
                return read_shard(os.open("shard", os.O_RDWR))
            if (child := os.fork()) == 0:
                os._exit(index)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def read_shard(shard):
        return os.read(shard, 1)[0]  # stuck
"""


def mains(answer, rank):
    """The main thread of each of the rank's processes, with the user's functions in its stack."""
    return {
        it["process"]: it | {"own": [at["function"] for at in group["stack"] if not at["library"]]}
        for group in answer["groups"]
        for it in group["threads"]
        if it["main"] and rank in it["ranks"]
    }


def is_stuck(answer, rank, name):
    found = mains(answer, rank)
    call = found.get(name, {}).get("sleeps_in") or {}
    awaited = found.get(None, {}).get("waits_for") or {}
    return call.get("call") == "read" and awaited.get("name") == name


def release(folder, value):
    shard = os.open(folder / "shard", os.O_WRONLY | os.O_NONBLOCK)
    os.write(shard, bytes([value]))
    os.close(shard)


def test_torchrun_names_the_line_and_the_file_of_a_workers_read(tmp_path):
    source = """
        dist.init_process_group("gloo")
        shards = Shards(5 if RANK == 1 else None)
        options = {"num_workers": 3, "multiprocessing_context": "fork"}
        for index, batch in enumerate(torch.utils.data.DataLoader(shards, **options)):
            dist.all_reduce(batch)
            assert batch.item() == 2 * index
        dist.destroy_process_group()
    """
    os.mkfifo(tmp_path / "shard")
    with Job(tmp_path, IMPORTS, SHARDS, source) as job:
        job.start(*torchrun(2, "-m", "unhang", "run"), **PATIENT).wait_for("worker")
        launcher, line = job.processes[0].pid, line_of(job.script, "# stuck")
        answer = ASKER.until(launcher, lambda it: is_stuck(it, 1, "worker 2"))
        assert ranks_in(answer, "read_shard", line) == [1]
        assert mains(answer, 1).keys() == {None, "worker 0", "worker 1", "worker 2"}
        assert mains(answer, 1)["worker 2"]["own"] == ["__getitem__", "read_shard"]

        text = " ".join(ASKER.text(launcher).split())
        row = rf"rank 1, worker 2 train.py:\d+ __getitem__ > train.py:{line} read_shard\b"
        assert re.search(row, text), text
        assert "waits for worker 2" in text
        assert f"in read() of {tmp_path / 'shard'}" in text
        release(tmp_path, 5)
        assert job.wait()[0].status == 0


@pytest.mark.timeout(300)
@pytest.mark.every_torch
def test_workers_of_each_start_method_are_shown_when_stuck_stopped_and_dead(tmp_path):
    source = """
        if __name__ == "__main__":
            import multiprocessing, unhang.torch
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            with unhang.torch.guard():
                kept = []
                for method in ("fork", "spawn", "forkserver"):
                    options = {"num_workers": 1, "multiprocessing_context": method}
                    kept.append(iter(torch.utils.data.DataLoader(Shards(3), None, **options)))
                    (worker,) = multiprocessing.active_children()
                    assert list(kept[-1]) == list(range(12)) and worker.exitcode == 0
                    os.remove("worker")
                    mark(method)
                    wait_for(f"{method}-seen")

                kept.append(iter(torch.utils.data.DataLoader(Shards(0), None, **options)))
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or PyTorch would raise at once.
                wait_for("end")
    """
    os.mkfifo(tmp_path / "shard")
    with Job(tmp_path, IMPORTS, SHARDS, source) as job:
        rank = job.start().processes[0].pid
        for method in ("fork", "spawn", "forkserver"):
            job.wait_for("worker")
            answer = ASKER.until(rank, lambda it: is_stuck(it, 0, "worker 0"))
            worker = mains(answer, 0)["worker 0"]
            assert worker["own"] == ["__getitem__", "read_shard"]
            assert worker["sleeps_in"]["file"] == str(tmp_path / "shard")
            release(tmp_path, 3)
            job.wait_for(method)
            (only,) = mains(ASKER.json(rank), 0).values()
            assert (only["process"], only["waits_for"]) == (None, None)
            (tmp_path / f"{method}-seen").touch()

        job.wait_for("worker")
        pid = int(job.read("worker"))
        for number, state, words in (
            (signal.SIGSTOP, "stopped", "is stopped by a signal"),
            (signal.SIGKILL, "exited", "has ended"),
        ):
            os.kill(pid, number)
            is_so = lambda it, state=state: mains(it, 0).get("worker 0", {}).get("state") == state
            ASKER.until(rank, is_so)
            text = ASKER.text(rank)
            assert re.search(rf"rank 0, worker 0 +{state}", text), text
            assert f"worker 0: no stacks: process {pid} {words}" in text
        (tmp_path / "end").touch()
        assert job.wait()[0].status == 0
