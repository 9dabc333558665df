"""An unchanged PyTorch script as the tasks of a real `srun`, on two nodes."""

import re
import shlex
import textwrap

import pytest

from python_job import UNHANG_RUN

pytestmark = pytest.mark.timeout(400)

TRAINER = """
    import os, time, torch, torch.distributed as dist, unhang
    rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
"""
NETWORK = {"MASTER_ADDR": "node0", "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
TASKS = ["--nodes=2", "--ntasks=3"]


def write(path, *parts):
    path.write_text("".join(map(textwrap.dedent, parts)))
    return path


# row: `srun unhang run train.py`
def test_an_error_on_one_node_ends_every_task_with_its_cause(slurm, tmp_path):
    source = """
        second = dist.new_group()
        dist.barrier(second)
        if rank == 2:
            dist.all_reduce(torch.ones(1), async_op=True)
            raise MemoryError("out of memory")
        dist.all_reduce(torch.ones(1), group=second)
    """
    script = write(tmp_path / "train.py", TRAINER, source)
    result = slurm.run("srun", *TASKS, *UNHANG_RUN, script, cwd=tmp_path, **NETWORK)
    assert result.returncode != 0
    stops = re.findall(r"rank (\d) stops: rank 2 on node1 .* out of memory", result.stderr)
    assert sorted(stops) == ["0", "1"], result.stderr


def test_the_signal_before_the_time_limit_stops_all_at_one_step_and_a_requeue_resumes(
    slurm, tmp_path
):
    source = """
        step = torch.load(f"step{rank}.pt") if os.path.exists(f"step{rank}.pt") else 0
        is_resumed = step > 0
        while not is_resumed and unhang.step():
            dist.all_reduce(torch.ones(1))
            time.sleep(0.05)
            step += 1
        torch.save(step, f"step{rank}.pt")
        print("resumed" if is_resumed else "stopped", "at step", step)
        dist.barrier()
        dist.destroy_process_group()
    """
    batch = f"""\
        #!/bin/sh
        srun {shlex.join(UNHANG_RUN)} train.py || exit
        [ -n "$SLURM_RESTART_COUNT" ] || {{ scontrol requeue "$SLURM_JOB_ID"; sleep 60; }}
    """
    write(tmp_path / "train.py", TRAINER, source)
    options = ["--time=3", "--signal=USR1@105", "--requeue", "--open-mode=append", "--output=log"]
    job = slurm.submit(
        write(tmp_path / "job.sh", batch), *TASKS, *options, UNHANG_STOP_SIGNALS="USR1", **NETWORK
    )
    fields = slurm.wait(job)
    log = (tmp_path / "log").read_text()
    assert (fields["JobState"], fields["Restarts"]) == ("COMPLETED", "1"), log
    steps = re.findall(r"(stopped|resumed) at step (\d+)", log)
    assert steps == [("stopped", steps[0][1])] * 3 + [("resumed", steps[0][1])] * 3, log


def test_a_failed_import_on_one_node_ends_the_tasks_that_wait_for_it(slurm, tmp_path):
    source = """
        import os
        if os.environ["SLURM_PROCID"] == "2":
            import no_such_package
    """
    script = write(tmp_path / "train.py", source, TRAINER)
    env = NETWORK | {"UNHANG_STARTUP_NOTICE": 600}
    result = slurm.run("srun", *TASKS, *UNHANG_RUN, script, cwd=tmp_path, **env)
    assert result.returncode != 0
    stops = re.findall(r"rank (\d) stops: rank 2 on node1 .*no_such_package", result.stderr)
    assert sorted(stops) == ["0", "1"], result.stderr
