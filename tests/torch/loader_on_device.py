"""What `DataLoader(device="cuda")` promises. These run on a GPU, and on the stand-in driver."""

import collections
import dataclasses
import threading

import numpy
import pytest
import torch
from torch.utils import data

import unhang
from unhang.torch import DataLoader

Pair = collections.namedtuple("Pair", "left right")
DTYPES = [torch.uint8, torch.bool, torch.bfloat16, torch.float64, torch.complex64]


@dataclasses.dataclass(frozen=True)
class Padded:
    tokens: torch.Tensor
    lengths: list


def assert_same(ours, stock, device):
    assert type(ours) is type(stock)
    if isinstance(stock, torch.Tensor):
        assert ours.device.type == device
        torch.testing.assert_close(ours.cpu(), stock, rtol=0, atol=0)
    elif isinstance(stock, Padded):
        assert_same(vars(ours), vars(stock), device)
    elif isinstance(stock, dict):
        assert_same(list(ours.items()), list(stock.items()), device)
    elif isinstance(stock, list | tuple):
        for pair in zip(ours, stock, strict=True):
            assert_same(*pair, device)
    else:
        assert ours == stock


def compare(device, dataset, workers=3, **options):
    """Keeps every batch, which is far more than there are slots, and only then looks at them."""
    ours = list(DataLoader(dataset, num_workers=workers, device="cuda", **options))
    assert_same(ours, list(data.DataLoader(dataset, **options)), device)


def feeds():
    return [(entry.id, entry.pinned_bytes) for entry in unhang.census() if entry.pinned_bytes]


def images(count):
    return data.TensorDataset(torch.randint(256, (count, 3, 33, 33)).byte(), torch.arange(count))


def tuples_dicts_and_every_dtype(device):
    def sample(i):
        return {
            "tensors": tuple(torch.arange(i, i + 6).view(2, 3).t().to(kind) for kind in DTYPES),
            "pair": Pair(numpy.full((5,), i, numpy.int16), [i, i / 3, torch.tensor(i)]),
            "name": str(i),
            "empty": torch.empty(0, 2),
            "mixed": torch.ones(2, dtype=torch.float32 if i % 2 else torch.int8),
        }

    dataset = [sample(i) for i in range(50)]
    for workers in (0, 3):
        compare(device, dataset, workers, batch_size=3)
    compare(device, dataset, batch_size=None)
    compare(device, ["no", "tensor", "here"], batch_size=2)


def shapes_that_vary_and_outgrow_the_slots(device):
    def pad(samples):
        tokens = torch.nn.utils.rnn.pad_sequence(samples)
        return Padded(tokens.t(), [len(sample) for sample in samples])

    dataset = [torch.arange(1 + (i % 7) * i * 40) for i in range(120)]
    compare(device, dataset, batch_size=2, collate_fn=pad)

    # No pinned memory is freed in mid-training, where that can deadlock with a collective.
    loader = DataLoader([torch.ones(4**size) for size in range(3, 7)], device="cuda")
    others, known = set(feeds()), set()
    for _ in loader:
        known |= set(feeds()) - others
    assert len(known) == 4 and known <= set(feeds())
    assert not any(feed.wait(0.02) for feed in loader._idle_stage._outgrown)


def worker_processes(device):
    dataset = images(40)
    ours = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork", device="cuda")
    assert_same(list(ours), list(data.DataLoader(dataset, 4)), device)


def iterable_datasets(device):
    class Rows(data.IterableDataset):
        def __iter__(self):
            info = data.get_worker_info()
            return (torch.full((9,), i) for i in range(info.id, 90, info.num_workers))

    batches = list(DataLoader(Rows(), 4, num_workers=3, device="cuda"))
    assert torch.cat(batches).sort(0).values.tolist() == [[i] * 9 for i in range(90)]


def a_slow_batch_still_gets_a_slot(device):
    others = threading.Semaphore(0)

    def collate(samples):
        if samples[0] == 0:
            assert all(others.acquire(timeout=30) for _ in range(5))
        else:
            others.release()
        return torch.tensor(samples)

    loader = DataLoader(range(40), num_workers=3, collate_fn=collate, device="cuda")
    assert torch.cat(list(loader)).tolist() == list(range(40))


def one_feed_serves_every_epoch(device):
    loader = DataLoader(images(64), 4, num_workers=2, device="cuda")
    list(loader)
    warm = feeds()
    for _ in range(5):
        next(iter(loader))
        kept = list(loader)
    assert feeds() == warm and len(warm) == 1
    loader.close()
    assert_same(kept, list(data.DataLoader(loader.dataset, 4)), device)


def two_passes_at_once_and_a_resume(device):
    loader = DataLoader(images(64), 4, num_workers=2, device="cuda")
    expected = list(data.DataLoader(loader.dataset, 4))
    for ours in zip(*zip(loader, loader, strict=True), strict=True):
        assert_same(list(ours), expected, device)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert_same(list(loader), expected[1:], device)


def errors_and_cancellation_cost_no_slot(device):
    dataset = [torch.zeros(2 + (i % 4 == 1)) for i in range(60)]
    loader = DataLoader(dataset, 2, num_workers=1, device="cuda")
    batches = iter(loader)
    errors = []
    for _ in range(15):
        with pytest.raises(RuntimeError, match="equal size") as caught:
            next(batches)
        errors.append(caught)
        assert next(batches).shape == (2, 2)

    loader = DataLoader(images(8), 4, num_workers=1, device="cuda")
    list(loader)
    unhang.cancel_all()
    assert len(list(loader)) == 2


CHECKS = [
    tuples_dicts_and_every_dtype,
    shapes_that_vary_and_outgrow_the_slots,
    iterable_datasets,
    worker_processes,
    a_slow_batch_still_gets_a_slot,
    one_feed_serves_every_epoch,
    two_passes_at_once_and_a_resume,
    errors_and_cancellation_cost_no_slot,
]
