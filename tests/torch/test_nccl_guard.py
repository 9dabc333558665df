"""The guard over NCCL. Two ranks share one GPU, by passing for two hosts."""

import contextlib
import os
import pickle
import re

import pytest
from torch_job import IMPORTS, by_hand

from python_job import FOLLOWED, STALLED, UNHANG_RUN, Job
from support import wait_until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="NCCL needs an NVIDIA GPU"),
]

START = """
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    second = dist.new_group()
    def total(group=None):
        tensor = torch.ones(1, device="cuda")
        dist.all_reduce(tensor, group=group)
        return int(tensor.item())
    assert total() == total(second) == 2
"""
GUARDED = """
    import unhang.torch
    with unhang.torch.guard():
        train()
    print(dist.is_initialized())
"""
UNCHANGED = """
    try:
        train()
    finally:
        dist.destroy_process_group()
    print(dist.is_initialized())
"""
BOTH_WAYS = pytest.mark.parametrize("ending", [GUARDED, UNCHANGED], ids=["guard", "run"])


@contextlib.contextmanager
def ranks(folder, train, ending, **more):
    command = UNHANG_RUN if ending is UNCHANGED else ()
    env = by_hand(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1, TORCH_NCCL_TRACE_BUFFER_SIZE=100)
    with Job(folder, IMPORTS, START, f"def train():\n    {train}\n", ending) as job:
        for rank in range(2):
            job.start(*command, RANK=rank, WORLD_SIZE=2, NCCL_HOSTID=f"host{rank}", **env, **more)
        yield job


def run_ranks(folder, train, ending, **env):
    with ranks(folder, train, ending, **env) as job:
        return job.wait()


@BOTH_WAYS
def test_success_destroys_the_groups(tmp_path, ending):
    assert [rank[:2] for rank in run_ranks(tmp_path, "total()", ending)] == [(0, "False\n")] * 2


@BOTH_WAYS
def test_out_of_memory_ends_a_rank_that_waits_on_the_gpu(tmp_path, ending):
    train = "torch.empty(2**45, device='cuda') if RANK == 1 else total(second)"
    ended = run_ranks(tmp_path, train, ending)
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert all(re.search(r"rank 1 .* failed.*OutOfMemoryError", rank.err) for rank in ended)


def test_a_killed_rank_is_named_as_lost(tmp_path):
    train = "os.kill(os.getpid(), signal.SIGKILL) if RANK == 1 else total()"
    survivor, _ = run_ranks(tmp_path, train, GUARDED)
    assert survivor.status == FOLLOWED
    assert re.search(r"rank 1 .* lost", survivor.err)


def test_uneven_input(tmp_path):
    waiting, _ = run_ranks(tmp_path, "[total() for _ in range(3 - RANK)]", GUARDED)
    assert waiting.status != 0
    assert re.search(r"uneven input", waiting.err, re.I)


def test_a_mismatch_is_proven_at_a_synchronisation_and_dumped(tmp_path):
    train = (
        "import torch._inductor; tensor = torch.ones(2**20, device='cuda');"
        " dist.all_reduce(tensor) if RANK == 0 else dist.broadcast(tensor, 0);"
        " torch.cuda.synchronize()"
    )
    env = {"UNHANG_DEADLOCK": 1, "TORCH_FR_DUMP_TEMP_FILE": "dump"}
    ended = run_ranks(tmp_path, train, UNCHANGED, **env)
    assert STALLED in [rank.status for rank in ended]
    assert all("all_reduce" in rank.err and "broadcast" in rank.err for rank in ended)
    dumps = [pickle.loads((tmp_path / f"dump{rank}").read_bytes()) for rank in range(2)]
    names = [dump["entries"][-1]["profiling_name"].partition(":")[2] for dump in dumps]
    assert names == ["all_reduce", "broadcast"]


def test_an_absent_rank_is_named_while_the_other_waits_in_a_copy(tmp_path):
    train = "open('fifo').read() if RANK == 1 else None; total()"
    os.mkfifo(tmp_path / "fifo")
    with ranks(tmp_path, train, UNCHANGED, UNHANG_STALL_REPORT=3) as job:
        wait_until(lambda: "for rank 1, at train.py" in job.ended(0).err, "the report", 90)
        (tmp_path / "fifo").write_text("")
        assert [rank.status for rank in job.wait()] == [0, 0]


def test_a_call_that_is_only_queued_is_left_alone(tmp_path):
    train = (
        "time.sleep(9 * RANK); tensor = torch.ones(1, device='cuda');"
        " work = dist.all_reduce(tensor, async_op=True); time.sleep(9 - 9 * RANK);"
        " work.wait(); assert tensor.item() == 2"
    )
    ended = run_ranks(tmp_path, train, UNCHANGED, UNHANG_DEADLOCK=1)
    assert [rank.status for rank in ended] == [0, 0]
    assert not any("unhang" in rank.err for rank in ended)
