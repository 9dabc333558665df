"""The loader in Lightning, Accelerate and Trainer, which expect a stock one."""

import itertools
import json
import multiprocessing
import os
import random
import uuid
from unittest import mock

import pytest
import torch
from loader_support import Calls, Sharded, nothing_is_left, plain, share_of  # noqa: F401
from torch.utils import data

from unhang.torch import DataLoader, sample_seed

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def environment_kept():
    with mock.patch.dict(os.environ):
        yield


def on_ranks(folder, ranks, work):
    """Each rank's result. They are forked, as importing these libraries takes seconds."""
    name = folder / uuid.uuid4().hex

    def run(rank):
        torch.set_num_threads(1)
        sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
        torch.distributed.init_process_group("gloo", f"file://{name}", rank=rank, world_size=ranks)
        torch.distributed.barrier()
        name.with_suffix(f".{rank}").write_text(json.dumps(work()))
        torch.distributed.barrier()

    processes = [
        multiprocessing.get_context("fork").Process(target=run, args=[n]) for n in range(ranks)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    return [json.loads(name.with_suffix(f".{rank}").read_text()) for rank in range(ranks)]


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
    "no length": lambda: DataLoader(Sharded(8), 2, num_workers=2),
    "processes": lambda: DataLoader(
        Calls(8, lambda index: index + random.random()),
        2,
        True,
        num_workers=2,
        multiprocessing_context="fork",
    ),
}


def fit(folder, seed, resume=None, kind="map-style", trainer=(), **checkpoints):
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
    options = {"max_epochs": 3, **quiet, **dict(trainer)}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[saver], **options)
    loader = DataLoader(range(36), 2, True, num_workers=1) if kind == "long" else LOADERS[kind]()
    trainer.fit(Module(), loader, ckpt_path=resume)
    loader.close()
    return seen


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("step", [6, 4], ids=["mid-epoch", "last batch"])
def test_lightning_resumes_at_the_next_batch(tmp_path, step, kind):
    whole = fit(tmp_path / "whole", 1, kind=kind, every_n_train_steps=1)
    assert len(whole) == 12
    assert fit(tmp_path / "rest", 2, tmp_path / f"whole/step={step}.ckpt", kind) == whole[step:]


@pytest.mark.parametrize("kind", LOADERS)
def test_lightning_resumes_from_an_epochs_end(tmp_path, kind):
    whole = fit(tmp_path / "whole", 1, kind=kind)
    assert fit(tmp_path / "rest", 2, tmp_path / "whole/step=4.ckpt", kind) == whole[4:]


def test_lightning_goes_on_from_an_epochs_end_with_other_data(tmp_path):
    fit(tmp_path / "whole", 1)
    assert len(fit(tmp_path / "rest", 2, tmp_path / "whole/step=4.ckpt", "long")) == 2 * 18


def test_lightning_resumes_an_epoch_that_it_cuts_short(tmp_path):
    whole = fit(tmp_path / "whole", 1, trainer={"limit_train_batches": 3}, every_n_train_steps=1)
    for step in (2, 3):
        saved = tmp_path / f"whole/step={step}.ckpt"
        assert fit(tmp_path / "rest", 2, saved, trainer={"limit_train_batches": 3}) == whole[step:]


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 3)])
def test_lightning_resumes_on_another_number_of_ranks(tmp_path, before, after):
    def run(ranks, folder, resume=None):
        trainer = {"devices": ranks, "strategy": "ddp", "max_epochs": 2}
        options = {"trainer": trainer, "every_n_train_steps": 1}
        return on_ranks(tmp_path, ranks, lambda: fit(folder, 1, resume, "long", **options))

    pytest.importorskip("lightning")
    seen = [batch for rank in run(before, tmp_path / "whole") for batch in rank[:3]]
    seen += itertools.chain(*run(after, tmp_path / "rest", tmp_path / "whole/step=3.ckpt"))
    samples = sorted((epoch, index) for epoch, batch in seen for index in batch)
    assert samples == [(epoch, index) for epoch in (0, 1) for index in range(36)]


def test_lightning_can_swap_the_sampler():
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    sampler = data.DistributedSampler(range(8), 2, 1, shuffle=False)
    loader = utilities._update_dataloader(
        DataLoader(range(8), 2, num_workers=2, device="cpu"), sampler
    )
    assert (type(loader), loader.num_workers, loader.device) == (DataLoader, 2, "cpu")
    assert plain(loader) == [[1, 3], [5, 7]]


def accelerated(kind, folder, source, context=None, resume=None, seed=0):
    """Two epochs' batches. It saves a state after each, in a folder named by their count."""
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=kind is DataLoader)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    torch.manual_seed(seed)
    dataset, shuffle = (Sharded(22), None) if source == "stream" else (range(36), True)
    options = {"num_workers": 2, "multiprocessing_context": context}
    loader, seen = accelerator.prepare(kind(dataset, 2, shuffle, **options)), []
    assert type(loader.base_dataloader) is kind
    if resume is not None:
        accelerator.load_state(folder / str(resume))
    for _ in range(loader.epoch if resume else 0, 2):
        for batch in loader:
            seen.append(batch.tolist())
            torch.rand(())  # dropout
            if kind is DataLoader and resume is None:
                accelerator.save_state(folder / str(len(seen)))
    return seen


@pytest.mark.parametrize("source", ["map-style", "stream"])
@pytest.mark.parametrize(("ranks", "context"), [(1, None), (2, None), (2, "fork")])
def test_accelerate_keeps_the_loader_and_resumes_it(tmp_path, ranks, context, source):
    def work():
        whole = accelerated(DataLoader, tmp_path, source, context)
        assert whole == accelerated(data.DataLoader, tmp_path, source)
        torch.distributed.barrier()
        epoch = len(whole) // 2
        for step in (2, epoch - 1, epoch, epoch + 1):
            assert accelerated(DataLoader, tmp_path, source, context, step, seed=9) == whole[step:]
        return len(whole)

    pytest.importorskip("accelerate")
    assert min(on_ranks(tmp_path, ranks, work)) >= 12


@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 1), (1, 2)])
def test_accelerate_resumes_on_another_number_of_ranks(tmp_path, before, after):
    pytest.importorskip("accelerate")
    whole = on_ranks(tmp_path, before, lambda: accelerated(DataLoader, tmp_path, "map-style"))
    rest = on_ranks(
        tmp_path, after, lambda: accelerated(DataLoader, tmp_path, "map-style", resume=3, seed=9)
    )
    seen = [rank[:3] for rank in whole] + [rank[: -18 // after] for rank in rest]
    assert sorted(index for rank in seen for batch in rank for index in batch) == list(range(36))


def test_accelerates_functions_keep_the_loader_however_they_were_imported():
    accelerate = pytest.importorskip("accelerate")
    accelerate.PartialState(cpu=True)
    prepare, skip = accelerate.data_loader.prepare_data_loader, accelerate.skip_first_batches
    loader = DataLoader(range(8), 2, num_workers=2, replay=True)
    prepared = prepare(loader, num_processes=2, process_index=1)
    assert plain(prepared) == [[2, 3], [6, 7]] and plain(skip(prepared, 1)) == [[6, 7]]
    for made in (prepared, skip(prepared, 1), skip(loader, 1)):
        assert isinstance(made, DataLoader) and made.replay
    assert not isinstance(prepare(data.DataLoader(range(8))), DataLoader)


@pytest.mark.parametrize("context", [None, "fork"])
def test_trainer_trains_on_the_stock_batches_and_resumes(tmp_path, context):
    transformers = pytest.importorskip("transformers")

    class Model(torch.nn.Linear):
        def forward(self, index, noise):
            seen.append((index.tolist(), noise.tolist()))
            return {"loss": self.weight.sum()}

    class Ours(transformers.Trainer):
        def get_train_dataloader(self):
            stock = super().get_train_dataloader()
            return DataLoader.from_loader(stock, multiprocessing_context=context)

    def train(kind, noise, resume=None):
        seen.clear()
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            num_train_epochs=3,
            save_steps=2,
            use_cpu=True,
            dataloader_num_workers=2,
            report_to=[],
            disable_tqdm=True,
            logging_strategy="no",
        )
        dataset = Calls(8, lambda index: {"index": index, "noise": noise()})
        kind(Model(1, 1), arguments, train_dataset=dataset).train(resume)
        return list(seen)

    seen = []
    expected = [indices for indices, _ in train(transformers.Trainer, int)]
    whole = train(Ours, sample_seed)
    assert [indices for indices, _ in whole] == expected
    assert len({seed for _, seeds in whole for seed in seeds}) == 24
    for step in (4, 6):
        assert train(Ours, sample_seed, str(tmp_path / f"checkpoint-{step}")) == whole[step:]
