"""A script that takes its rank from Slurm's variables. Those stand in for srun."""

import re

from framework_job import CAUSE, HELPERS, LINEAR, environment, results
from torch_job import by_hand

from python_job import FOLLOWED, UNHANG_RUN, Job

SOURCE = """
    import torch.distributed as dist
    rank, size = (int(os.environ[name]) for name in ("SLURM_PROCID", "SLURM_NTASKS"))
    dist.init_process_group("gloo", rank=rank, world_size=size)
    train_with_ddp()
"""


def two_tasks(folder, **env):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2}
    env = environment(folder, **by_hand(**step, **env))
    with Job(folder, HELPERS, LINEAR, SOURCE) as job:
        for rank in range(2):
            job.start(*UNHANG_RUN, SLURM_PROCID=rank, SLURM_LOCALID=rank, **env)
        return job.wait(110)


# row: `srun unhang run train.py`
def test_a_failure_ends_the_task_that_srun_would_leave_running(tmp_path):
    ended = two_tasks(tmp_path, FAILS=1)
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert re.search(f"rank 0 stops: {CAUSE}", ended[0].err)


def test_a_healthy_job_ends_well(tmp_path):
    assert [rank.status for rank in two_tasks(tmp_path)] == [0, 0]
    assert [is_guarded for is_guarded, _ in results(tmp_path)] == [True, True]
