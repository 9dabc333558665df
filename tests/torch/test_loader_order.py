"""The loader gives what the stock loader gives, in its order, and leaves the same random state."""

import collections
import random
import threading

import numpy
import pytest
import torch
from loader_support import (
    Calls,
    Sharded,
    ShuffledGlobally,
    Uneven,
    draw_from_all,
    nothing_is_left,  # noqa: F401
    plain,
    seed_all,
)
from torch.utils import data

from unhang.torch import DataLoader

pytestmark = [
    pytest.mark.every_torch,
    pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:the DataLoader's workers"),
]


class Eager:
    def __iter__(self):
        return iter(torch.randperm(23).tolist())


class Lazy:
    def __iter__(self):
        return (random.randrange(23) for _ in range(23))


CASES = {
    "in order": lambda: {"batch_size": 4},
    "shuffled": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"batch_size": 3, "sampler": data.WeightedRandomSampler(range(23), 11)},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(23), 2, 1)},
    "batch sampler": lambda: {"batch_sampler": [[3, 1], [22], [0, 0, 5]]},
    "unbatched, eager": lambda: {"batch_size": None, "sampler": Eager()},
    "lazy": lambda: {"batch_size": 2, "sampler": Lazy(), "collate_fn": sum},
    "iterable": lambda: {"dataset": Sharded(23), "batch_size": 4},
    "iterable, unbatched": lambda: {"dataset": Sharded(7), "batch_size": None},
    "iterable, uneven": lambda: {"dataset": Uneven(), "batch_size": 2, "drop_last": True},
    "iterable, shuffled": lambda: {"dataset": ShuffledGlobally(), "batch_size": 4},
}


def train(kind, **options):
    seed_all(7)
    loader = kind(**{"dataset": range(23), **options})
    return [[(plain([batch]), draw_from_all()) for batch in loader] for _ in range(2)]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "threads", "persistent"],
)
def test_same_batches_and_random_state_as_the_stock_loader(case, workers):
    expected = train(data.DataLoader, **CASES[case](), **workers)
    assert train(DataLoader, **CASES[case](), **workers) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_two_loaders_side_by_side_keep_the_stock_order(workers):
    def pairs(kind):
        seed_all(1)
        loaders = [kind(range(9), 2, shuffle=True, num_workers=workers) for _ in range(2)]
        return [plain(pair) for pair in zip(*loaders, strict=True)]

    assert pairs(DataLoader) == pairs(data.DataLoader)


Pair = collections.namedtuple("Pair", "left right")


def assert_same(ours, stock):
    assert type(ours) is type(stock)
    if isinstance(stock, torch.Tensor):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0, check_stride=True)
        assert not ours.is_shared()
    elif isinstance(stock, dict):
        assert list(ours) == list(stock)
        assert_same(list(ours.values()), list(stock.values()))
    elif isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair)
    else:
        assert ours == stock


def test_collation_is_the_stock_loaders_without_shared_memory():
    def sample(i):
        array = numpy.arange(6, dtype=numpy.float32).reshape(2, 3) + i
        return {
            "tensors": (torch.full((2, 3), i), torch.tensor(i), torch.full((2, 3), i).t()),
            "arrays": Pair(array, [array.T, numpy.array(i), array.astype(bool)]),
            "mixed": array.astype(numpy.float64 if i % 2 else numpy.int32),
            "scalars": [i, i / 3, i > 2, numpy.int16(i), str(i), i if i % 2 else True],
        }

    dataset = Calls(7, sample)
    expected = list(data.DataLoader(dataset, 3))
    assert_same(list(DataLoader(dataset, 3, num_workers=2)), expected)
    wrapped = lambda samples: data.default_collate(samples)
    assert_same(list(DataLoader(dataset, 3, num_workers=2, collate_fn=wrapped)), expected)


def test_a_tensor_dataset_is_gathered_as_it_would_be_stacked():
    rows = torch.arange(24).view(6, 2, 2)
    for tensors in ([rows.half(), rows[:, 0, 0].clone()], [rows.mT], [rows.to(torch.uint16)]):
        dataset = data.TensorDataset(*tensors)
        options = {"batch_sampler": [[5, 0, 0], [-1, 2], [numpy.int64(1)], (3, 4)]}
        expected = list(data.DataLoader(dataset, **options))
        assert_same(list(DataLoader(dataset, num_workers=2, **options)), expected)
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        list(DataLoader(data.TensorDataset(rows), batch_sampler=[[0, 6]]))


def test_workers_that_took_turns_at_quick_samples_still_load_slow_ones_together():
    together = threading.Barrier(3)
    dataset = Calls(230, lambda i: (i >= 200 and together.wait(30), i)[1])
    assert plain(DataLoader(dataset, num_workers=3)) == [[index] for index in range(230)]


def test_getitems_gets_whole_batches_even_through_a_subset():
    class Together(Calls):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    dataset = data.Subset(Together(9, None), range(5))
    assert plain(DataLoader(dataset, 3, num_workers=2)) == [[3, 3, 3], [2, 2]]


def test_a_sampler_may_fill_the_same_list_again():
    def batches():
        batch = []
        for index in range(6):
            batch[:] = [index]
            yield batch

    loader = DataLoader(range(6), batch_sampler=batches(), num_workers=2)
    assert plain(loader) == [[index] for index in range(6)]


@pytest.mark.parametrize("iterable", [False, True])
def test_out_of_order_passes_a_slow_batch(iterable):
    go = threading.Event()

    def sample(index):
        assert index != 2 or go.wait(30)
        return index

    class Slow(Sharded):
        def __next__(self):
            return sample(super().__next__())

    dataset = Slow(12) if iterable else Calls(12, sample)
    batches = iter(DataLoader(dataset, None, num_workers=2, in_order=False))
    early = [next(batches) for _ in range(5)]
    go.set()
    assert 2 not in early
    assert sorted([*early, *batches]) == list(range(12))


def test_empty_and_endless_data():
    assert list(DataLoader([], 2, num_workers=2)) == []
    assert list(DataLoader(Sharded(0), 2, num_workers=2)) == []
    drawn = []
    endless = iter(lambda: drawn.append(1) or 0, None)
    batches = iter(DataLoader([5], None, sampler=endless, num_workers=2, prefetch_factor=3))
    assert [next(batches) for _ in range(500)] == [5] * 500
    assert len(drawn) == 500 + 2 * 3
