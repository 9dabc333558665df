"""`GuardCallback` with real Lightning on two ranks."""

import re
import zipfile
from importlib.util import find_spec

import pytest
from torch_job import IMPORTS, by_hand

from python_job import FOLLOWED, Job

pytestmark = pytest.mark.skipif(not find_spec("lightning"), reason="Lightning is not installed")

# Few jobs, as importing Lightning takes longer than all of this.
TRAINER = """
    import lightning, unhang
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.plugins.io import TorchCheckpointIO
    from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
    from unhang.lightning import GuardCallback

    class Model(lightning.LightningModule):
        def __init__(self, at_step):
            super().__init__()
            self.layer, self.at_step = torch.nn.Linear(2, 1), at_step
        def training_step(self, batch):
            self.at_step(self.global_step)
            return self.layer(batch).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(at_step, callbacks, plugins=(), resume=None, **options):
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", callbacks=callbacks, logger=False,
            plugins=[TorchElasticEnvironment(), *plugins], enable_progress_bar=False,
            enable_model_summary=False, accumulate_grad_batches=2, **options,
        )
        batches = torch.utils.data.DataLoader(torch.ones(4000, 2))
        trainer.fit(Model(at_step), batches, ckpt_path=resume)
        return trainer
"""

STOP_THEN_FAIL = """
    def preempt(step):
        if RANK == 1 and step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
    callback = GuardCallback(stop_signals=["SIGTERM"])
    trainer = fit(preempt, [callback], max_epochs=5, min_epochs=5, enable_checkpointing=False)
    stop = torch.load("preempted.ckpt")["global_step"]
    assert callback.stopped and trainer.global_step == stop and unhang.current_guard() is None
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    print(stop, flush=True)

    trainer = fit(lambda step: None, [callback], resume="preempted.ckpt", max_steps=stop + 2)
    assert not callback.stopped and trainer.global_step == stop + 2

    def preempt_and_wait(step):
        trained.append(step)
        if step == 1 and RANK == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.01)  # An epoch lasts until the ranks have agreed.
    trained, options = [], {"max_epochs": 1, "limit_train_batches": 400}
    keeper = ModelCheckpoint("kept", save_last=True)
    assert fit(preempt_and_wait, [callback, keeper], **options).global_step < 200
    fit(trained.append, [callback], resume="kept/last.ckpt", **options)
    assert trained == sorted([*range(200)] * 2), trained

    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            mark("saving")
            while "bad batch" not in open("0.err").read():
                time.sleep(0.005)
            time.sleep(1)
            super().save_checkpoint(*arguments, **options)
    class SaveOrFail(lightning.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 2 and RANK == 0:
                trainer.save_checkpoint("held.ckpt")
            if trainer.global_step == 2:
                wait_for("saving")
                raise ValueError("bad batch")
    callback = GuardCallback(grace=0.05, deadline=0.4)
    fit(lambda step: None, [callback, SaveOrFail()], [SlowDisk()], max_steps=5)
"""

EMERGENCY = """
    class SlowDisk(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **options):
            while "bad batch" not in open("1.err").read():  # Rank 1 must hear of it meanwhile.
                time.sleep(0.005)
            time.sleep(0.6)
            super().save_checkpoint(*arguments, **options)
    class Earlier(lightning.Callback):
        def on_exception(self, trainer, *_):
            print("once", flush=True)
            trainer.save_checkpoint("earlier.ckpt")
    def fail(step):
        if step == 2 and RANK == 0:
            raise ValueError("bad batch")
        while step == 2:
            time.sleep(600)
    keeper = ModelCheckpoint("kept", save_last=True, save_on_exception=True)
    callback = GuardCallback(grace=0.05, deadline=0.4)
    fit(fail, [Earlier(), callback, keeper, OnExceptionCheckpoint(".")], [SlowDisk()], max_steps=5)
"""


def two_ranks(folder, script):
    with Job(folder, IMPORTS, TRAINER, script) as job:
        env = by_hand(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, GROUP_RANK=0)
        for rank in range(2):
            job.start(RANK=rank, LOCAL_RANK=rank, **env)
        return job.wait(110)


def test_emergency_checkpoints_outlast_the_deadline_and_need_no_other_rank(tmp_path):
    ended = two_ranks(tmp_path, EMERGENCY)
    assert [(rank.status, rank.out) for rank in ended] == [(1, "once\n"), (FOLLOWED, "")]
    for name in ("earlier", "kept/last", "on_exception"):
        assert zipfile.ZipFile(tmp_path / f"{name}.ckpt").testzip() is None


# row: `Trainer(callbacks=[unhang.lightning.GuardCallback(...)])`
def test_the_agreed_stop_then_resume_then_a_failure_during_a_checkpoint(tmp_path):
    ended = two_ranks(tmp_path, STOP_THEN_FAIL)
    assert ended[0].out == ended[1].out
    assert 4 <= int(ended[0].out) < 1000
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    for rank in ended:
        assert re.search(r"rank 1 on \S+ failed at step 2: ValueError: bad batch", rank.err)
    assert (tmp_path / "held.ckpt").stat().st_size > 0
