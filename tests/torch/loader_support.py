"""Datasets and helpers for the loader's tests."""

import gc
import io
import multiprocessing
import random
import sys

import numpy
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import unhang
from support import wait_until

# The stock loader is given local functions here, which 3.14's fork server could not take.
if sys.version_info >= (3, 14) and not multiprocessing.parent_process():
    multiprocessing.set_start_method("fork", force=True)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    if unhang.census():
        gc.collect()
    wait_until(lambda: not unhang.census(), "an empty census")


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def draw_from_all():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def plain(batches):
    return [batch.tolist() if isinstance(batch, torch.Tensor) else batch for batch in batches]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class Calls:
    """A map-style dataset whose samples come from a function."""

    def __init__(self, size, function):
        self.size = size
        self.function = function

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


def share_of(items):
    info = get_worker_info()
    return items if info is None else items[info.id :: info.num_workers]


class Sharded(IterableDataset):
    """Keeps its place on itself, so threads that shared it would lose samples."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        self.left = share_of(list(range(self.size)))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


class Uneven(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        worker = info.id if info else 0
        return iter(range(100 * worker, 100 * worker + (9, 2, 14)[worker]))


class ShuffledGlobally(IterableDataset):
    """Right in processes, where each worker has global generators of its own."""

    def __iter__(self):
        info = get_worker_info()
        if info is not None:
            torch.manual_seed(info.seed - info.id)
        yield from share_of(torch.randperm(23).tolist())
