"""Models that are sharded over the ranks: FSDP2 with a distributed checkpoint, and DeepSpeed."""

import pytest
from framework_job import (
    LINEAR,
    check_all,
    check_failing,
    launch,
    needs,
    results,
    tool,
)
from torch_job import torchrun

from python_job import free_port

pytestmark = pytest.mark.timeout(900)

FSDP2 = """
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    class SlowDisk(dcp.FileSystemWriter):
        def finish(self, *arguments, **options):  # The shards are written, and the index is not.
            dawdle()
            super().finish(*arguments, **options)
    dist.init_process_group("gloo")
    saving_group = dist.new_group()
    dist.barrier(saving_group)
    model, batches = linear()
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    if first := 3 * os.path.exists("later"):
        dcp.load(loaded := state(), checkpoint_id="later")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    for step in range(first, 6):
        fault(RANK, step, after=["saving"])
        optimizer.zero_grad()
        model(batches[step, RANK]).square().sum().backward()
        optimizer.step()
        if step == 1:
            dcp.save(state(), checkpoint_id="earlier")
        if step == 2:
            save = dcp.async_save(
                state(), storage_writer=SlowDisk("later"), process_group=saving_group
            )
        if step == 5 and not first:
            save.result()
    record(RANK, [it.full_tensor() for it in model.parameters()])
    dist.barrier()
    dist.destroy_process_group()
"""


# row: `torchrun -m unhang run train.py`
def test_fsdp2_and_a_failure_before_the_checkpoints_index_is_written(tmp_path):
    parts = [LINEAR, FSDP2]
    guarded = lambda: torchrun(2, "-m", "unhang", "run")
    weights = check_all(tmp_path, parts, lambda: torchrun(2), guarded)
    assert (tmp_path / "failing/earlier/.metadata").exists()
    assert launch(tmp_path / "failing", parts, torchrun(2)).status == 0
    assert results(tmp_path / "failing") == [[False, each] for each in weights]


DEEPSPEED = """
    import torch, deepspeed
    deepspeed.ops.__compatible_ops__ = {}  # or it would compile its shared-memory collectives
    model, batches = linear()
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 1}}
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step, batch in enumerate(batches):
        fault(RANK, step)
        if step in (2, 3):  # At 3 it waits for a rank that never comes, and must hold nothing.
            engine.save_checkpoint("out")
        engine.backward(engine(batch[RANK]).square().sum())
        engine.step()
    record(RANK, model.parameters())
    torch.distributed.barrier()
"""


# row: `deepspeed --module unhang run train.py`
@needs("deepspeed")
def test_deepspeed_by_its_launcher_and_by_one_call(tmp_path, monkeypatch):
    def command(*more):
        (tmp_path / "hosts").write_text("localhost slots=2\n")
        ranks = [f"--hostfile={tmp_path / 'hosts'}", "--no_ssh_check", "--master_addr=127.0.0.1"]
        return [*tool("deepspeed"), *ranks, f"--master_port={free_port()}", *more]

    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("TRITON_HOME", str(tmp_path))
    parts = [LINEAR, DEEPSPEED]
    check_all(tmp_path, parts, command, lambda: command("--module", "unhang", "run"))
    assert (tmp_path / "failing/out/latest").read_text() == "global_step2"
    check_failing(tmp_path / "call", ["import unhang; unhang.install()\n", *parts], command())
