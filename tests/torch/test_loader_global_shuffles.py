"""Workers that split their samples by a global generator's numbers must all get the same ones."""

import contextlib
import itertools
import random
import threading
import time
import warnings

import numpy
import pytest
import torch
from loader_support import (
    ShuffledGlobally,
    draw_from_all,
    nothing_is_left,  # noqa: F401
    plain,
    seed_all,
    share_of,
)
from torch.utils import data
from torch.utils.data import get_worker_info

from support import wait_until
from unhang.torch import DataLoader

pytestmark = [
    pytest.mark.every_torch,
    pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:the DataLoader's workers"),
]

PERMUTATIONS = {
    "python": lambda size: random.sample(range(size), size),
    "numpy": lambda size: numpy.random.permutation(size).tolist(),
    "torch": lambda size: torch.randperm(size).tolist(),
}


class ShuffledByShard(data.IterableDataset):
    def __init__(self, generator, seed=None):
        self.generator, self.seed = generator, seed

    def __iter__(self):
        if self.seed is not None:
            seed_all(self.seed)
        for start in range(0, 120, 40):
            yield from share_of([start + index for index in PERMUTATIONS[self.generator](40)])


class ShuffledAsItGoes(ShuffledByShard):
    """At their first samples, no two workers have drawn the same count of numbers."""

    def __iter__(self):
        if self.seed is not None:
            seed_all(self.seed)
        left, info = list(range(120)), get_worker_info()
        for place in range(120):
            sample = left.pop(PERMUTATIONS[self.generator](len(left))[0])
            if place % info.num_workers == info.id:
                yield sample


def train(kind, dataset, **options):
    seed_all(7)
    loader = kind(dataset, 2, num_workers=3, **options)
    return [[(batch.tolist(), draw_from_all()) for batch in loader] for _ in range(2)]


def test_a_shuffle_before_the_first_sample_loses_nothing():
    for _ in range(20):
        assert sorted(DataLoader(ShuffledGlobally(), None, num_workers=4)) == list(range(23))


@pytest.mark.parametrize("generator", PERMUTATIONS)
@pytest.mark.parametrize("shuffled", [ShuffledByShard, ShuffledAsItGoes])
@pytest.mark.parametrize(
    ("seed", "options"),
    [(5, {}), (5, {"persistent_workers": True}), (None, {"worker_init_fn": lambda _: seed_all(5)})],
    ids=["in the dataset", "persistent", "in worker_init_fn"],
)
def test_later_shuffles_give_the_stock_loaders_samples(generator, shuffled, seed, options):
    dataset = shuffled(generator, seed)
    with pytest.warns(UserWarning, match=r"one at a time.*random\.Random") as caught:
        epochs = train(DataLoader, dataset, **options)
    assert {warning.filename for warning in caught if "one at" in str(warning)} == {__file__}
    assert sorted(sample for batch, _ in epochs[1] for sample in batch) == list(range(120))
    assert epochs == train(data.DataLoader, dataset, **options)


@pytest.mark.parametrize("generator", PERMUTATIONS)
def test_later_shuffles_resume(generator):
    first, second = (DataLoader(ShuffledAsItGoes(generator, 5), 4, num_workers=3) for _ in "12")
    batches = iter(first)
    for _ in range(7):
        next(batches)
    second.load_state_dict(first.state_dict())
    assert plain(second) == plain(batches) != []


class SeededForEachShard(data.IterableDataset):
    """It ends an epoch with the generator just where its first sample leaves it."""

    def __iter__(self):
        for start in range(0, 48, 8):
            random.seed(0)
            time.sleep(0.002)  # opening the shard, while another worker may run
            yield from share_of(random.sample(range(start, start + 8), 8))


@pytest.mark.parametrize("taken", [None, 0, 3], ids=["between epochs", "begun", "mid-epoch"])
def test_a_later_epoch_of_persistent_workers_resumes_whole(taken):
    first, second = (
        DataLoader(SeededForEachShard(), None, num_workers=2, persistent_workers=True) for _ in "12"
    )
    whole = list(first)
    seen = [] if taken is None else list(itertools.islice(first, taken))
    second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="one at a time"):
        assert seen + list(second) == whole
    assert sorted(whole) == list(range(48))
    first.close()
    second.close()


@contextlib.contextmanager
def numpy_kept():
    state = numpy.random.get_state()
    yield
    numpy.random.set_state(state)


@contextlib.contextmanager
def python_kept():
    state = random.getstate()
    yield
    random.setstate(state)


class LeavesNoTrace(ShuffledByShard):
    def __iter__(self):
        kept, seed = {
            "python": (python_kept, random.seed),
            "numpy": (numpy_kept, numpy.random.seed),
            "torch": (lambda: torch.random.fork_rng([]), torch.default_generator.manual_seed),
        }[self.generator]
        for start in range(0, 36, 12):
            with kept():
                seed(start)
                time.sleep(0.002)  # opening the shard, while another worker may run
                order = PERMUTATIONS[self.generator](12)
            yield from share_of([start + index for index in order])


@pytest.mark.parametrize("generator", PERMUTATIONS)
def test_a_shuffle_that_puts_the_generator_back_gives_the_stock_loaders_samples(generator):
    expected = train(data.DataLoader, LeavesNoTrace(generator))
    with pytest.warns(UserWarning, match="one at a time.*multiprocessing_context"):
        assert train(DataLoader, LeavesNoTrace(generator)) == expected


class Notes(data.IterableDataset):
    def __init__(self, note):
        self.note = note

    def __iter__(self):
        for place in range(3):
            self.note(place)
            yield place


@pytest.mark.parametrize(
    ("draw", "initialize"),
    [(draw_from_all, None), (draw_from_all, seed_all), (tuple, lambda _: seed_all(5))],
    ids=["own seeds", "seeded apart", "seeded alike and unused"],
)
def test_other_workers_still_read_ahead(draw, initialize):
    read = []
    dataset = Notes(lambda place: read.append((place, draw())))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the DataLoader's workers")
        warnings.filterwarnings("ignore", "a DataLoader's threads draw")
        batches = iter(DataLoader(dataset, None, num_workers=2, worker_init_fn=initialize))
        assert next(batches) == 0
    wait_until(lambda: len(read) >= 4, "samples that nobody has asked for")


@pytest.mark.parametrize("slow_place", [0, 1])
def test_a_worker_that_outlasts_the_timeout_ends_the_pass(slow_place):
    go_on = threading.Event()

    def shuffle(place):
        random.seed(place)
        if place == slow_place:
            go_on.wait(60)

    loader = DataLoader(Notes(shuffle), None, num_workers=2, timeout=2)
    batches, seen = iter(loader), []
    with pytest.raises(RuntimeError, match="timed out"):
        seen.extend(batches)
    go_on.set()
    with pytest.raises(RuntimeError, match=r"worker 0 uses a global.*state_dict"):
        next(batches)
    loader.load_state_dict(loader.state_dict())
    assert seen + list(loader) == [0, 0, 1, 1, 2, 2]
