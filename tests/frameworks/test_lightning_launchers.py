"""Unchanged Lightning and Fabric scripts, whose ranks Lightning starts."""

import sys
import zipfile

import pytest
from framework_job import LINEAR, check_all, check_failing, check_healthy, needs, tool

from python_job import UNHANG_RUN, free_port

pytestmark = [needs("lightning"), pytest.mark.timeout(900)]

LIGHTNING = """
    import lightning, torch
    from lightning.pytorch.plugins.io import TorchCheckpointIO
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.batches = linear()
        def training_step(self, batch):
            return self.layer(batch).square().sum()
        def on_train_batch_start(self, *_):
            fault(self.global_rank, self.global_step, after=["saving"])
            if FAILS and self.global_step == 3:
                self.trainer.save_checkpoint("held.ckpt")
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    class Slow:
        def __reduce__(self):
            dawdle()
            return int, ()
    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *arguments, **options):
            super().save_checkpoint({**checkpoint, "slow": Slow()}, *arguments, **options)
    model = Model()
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", logger=False, max_epochs=1,
        plugins=[SlowDisk()], enable_progress_bar=False, enable_model_summary=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(model.batches.reshape(-1, 4)))
    record(trainer.global_rank, model.parameters())
    trainer.strategy.barrier()
"""

FABRIC = """
    import lightning, torch
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    if not os.environ.get("LT_CLI_USED"):
        fabric.launch()
    model, batches = linear()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    class Slow:
        def __reduce__(self):
            dawdle()
            return int, ()
    for step, batch in enumerate(batches):
        fault(fabric.global_rank, step, after=["saving"])
        if step == 3:
            fabric.save("held.ckpt", {"model": model, "slow": Slow()})
        optimizer.zero_grad()
        fabric.backward(model(batch[fabric.global_rank]).square().sum())
        optimizer.step()
    record(fabric.global_rank, model.parameters())
    fabric.barrier()
"""


# row: `unhang run train.py`
def test_the_ranks_that_lightning_starts(tmp_path):
    check_all(tmp_path, [LINEAR, LIGHTNING], lambda: [sys.executable], lambda: UNHANG_RUN)
    assert zipfile.ZipFile(tmp_path / "failing/held.ckpt").testzip() is None


# row: `UNHANG_AUTO=1 fabric run train.py`
def test_fabric_by_its_command_and_by_its_launch(tmp_path):
    def fabric_run():
        options = ["--accelerator=cpu", "--devices=2", "--strategy=ddp"]
        return [*tool("fabric"), "run", *options, f"--main-port={free_port()}"]

    parts = [LINEAR, FABRIC]
    weights = check_all(tmp_path, parts, fabric_run, fabric_run, UNHANG_AUTO=1)
    check_healthy(tmp_path / "own", weights, parts, UNHANG_RUN)
    check_failing(tmp_path / "own failing", parts, UNHANG_RUN)
    for name in ("failing", "own failing"):
        assert zipfile.ZipFile(tmp_path / name / "held.ckpt").testzip() is None
