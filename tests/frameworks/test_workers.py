"""Ranks that are functions in a launcher's workers: Ray's, submitit's and a pool's."""

import re
import shutil
import sys
import tempfile

import pytest
from framework_job import CAUSE, LINEAR, check_all, check_failing, check_healthy, launch, needs
from framework_job import plain_weights as plain

from support import run

pytestmark = pytest.mark.timeout(1200)
PYTHON = [sys.executable]

DECORATOR = """
    def maybe_guarded(function):
        if not os.environ.get("DECORATE"):
            return function
        import unhang
        return unhang.guarded(function)
"""

SUBMITIT = """
    import submitit
    def worker():
        if os.environ.get("CALL"):
            import unhang
            unhang.install()
        import torch.distributed as dist
        rank = submitit.JobEnvironment().global_rank
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        train_with_ddp()
    executor = submitit.LocalExecutor("logs")
    executor.update_parameters(tasks_per_node=2, timeout_min=10)
    executor.submit(worker).results()
"""


# row: `UNHANG_AUTO=1 python submit.py`
@needs("submitit")
def test_submitit_by_the_variable_and_by_the_call(tmp_path):
    parts = [LINEAR, SUBMITIT]
    weights = check_all(tmp_path, parts, lambda: PYTHON, lambda: PYTHON, UNHANG_AUTO=1)
    check_healthy(tmp_path / "called", weights, parts, PYTHON, CALL=1)
    check_failing(tmp_path / "call", parts, PYTHON, CALL=1)


RAY = """
    import ray
    HERE = os.getcwd()
    ray.init(
        "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20,
        _temp_dir=os.environ["RAY_FOLDER"], log_to_driver=False,
    )
    def to_log():
        os.chdir(HERE)
        os.makedirs("logs", exist_ok=True)
        os.dup2(os.open(f"logs/{os.getpid()}.err", os.O_WRONLY | os.O_CREAT), 2)
"""

RAY_TRAIN = """
    import ray.train, ray.train.torch
    @maybe_guarded
    def worker():
        to_log()
        train_with_ddp()
    ray.train.torch.TorchTrainer(
        worker,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(storage_path=f"{HERE}/storage"),
    ).fit()
"""

RAY_TASKS = """
    @ray.remote(max_retries=0)
    @maybe_guarded
    def worker(rank):
        import torch.distributed as dist
        to_log()
        dist.init_process_group("gloo", f"file://{HERE}/store", rank=rank, world_size=2)
        train_with_ddp()
        dist.destroy_process_group()
    ray.get([worker.remote(rank) for rank in (1, 0)])
"""


@pytest.fixture
def ray_python(tmp_path, monkeypatch):
    """Python in a network of its own, with only loopback, as Ray listens on every interface."""
    inside = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    if not (shutil.which("unshare") and shutil.which("ip")) or run([*inside, "sh", "true"]).stderr:
        pytest.skip("Ray needs a network namespace here: unshare, ip, and the right to use them")
    # Without this file Ray asks the clouds' metadata services where it is, telemetry or no.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory() as short_enough_for_sockets:
        for name, value in {
            "HOME": tmp_path,
            "RAY_FOLDER": short_enough_for_sockets,
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,  # which makes 127.0.0.1 the node's address
            "RAY_memory_monitor_refresh_ms": 0,
        }.items():
            monkeypatch.setenv(name, str(value))
        yield [*inside, "sh", *PYTHON]


# row: `UNHANG_AUTO=1`, in the workers' environment
@needs("ray")
def test_ray_train_by_the_variable_and_by_the_decorator(tmp_path, ray_python):
    parts = [LINEAR, DECORATOR, RAY, RAY_TRAIN]
    check_all(tmp_path, parts, lambda: ray_python, lambda: ray_python, UNHANG_AUTO=1)
    check_failing(tmp_path / "decorator", parts, ray_python, DECORATE=1)


# row: `@unhang.guarded` on the worker's function
@needs("ray")
def test_rays_tasks(tmp_path, ray_python):
    parts = [LINEAR, DECORATOR, RAY, RAY_TASKS]
    weights = plain(tmp_path, parts, ray_python)
    check_healthy(tmp_path / "healthy", weights, parts, ray_python, DECORATE=1)
    check_failing(tmp_path / "failing", parts, ray_python, DECORATE=1)


# row: `UNHANG_AUTO=1 python train.py`
@pytest.mark.parametrize("how", [{"UNHANG_AUTO": 1}, {"DECORATE": 1}], ids=str)
def test_a_pool_gets_an_answer_from_a_worker_that_the_guard_ends(tmp_path, how):
    source = """
        import multiprocessing, torch.distributed as dist
        @maybe_guarded
        def worker(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            dist.barrier()
            fault(rank, 3)
            dist.barrier()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                for task in [pool.apply_async(worker, [rank]) for rank in range(2)]:
                    try:
                        task.get()
                    except Exception as error:
                        print(type(error).__name__)
                print(pool.map(abs, [-1, -2]))
    """
    ended = launch(tmp_path, [DECORATOR, source], PYTHON, FAILS=1, **how)
    assert ended[:2] == (0, "Error\nFloatingPointError\n[1, 2]\n")
    assert re.search(f"rank 0 stops: {CAUSE}", ended.err)
