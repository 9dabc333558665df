"""The guard over NCCL. Two ranks share one GPU, by passing for two hosts."""

import os
import re

import pytest
from torch_job import IMPORTS, by_hand

from python_job import FOLLOWED, UNHANG_RUN, Job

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


def run_ranks(folder, train, ending):
    command = UNHANG_RUN if ending is UNCHANGED else ()
    env = by_hand(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE=1, TORCH_NCCL_TRACE_BUFFER_SIZE=100)
    with Job(folder, IMPORTS, START, f"def train():\n    {train}\n", ending) as job:
        for rank in range(2):
            job.start(*command, RANK=rank, WORLD_SIZE=2, NCCL_HOSTID=f"host{rank}", **env)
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
