"""One two-rank script, run three ways: plain, guarded, and guarded with rank 1 failing."""

import json
import os
import re
import shutil
import sys
import sysconfig
from importlib.util import find_spec

import pytest
from torch_job import PATIENT

from python_job import Job

# A script calls `fault` at each step, and `record` at the end. One that saves calls `dawdle`
# between two files, where it stays until well after the grace that follows rank 1's failure.
HELPERS = """
    import json
    FAILS = bool(os.environ.get("FAILS"))
    def fault(rank, step, after=()):
        if FAILS and rank == 1 and step == 3:
            wait_for(*after)
            raise FloatingPointError("the loss is NaN")
    def dawdle():
        if FAILS:
            mark("saving")
            while "rank 0 stops" not in open("0.err").read():
                time.sleep(0.005)
            time.sleep(1)
    def record(rank, tensors):
        unhang = sys.modules.get("unhang")
        is_guarded = unhang is not None and unhang.current_guard() is not None
        mark(f"result{rank}", json.dumps([is_guarded, [it.tolist() for it in tensors]]))
"""

# The model and its data, for the scripts that have a loop of their own.
LINEAR = """
    def linear():
        import torch
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 2)
        return model, torch.linspace(-1, 1, 6 * 2 * 4).reshape(6, 2, 1, 4)
    def train_with_ddp():
        import torch, torch.distributed as dist
        model, batches = linear()
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, batch in enumerate(batches):
            fault(dist.get_rank(), step)
            optimizer.zero_grad()
            model(batch[dist.get_rank()]).square().sum().backward()
            optimizer.step()
        record(dist.get_rank(), model.parameters())
        dist.barrier()
"""

CAUSE = r"rank 1 on \S+ failed.*FloatingPointError: the loss is NaN"


def needs(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)} is not installed")


def tool(name):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    return [sys.executable, shutil.which(name, path=path) or pytest.skip(f"no {name} command")]


def environment(folder, **more):
    return {
        **PATIENT,
        # However busy the machine is, the failed rank stays until the other has printed.
        "UNHANG_NOTICE": 60,
        "UNHANG_GRACE": 0.05,
        "OMP_NUM_THREADS": 1,
        "HF_HOME": folder / "home",
        "HF_HUB_OFFLINE": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        **more,
    }


def launch(folder, parts, command, **env):
    """Runs one launcher to its end. The ranks' logs count as its stderr, wherever they went."""
    folder.mkdir(exist_ok=True)
    with Job(folder, HELPERS, *parts) as job:
        [ended] = job.start(*command, **environment(folder, **env)).wait(400)
    logs = "".join(path.read_text() for path in folder.glob("logs/*.err"))
    return ended._replace(err=ended.err + logs)


def results(folder):
    return [json.loads((folder / f"result{rank}").read_text()) for rank in range(2)]


def plain_weights(folder, parts, command, **env):
    assert launch(folder / "plain", parts, command, **env).status == 0
    guarded, weights = zip(*results(folder / "plain"), strict=True)
    assert guarded == (False, False)
    assert all(weights)
    return weights


def check_healthy(folder, weights, parts, command, **env):
    ended = launch(folder, parts, command, **env)
    assert ended.status == 0
    assert "unhang:" not in ended.out + ended.err
    assert results(folder) == [[True, each] for each in weights]


def check_failing(folder, parts, command, **env):
    ended = launch(folder, parts, command, FAILS=1, **env)
    assert ended.status != 0
    assert re.search(rf"rank 0 stops: {CAUSE}", ended.out + ended.err)
    return ended


def check_all(folder, parts, plain, guarded, **guard_env):
    """`plain` and `guarded` give each run's command. Returns the weights."""
    weights = plain_weights(folder, parts, plain())
    check_healthy(folder / "healthy", weights, parts, guarded(), **guard_env)
    check_failing(folder / "failing", parts, guarded(), **guard_env)
    return weights
