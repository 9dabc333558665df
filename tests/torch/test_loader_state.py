"""A resumed loader goes on at the next batch not yet consumed, whatever the new random state."""

import itertools
import json
import random
import threading

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from loader_support import (
    Calls,
    Sharded,
    ShuffledGlobally,
    Uneven,
    nothing_is_left,  # noqa: F401
    plain,
    seed_all,
    share_of,
    through_a_file,
)
from torch.utils import data

from support import ROOT, wait_until
from unhang.torch import DataLoader, sample_seed
from unhang.torch._loader.history import History

pytestmark = [
    pytest.mark.every_torch,
    pytest.mark.filterwarnings("ignore:the DataLoader's workers"),
]


class OwnGenerators:
    """Moves on by itself from epoch to epoch."""

    def __init__(self):
        self.epoch = 0
        self.rng = numpy.random.default_rng(random.getrandbits(32))

    def __iter__(self):
        self.epoch += 1
        return iter(numpy.roll(self.rng.permutation(11), self.epoch).tolist())


class ShufflesItsShare(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(3)

    def __iter__(self):
        share = share_of(list(range(11)))
        self.rng.shuffle(share)
        return iter(random.sample(share, len(share)))


class GlobalGenerators:
    def __iter__(self):
        return ((random.randrange(11) + numpy.random.randint(11)) % 11 for _ in range(11))


class ShufflesAtOnce:
    def __iter__(self):
        return iter(random.sample(range(11), 11))


class Stateful(data.IterableDataset):
    def __init__(self):
        self.at = 0

    def __iter__(self):
        items = share_of(range(11))
        while self.at < len(items):
            self.at += 1
            yield items[self.at - 1]
        self.at = 0

    def state_dict(self):
        return {"at": torch.tensor(int(self.at))}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class ShufflesItself(data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(random.getrandbits(32))

    def __iter__(self):
        return iter(share_of(self.rng.sample(range(11), 11)))


def seeded():
    return torch.Generator().manual_seed(random.getrandbits(32))


CASES = {
    "shuffled": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": seeded()},
    "generator, whole batches": lambda: {
        "dataset": range(4),
        "shuffle": True,
        "generator": seeded(),
    },
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(11), 11)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(11), 2, 1)},
    "own generators": lambda: {"sampler": OwnGenerators()},
    "own generators, unbatched": lambda: {"sampler": OwnGenerators(), "batch_size": None},
    "global generators": lambda: {"sampler": GlobalGenerators()},
    "global shuffle, unbatched": lambda: {"sampler": ShufflesAtOnce(), "batch_size": None},
    "random transform": lambda: {"dataset": Calls(11, lambda _: sample_seed()), "shuffle": True},
    "iterable": lambda: {"dataset": Sharded(11)},
    "iterable, uneven": lambda: {"dataset": Uneven(), "batch_size": 4},
    "iterable, shuffled": lambda: {"dataset": ShuffledGlobally(), "batch_size": 5},
    "iterable, own shuffles": lambda: {"dataset": ShufflesItsShare()},
    "iterable, stateful": lambda: {"dataset": Stateful(), "batch_size": 3},
}


def make(**options):
    return DataLoader(**{"dataset": range(11), "batch_size": 2, **options})


def train(loader, checkpoint=lambda done: None, step=lambda: None):
    seen = []
    checkpoint(0)
    for epoch in range(loader.epoch, 3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        batches = iter(loader)
        checkpoint(len(seen))
        for batch in batches:
            seen.append((epoch, plain([batch]), step()))
            checkpoint(len(seen))
        checkpoint(len(seen))
    return seen


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "workers",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}],
    ids=["inline", "threads", "persistent"],
)
def test_resumes_from_every_place_under_another_seed(case, workers):
    seed_all(1)
    loader = make(**CASES[case](), **workers)
    states = []
    whole = train(loader, lambda done: states.append((done, loader.state_dict())))
    for done, state in states[: len(states) * 2 // 3]:
        seed_all(1000 + done)
        resumed = make(**CASES[case](), **workers)
        resumed.load_state_dict(through_a_file(state))
        assert resumed.state_dict() == state
        assert train(resumed) == whole[done:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_trainer_that_restores_the_global_generator_gets_the_same_numbers(workers):
    dropout = lambda: torch.rand(()).item()
    seed_all(1)
    loader = make(shuffle=True, num_workers=workers)
    states = []
    save = lambda done: states.append((done, loader.state_dict(), torch.get_rng_state()))
    whole = train(loader, save, dropout)
    for done, state, generator in states:
        seed_all(99)
        resumed = make(shuffle=True, num_workers=2 - workers)
        resumed.load_state_dict(state)
        torch.set_rng_state(generator)
        assert train(resumed, step=dropout) == whole[done:]


@pytest.mark.parametrize("case", ["shuffled", "global generators", "iterable, shuffled"])
def test_resumes_again_after_every_batch(case):
    seed_all(1)
    loader = make(**CASES[case](), num_workers=2)
    state = loader.state_dict()
    whole = [batch for _ in range(2) for batch in plain(loader)]
    seen = []
    for attempt in range(len(whole) + 1):
        seed_all(attempt + 50)
        loader = make(**CASES[case](), num_workers=2)
        loader.load_state_dict(json.loads(json.dumps(state)))
        seen += plain(itertools.islice(loader, 1))
        state = loader.state_dict()
    assert seen == whole


def test_resuming_leaves_the_trainers_generators_alone_and_loads_no_sample_twice():
    loader = make(shuffle=True, num_workers=2)
    consumed = plain(itertools.islice(loader, 4))
    state, loaded = loader.state_dict(), []
    seed_all(3)
    before = torch.get_rng_state(), random.getstate()
    resumed = make(dataset=Calls(11, lambda i: loaded.append(i) or i), shuffle=True)
    resumed.load_state_dict(state)
    list(resumed)
    assert sorted([*loaded, *itertools.chain(*consumed)]) == list(range(11))
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_iterable_datasets_own_generator_is_restored_for_later_epochs(workers):
    loader = make(dataset=ShufflesItself(), batch_size=4, num_workers=workers)
    states = []
    whole = train(loader, lambda done: states.append((done, loader.state_dict())))
    for done, state in states[:7]:
        resumed = make(dataset=ShufflesItself(), batch_size=4, num_workers=workers)
        resumed.load_state_dict(state)
        assert train(resumed) == whole[done:]


@pytest.mark.filterwarnings("error")
def test_a_pass_inside_an_epoch_does_not_move_the_place_in_silence():
    loader = make()
    first_look = iter(loader)  # kept, as in PyTorch's tutorials
    next(first_look)
    with iter(loader) as epoch:
        next(epoch), next(epoch)
        assert loader.state_dict()["consumed"] == 2
        list(loader)
        with pytest.warns(UserWarning, match="use a second loader"):
            loader.state_dict()


def test_a_dataset_with_state_is_not_read_again():
    class Counted(Stateful):
        def __iter__(self):
            return (read.append(item) or item for item in super().__iter__())

    read = []
    loader = make(dataset=Counted())
    next(itertools.islice(loader, 3, None))
    resumed = make(dataset=Counted())
    resumed.load_state_dict(loader.state_dict())
    read.clear()
    assert plain(resumed) == [[8, 9], [10]]
    assert read == [8, 9, 10]


def test_read_ahead_does_not_reach_a_state_that_the_dataset_has_kept():
    class KeepsItsState(Stateful):
        def load_state_dict(self, state):
            self.at = state["at"]  # a tensor, which `+=` changes in place

        def __iter__(self):
            return (read.append(item) or item for item in super().__iter__())

    seen, state = [], None
    for count in (2, 1, 99):
        read = []
        loader = make(dataset=KeepsItsState(), batch_size=None, num_workers=2)
        if state is not None:
            loader.load_state_dict(state)
        with iter(loader) as batches:
            seen += itertools.islice(batches, count)
            wait_until(lambda read=read: any(item % 2 for item in read), "worker 1 to read ahead")
        state = loader.state_dict()
    assert seen == list(range(11))


def test_out_of_order_batches_are_neither_lost_nor_repeated():
    go = threading.Event()
    dataset = Calls(11, lambda i: (i != 1 or go.wait(30)) and i)
    loader = make(dataset=dataset, batch_size=None, num_workers=2, in_order=False)
    batches = iter(loader)
    seen = [next(batches) for _ in range(5)]
    state = loader.state_dict()
    go.set()
    loader.load_state_dict(state)
    assert 1 not in seen
    assert sorted(seen + list(loader)) == list(range(11))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_failed_batch_is_tried_again_unless_the_trainer_went_on(workers):
    loader = make(dataset=Calls(11, lambda i: i + 0 // (i - 3)), num_workers=workers)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    at_failure = loader.state_dict()
    next(batches)
    for state, expected in ((at_failure, [2, 3]), (loader.state_dict(), [6, 7])):
        resumed = make()
        resumed.load_state_dict(state)
        assert plain(resumed)[0] == expected


def test_a_sampler_that_cannot_repeat_itself_is_an_error_unless_not_strict():
    def unrepeatable():
        return random.SystemRandom().sample(range(10_000), 12)

    loader = make(dataset=range(10_000), sampler=unrepeatable())
    next(iter(loader))
    state = loader.state_dict()
    resumed = make(dataset=range(10_000), sampler=unrepeatable())
    resumed.load_state_dict(state)
    with pytest.raises(ValueError, match=r"does not repeat.*strict=False"):
        list(resumed)
    resumed.load_state_dict(state, strict=False)
    assert len(list(resumed)) == 5


def test_rank_zeros_state_serves_every_rank_of_a_distributed_sampler(monkeypatch):
    def for_rank(rank):
        monkeypatch.setattr(History, "rank", staticmethod(lambda: rank))
        return make(sampler=data.DistributedSampler(range(11), 2, rank))

    loader = for_rank(0)
    loader.sampler.set_epoch(4)
    next(iter(loader))
    state = loader.state_dict()
    expected, resumed = for_rank(1), for_rank(1)
    expected.sampler.set_epoch(4)
    resumed.load_state_dict(state)
    assert plain(resumed) == plain(expected)[1:]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_state_goes_through_a_distributed_checkpoint(tmp_path):
    loader = make(shuffle=True)
    batches = iter(loader)
    next(batches)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    resumed = make(shuffle=True)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert plain(resumed) == plain(batches)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: None, "takes the dict.*not NoneType"),
        (lambda state: {"loader": state}, r"not the state.*\['loader'\]"),
        (lambda state: state | {"version": 3}, "version 3, newer.*upgrade unhang"),
        (lambda state: state | {"version": "one"}, "damaged.*earlier checkpoint"),
        (lambda state: state | {"consumed": -1}, "damaged.*earlier checkpoint"),
        (lambda state: state | {"detail": state["detail"][:-9]}, "damaged"),
        (lambda state: state | {"epoch": torch.zeros(2)}, "damaged"),
        (lambda state: state | {"checksum": torch.zeros(2)}, "damaged"),
        (lambda state: state | {"format": numpy.zeros(2)}, "damaged"),
        (lambda state: {k: v for k, v in state.items() if k != "epoch"}, "no 'epoch'"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(damage, message):
    loader = make()
    batches = iter(loader)
    next(batches)
    with pytest.raises((TypeError, ValueError), match=message):
        loader.load_state_dict(damage(loader.state_dict()))
    assert len(list(batches)) == 5


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        ({}, {"dataset": range(12)}, "dataset size 11, but this loader has dataset size 12"),
        ({}, {"batch_size": 3}, "batch_size 2, but this loader has batch_size 3"),
        ({}, {"dataset": Sharded(11)}, "map-style, but.*iterable"),
        ({"dataset": Sharded(11)}, {"dataset": Sharded(11), "num_workers": 2}, "num_workers 0"),
        ({"dataset": Sharded(11)}, {"dataset": Sharded(1)}, "2 samples into.*now has 1"),
        (
            {
                "sampler": data.DistributedSampler(range(11), 2, 0),
                "num_workers": 1,
                "in_order": False,
            },
            {"sampler": data.DistributedSampler(range(11), 3, 0)},
            "num_replicas 2",
        ),
    ],
)
def test_the_state_of_another_loader_is_refused(saved, other, message):
    loader, resumed = make(**saved), make(**other)
    next(iter(loader))
    with pytest.raises(ValueError, match=message):
        resumed.load_state_dict(loader.state_dict())
        list(resumed)


@pytest.mark.parametrize("case", ["random transform", "own generators", "iterable, stateful"])
def test_a_stored_version_1_state_still_resumes(case):
    stored = json.loads((ROOT / "tests/formats/loader_state_v1.json").read_text())[case]
    loader = make(**CASES[case](), num_workers=2)
    loader.load_state_dict(stored["state"])
    assert plain(loader) + plain(loader) == stored["batches that follow"]


STORED_2 = {
    "dealt anew": lambda: {"sampler": data.DistributedSampler(range(11), 2, 0)},
    "iterable, processes": lambda: {
        "dataset": ShufflesItsShare(),
        "num_workers": 1,
        "multiprocessing_context": "fork",
        "persistent_workers": True,
    },
    "iterable, between epochs": lambda: {"dataset": Stateful(), "num_workers": 1},
}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("case", STORED_2)
def test_a_stored_version_2_state_still_resumes(case):
    stored = json.loads((ROOT / "tests/formats/loader_state_v2.json").read_text())[case]
    loader = make(**STORED_2[case]())
    loader.load_state_dict(stored["state"])
    assert plain(loader) + plain(loader) == stored["batches that follow"]
    loader.close()
