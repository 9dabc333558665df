"""The loader where a framework expects a stock one."""

import os
import random
from unittest import mock

import pytest
import torch
from loader_support import Calls, nothing_is_left, plain, share_of  # noqa: F401
from torch.utils import data

from unhang.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def environment_kept():
    with mock.patch.dict(os.environ):
        yield


class ShufflesItself(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(3)

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(share_of(self.rng.sample(range(8), 8)))


LOADERS = {
    "map-style": lambda: DataLoader(Calls(8, int), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(ShufflesItself(), 2, num_workers=2, persistent_workers=True),
}


def fit(folder, seed, resume=None, kind="map-style", **checkpoints):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            seen.append((self.current_epoch, batch.tolist()))
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.seed_everything(seed, workers=True, verbose=False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, **checkpoints
    )
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
    loader = LOADERS[kind]()
    trainer.fit(Module(), loader, ckpt_path=resume)
    loader.close()
    return seen


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("step", [6, 4], ids=["mid-epoch", "last batch"])
def test_lightning_resumes_at_the_next_batch(tmp_path, step, kind):
    whole = fit(tmp_path / "whole", 1, kind=kind, every_n_train_steps=1)
    assert len(whole) == 12
    assert fit(tmp_path / "rest", 2, tmp_path / f"whole/step={step}.ckpt", kind) == whole[step:]


def test_lightning_resumes_with_whole_epochs_from_an_epochs_end(tmp_path):
    fit(tmp_path / "whole", 1)
    rest = fit(tmp_path / "rest", 2, tmp_path / "whole/step=4.ckpt")
    seen = sorted((epoch, index) for epoch, batch in rest for index in batch)
    assert seen == [(epoch, index) for epoch in (1, 2) for index in range(8)]


def test_lightning_can_swap_the_sampler():
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    sampler = data.DistributedSampler(range(8), 2, 1, shuffle=False)
    loader = utilities._update_dataloader(
        DataLoader(range(8), 2, num_workers=2, device="cpu"), sampler
    )
    assert (type(loader), loader.num_workers, loader.device) == (DataLoader, 2, "cpu")
    assert plain(loader) == [[1, 3], [5, 7]]


def test_accelerate_takes_it():
    accelerate = pytest.importorskip("accelerate.data_loader")
    pytest.importorskip("accelerate").PartialState(cpu=True)
    loader = DataLoader(range(8), 2, num_workers=2)
    prepared = accelerate.prepare_data_loader(loader, num_processes=2, process_index=1)
    assert plain(prepared) == [[2, 3], [6, 7]]

    shard = accelerate.BatchSamplerShard(loader.batch_sampler, num_processes=2, process_index=1)
    assert plain(DataLoader(range(8), batch_sampler=shard, num_workers=2)) == [[2, 3], [6, 7]]
