"""For loaders drawn from a seed: the stock loader's batches, and the same again after a resume.

`TEST_SEEDS` sets how many are tried.
"""

import itertools
import json
import os
import random

import numpy
import pytest
import torch
from loader_support import draw_from_all, nothing_is_left, seed_all, share_of  # noqa: F401
from torch.utils import data

from unhang.torch import DataLoader

pytestmark = [
    pytest.mark.filterwarnings("error:.*(DataLoader's threads|read again|draws from)"),
    pytest.mark.filterwarnings("ignore:This (DataLoader will|process)"),
]
SEEDS = range(int(os.environ.get("TEST_SEEDS", 10)))
EPOCHS = 3


class Noise:
    """Draws from every generator that a process has to itself, one of them made on first use."""

    def __init__(self):
        self.early, self.late = [numpy.random.default_rng(1)], None

    def __call__(self, value):
        self.late = self.late or random.Random(2)
        return value, *draw_from_all(), self.early[0].random(), self.late.random()


class Indexed:
    def __init__(self, size, transform):
        self.size, self.transform = size, transform

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.transform(int(index))


class Stream(data.IterableDataset):
    """Shuffles anew in each pass that a copy makes."""

    def __init__(self, size, transform):
        self.size, self.transform, self.rng = size, transform, random.Random(3)

    def __iter__(self):
        return map(self.transform, share_of(self.rng.sample(range(self.size), self.size)))


class Counting(data.IterableDataset):
    """Only its own state says which pass it is in."""

    def __init__(self, size, _):
        self.size, self.passes, self.at = size, 0, 0

    def __iter__(self):
        for sample in share_of(range(self.size))[self.at :]:
            self.at += 1
            yield self.passes, sample
        self.passes, self.at = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "at": self.at}

    def load_state_dict(self, state):
        self.passes, self.at = state["passes"], state["at"]


class Restarting(data.IterableDataset):
    """Its state after an epoch says only that nothing is left."""

    def __init__(self, size, _):
        self.size, self.start, self.at = size, 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for sample in share_of(range(self.size))[self.at :]:
            self.at += 1
            yield sample

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def arguments(seed, context):
    rng = random.Random(seed)
    noise = Noise if context else lambda: lambda value: value
    kind, size = (Indexed, Stream, Counting, Indexed, Restarting)[seed % 5], rng.randrange(1, 24)
    options = {
        "dataset": kind(size, noise()),
        "batch_size": rng.choice([None, 1, 2, 5]),
        "collate_fn": noise(),
        "num_workers": rng.randrange(1 if context else 0, 4),
    }
    if options["batch_size"]:
        options["drop_last"] = rng.random() < 0.3
    if options["num_workers"]:
        options["multiprocessing_context"] = context
        options["prefetch_factor"] = rng.randrange(1, 4)
        options["persistent_workers"] = seed // 5 % 2 == 1
        options["worker_init_fn"] = rng.choice([None, seed_all])
    if kind is Indexed:
        options |= rng.choice(
            [
                {"shuffle": True},
                {"shuffle": True, "generator": torch.Generator().manual_seed(seed)},
                {"sampler": data.DistributedSampler(range(size), 2, 1)},
                {"sampler": data.WeightedRandomSampler([1] * size, size)},
            ]
        )
    return options


def train(loader, first_epoch=0, save=lambda done: None):
    seen = []
    for epoch in range(first_epoch, EPOCHS):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            seen.append((epoch, batch))
            save(len(seen))
        save(len(seen))
    return seen


@pytest.mark.parametrize("context", [None, "fork"], ids=["threads", "processes"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_stock_loaders_batches_also_after_a_resume(seed, context):
    seed_all(seed)
    expected = train(data.DataLoader(**arguments(seed, context))), draw_from_all()
    seed_all(seed)
    loader, states = DataLoader(**arguments(seed, context)), []
    whole = train(loader, save=lambda done: states.append((done, loader.state_dict())))
    assert (whole, draw_from_all()) == expected
    loader.close()

    second_epoch = [saved for saved in states if saved[1]["epoch"] == 1]
    for done, state in (second_epoch[0], random.Random(seed).choice(second_epoch)):
        seed_all(seed + 1000)
        replay = random.Random(seed + done).choice([None, True])
        resumed = DataLoader(**arguments(seed, context), replay=replay)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        assert train(resumed, resumed.epoch) == whole[done:]
        resumed.close()


def test_persistent_processes_draw_the_stock_numbers_after_a_break():
    def run(kind):
        seed_all(0)
        options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
        loader = kind(Indexed(20, Noise()), None, **options)
        return [list(itertools.islice(loader, 3)) for _ in range(3)]

    assert run(DataLoader) == run(data.DataLoader)
