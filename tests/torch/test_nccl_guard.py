"""The guard over NCCL. Two ranks share one GPU, by passing for two hosts."""

import contextlib
import json
import os
import pickle
import re
import sys

import pytest
from torch_job import IMPORTS, by_hand

from asking import Asker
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
ASK = Asker(sys.executable, "-m", "unhang")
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


def test_a_cycle_is_proven_at_a_synchronisation(tmp_path):
    train = (
        "tensor = torch.ones(1, device='cuda');"
        " dist.all_reduce(tensor, group=[None, second][RANK]); torch.cuda.synchronize()"
    )
    ended = run_ranks(tmp_path, train, UNCHANGED, UNHANG_DEADLOCK=1)
    assert STALLED in [rank.status for rank in ended]
    assert all("deadlock" in rank.err for rank in ended)


def test_a_crash_is_named_while_the_other_waits_on_the_gpu(tmp_path):
    train = "import ctypes; ctypes.string_at(8) if RANK == 1 else total()"
    survivor, _ = run_ranks(tmp_path, train, UNCHANGED)
    assert survivor.status == FOLLOWED
    assert re.search(r"rank 1 .*SIGSEGV.*train\.py:\d+", survivor.err)


def test_a_slow_rank_is_found(tmp_path):
    train = "while True: time.sleep(0.05 + 0.02 * RANK); total(); mark('begun')"
    with ranks(tmp_path, train, UNCHANGED) as job:
        job.wait_for("begun")
        finding = ASK.json(job.processes[0].pid, "--seconds", 10)["finding"]
    assert (finding["kind"], finding["ranks"]) == ("slow", [1])


# Rank 0 has a collective pending past its group's timeout, so NCCL's watchdog aborts it.
TIMES_OUT = """import datetime, unhang
    hasty = dist.new_group(timeout=datetime.timedelta(seconds=10))
    total(hasty)
    if RANK == 1:
        threading.Event().wait()
    dist.all_reduce(torch.ones(1, device="cuda"), group=hasty, async_op=True)
"""


def test_the_watchdogs_victim_is_not_the_cause(tmp_path):
    train = TIMES_OUT + "    torch.cuda.synchronize()"
    run_ranks(tmp_path, train, UNCHANGED, UNHANG_REPORT="report.json")
    assert json.loads((tmp_path / "report.json").read_text())["rank"] == 1


def test_the_watchdog_does_not_cut_a_protected_section(tmp_path):
    train = TIMES_OUT + "    with unhang.protect(): time.sleep(90); mark('saved')"
    with ranks(tmp_path, train, UNCHANGED) as job:
        job.processes[0].wait(110)
    assert (tmp_path / "saved").exists()


def test_a_loader_whose_batches_grow_does_not_deadlock_with_a_pending_collective(tmp_path):
    # Rank 1 joins each collective only once rank 0, with that one pending, has a larger batch.
    train = """import unhang.torch
    samples = [torch.ones(4**power) for power in range(4, 13)]
    tensor = torch.ones(1, device="cuda")
    if RANK == 0:
        batches = iter(unhang.torch.DataLoader(samples, num_workers=1, device="cuda"))
    for step in range(len(samples)):
        if RANK == 1:
            wait_for(f"loaded{step}")
        work = dist.all_reduce(tensor, async_op=True)
        if RANK == 0:
            mark(f"loaded{step}", next(batches).numel())
        work.wait()"""
    assert [rank.status for rank in run_ranks(tmp_path, train, GUARDED)] == [0, 0]


def test_reading_the_recorder_makes_no_context_on_another_gpu(tmp_path):
    source = """
        if torch.cuda.device_count() < 2:
            sys.exit(77)
        import unhang
        torch.cuda.set_device(1)
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(1, device="cuda"))
        unhang.status()
        print(torch._C._cuda_hasPrimaryContext(0))
        dist.destroy_process_group()
    """
    with Job(tmp_path, IMPORTS, source) as job:
        [ended] = job.start_ranks(1, *UNHANG_RUN, **by_hand()).wait()
    if ended.status == 77:
        pytest.skip("needs two GPUs")
    assert ended[:2] == (0, "False\n")
