"""Where threads may give other batches than processes, the loader says so, and names the cure."""

import functools
import os
import random
import signal
import threading
import weakref
from unittest import mock

import numpy
import pytest
import torch
from loader_support import Calls, Sharded, draw_from_all, nothing_is_left, plain, seed_all  # noqa: F401
from torch.utils import data

from support import wait_until
from unhang.torch import DataLoader, compare_workers, sample_generator

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning", "ignore:This (DataLoader will|process)"),
]
CURE = '.*multiprocessing_context="fork"'
RNG = numpy.random.default_rng(0)
shard = None


@pytest.fixture(autouse=True)
def workers_wait_for_the_trainer(monkeypatch):
    monkeypatch.setattr("unhang.torch._loader.threads.hazards._HOLD_SECONDS", 60)


class Masks:
    generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return torch.rand(len(samples), generator=self.generator)


class Letters:
    def __init__(self):
        self.file = open(__file__, "rb")  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def __len__(self):
        return 9

    def __getitem__(self, index):
        self.file.seek(index)
        return self.file.read(1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"dataset": Calls(9, lambda _: random.random())}, "global generator of random"),
        (lambda: {"collate_fn": lambda _: numpy.random.rand()}, "generator of numpy.random"),
        (lambda: {"collate_fn": Masks()}, "share the random generator collate_fn.generator"),
        (lambda: {"dataset": Sharded(9), "collate_fn": Masks()}, "collate_fn.generator"),
        (lambda: {"dataset": Calls(9, lambda _: RNG.random())}, "generator dataset.function.RNG"),
        (lambda: {"dataset": Letters()}, "share the open file dataset.file"),
    ],
)
def test_what_threads_share_is_warned_of_once(make, words):
    loader = DataLoader(**{"dataset": range(9), "num_workers": 2, **make()})
    with pytest.warns(UserWarning, match=words + CURE) as caught:
        assert len([*loader, *loader]) == 18
    assert [warning.filename for warning in caught if warning.category is UserWarning] == [__file__]


def test_safe_code_and_a_trainer_that_draws_get_no_warning():
    generator = torch.Generator()
    dataset = Calls(20, lambda _: torch.rand((), generator=sample_generator()))
    dataset.unused, dataset.samplers = random.Random(), generator
    batches = iter(DataLoader(dataset, shuffle=True, generator=generator, num_workers=2))
    draw_from_all()
    assert len([draw_from_all() for _ in batches]) == 20


def test_a_trainer_that_does_not_ask_is_still_read_ahead_for(monkeypatch):
    monkeypatch.setattr("unhang.torch._loader.threads.hazards._HOLD_SECONDS", 0.01)
    loaded = []
    with iter(DataLoader(Calls(9, loaded.append), None, num_workers=1)):
        wait_until(lambda: len(loaded) == 2, "the read-ahead")


def set_global(worker):
    global shard
    shard = worker


def set_variable(name, worker):
    os.environ[name] = str(worker)


class ByGlobal(data.IterableDataset):
    def __iter__(self):
        return iter(range(shard, 6, 2))


class ByVariable(data.IterableDataset):
    def __iter__(self):
        return iter(range(int(os.environ["SHARD"]), 6, 2))


@pytest.mark.parametrize(
    ("dataset", "initialize", "words"),
    [
        (ByGlobal(), set_global, "the global shard"),
        (ByVariable(), functools.partial(set_variable, "SHARD"), "environment variable SHARD"),
    ],
)
def test_a_split_by_what_a_process_has_once_is_stopped(dataset, initialize, words):
    options = {"batch_size": None, "num_workers": 2, "worker_init_fn": initialize}
    with mock.patch.dict(os.environ):
        with pytest.raises(RuntimeError, match=f"{words}.*the same samples{CURE}"):
            iter(DataLoader(dataset, **options))
        assert list(DataLoader(dataset, multiprocessing_context="fork", **options)) == [*range(6)]


def test_other_globals_of_worker_init_fn_are_warned_of():
    with pytest.warns(UserWarning, match=f"the global shard.*may change{CURE}"):
        assert len(list(DataLoader(range(3), num_workers=2, worker_init_fn=set_global))) == 3


class Logs(Sharded):
    def __iter__(self):
        self.shard = shard
        return iter(range(data.get_worker_info().id, 6, 2))


class HasItsOwn(Sharded):
    shard = 0

    def __iter__(self):
        return iter([self.shard])


@pytest.mark.parametrize("dataset", [Logs(6), HasItsOwn(6)])
def test_a_global_that_splits_nothing_stops_nothing(dataset):
    with pytest.warns(UserWarning, match="the global shard"):
        assert list(DataLoader(dataset, num_workers=2, worker_init_fn=set_global))


def test_code_that_needs_a_main_thread_is_told_of_processes():
    dataset = Calls(1, lambda _: signal.signal(signal.SIGALRM, signal.SIG_DFL))
    with pytest.raises(ValueError) as caught:
        list(DataLoader(dataset, num_workers=1))
    notes = [*getattr(caught.value, "__notes__", ()), str(caught.value.__cause__)]
    assert "needs a process of its own: pass multiprocessing_context" in notes[0]


def test_the_comparison_finds_equal_batches_and_changes_nothing():
    def sample(index):
        return {"x": torch.tensor([index, torch.nan]), "name": str(index)}

    seed_all(0)
    expected = plain(batch["x"][:, 0] for batch in DataLoader(Calls(20, sample), 2, True))
    seed_all(0)
    loader = DataLoader(Calls(20, sample), 2, shuffle=True, num_workers=2)
    found = compare_workers(loader, batches=6)
    assert (found.same, found.repeatable, found.batches, found.warnings) == (True, True, 6, ())
    assert found.faster == (0 < found.thread_seconds < found.process_seconds)
    assert "the same 6 batches" in str(found)
    assert plain(batch["x"][:, 0] for batch in loader) == expected


@pytest.mark.parametrize(
    ("sample", "words"),
    [
        (lambda i: {"x": [i, i > 1 and random.random()]}, "differ (batch['x'][1] of batch 2)"),
        (lambda _: random.SystemRandom().random(), "Even two runs on processes differ"),
        (lambda _: 1 // (threading.current_thread() is threading.main_thread()), "ZeroDivision"),
    ],
)
def test_the_comparison_says_what_differs(sample, words):
    found = compare_workers(data.DataLoader(Calls(3, sample), None, num_workers=1))
    assert not found.same and words in str(found)


def test_the_comparison_refuses_what_it_cannot_compare():
    for loader, words in [([1], "not list"), (DataLoader([1]), "num_workers is 0")]:
        with pytest.raises((TypeError, ValueError), match=words):
            compare_workers(loader)
