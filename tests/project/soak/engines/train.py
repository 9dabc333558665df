"""A Gloo trainer that knows nothing of unhang. Its arguments say what goes wrong, where and when.

Each trouble's line ends in its name, by which the soak finds it.
"""

import ctypes
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

trouble, (culprit, at, steps, seed) = sys.argv[1], map(int, sys.argv[2:])
dist.init_process_group("gloo")
rank, size, second = dist.get_rank(), dist.get_world_size(), dist.new_group()
Path(f"{rank}.pid").write_text(str(os.getpid()))
tensor, own, shared = torch.ones(4), random.Random(seed + 1 + rank), random.Random(seed)


def go_wrong():
    if trouble == "exception":
        raise ValueError("injected")  # exception
    if trouble == "crash":
        ctypes.string_at(8)  # crash
    if trouble == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if trouble == "stuck":
        threading.Event().wait()  # stuck
    if trouble == "mismatch":
        dist.broadcast(tensor, (rank + 1) % size)  # mismatch
    if trouble == "cycle":
        dist.all_reduce(tensor, group=second)  # cycle
    if trouble == "slow":
        time.sleep(0.03)  # slow


def vary():
    """What healthy jobs do that looks like trouble."""
    time.sleep(own.choices([0, 0.05, 1.5], [40, 10, 1])[0])
    shape = shared.randrange(3)
    if shape == 1:
        groups = [None, second][:: own.choice([1, -1])]
        for work in [dist.all_reduce(torch.ones(4), group=it, async_op=True) for it in groups]:
            work.wait()
    if shape == 2:
        sent = dist.isend(torch.ones(4), (rank + 1) % size)
        dist.recv(tensor, (rank - 1) % size)
        sent.wait()


for step in range(steps):
    if trouble == "none":
        vary()
    time.sleep(0.06 if trouble == "slow" else 0.002)
    if rank == culprit and step >= at:
        Path("begun").touch()
        go_wrong()
    dist.all_reduce(tensor.fill_(1))
    assert tensor[0] == size
    dist.all_reduce(tensor, group=second)
dist.barrier()
dist.destroy_process_group()
