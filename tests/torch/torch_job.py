"""What the tests of the PyTorch guard share: launchers, and the scripts of the known faults."""

import sys

from python_job import free_port

IMPORTS = """
    import torch, torch.distributed as dist
    torch.set_num_threads(1)
"""

# Rank 1 has an all-reduce pending on the default group when it raises. The rest wait on another.
GLOO_HANG = """
    def train():
        second = dist.new_group()
        dist.barrier()
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1), async_op=True)
            mark("raising")
            raise MemoryError("out of memory")
        dist.all_reduce(torch.ones(1), group=second)
"""

FINALLY_DESTROY = """
    dist.init_process_group("gloo")
    try:
        train()
    finally:
        dist.destroy_process_group()
"""

# Entering waits for the lifeline only briefly, which a busy machine may overrun.
PATIENT = {"UNHANG_JOIN": 60}


def by_hand(**env):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **PATIENT, **env}


def torchrun(ranks, *more):
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run"]
    return [*launcher, f"--nproc-per-node={ranks}", *address, *more]
