"""A resume on another number of ranks or workers gives each unseen sample once, or says why not."""

import itertools
import json
import os
import random
import types
import warnings

import pytest
from loader_support import Sharded, nothing_is_left, plain, share_of  # noqa: F401
from torch.utils import data

from unhang.torch import DataLoader
from unhang.torch._loader.history import History

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning", "ignore:This process .* is multi-threaded"),
]


def run(monkeypatch, size, ranks, batch_size, state, steps, seed=0, drop=False, **options):
    """Every rank's batches, from one rank's state; and the state of one of them afterwards."""
    batches, states = [], []
    for rank in range(ranks):
        monkeypatch.setattr(History, "rank", staticmethod(lambda rank=rank: rank))
        sampler = data.DistributedSampler(range(size), ranks, rank, seed=seed, drop_last=drop)
        loader = DataLoader(range(size), batch_size, sampler=sampler, **options)
        if state is None:
            sampler.set_epoch(3)
        else:
            loader.load_state_dict(json.loads(json.dumps(state)))
        with iter(loader) as passing:
            taken = plain(itertools.islice(passing, steps))
        batches.append(taken if batch_size else [[sample] for sample in taken])
        states.append(loader.state_dict())
    assert len(set(map(len, batches))) == 1, "a rank would wait for the others"
    return [sample for rank in batches for batch in rank for sample in batch], states[-1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SEEDS", 30))))
def test_the_rest_of_the_epoch_is_each_unseen_sample_once(monkeypatch, seed):
    rng = random.Random(seed)
    size, batched = rng.randrange(30, 90), seed % 6 != 0
    shapes = [
        (ranks, rng.randrange(1, 5) if batched else None) for ranks in rng.sample(range(1, 6), 3)
    ]
    seen, state = [], None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for part, shape in enumerate([shapes[0], shapes[1], shapes[1], shapes[2]]):
            most = size // (shape[0] * (shape[1] or 1)) if part == 0 else 3
            steps = rng.randrange(1, max(2, most)) if part < 3 else None
            samples, state = run(monkeypatch, size, *shape, state, steps, num_workers=seed % 2)
            seen += samples
            if state["epoch"]:
                break
    assert set(seen) == set(range(size))
    assert len(seen) == size or any("come twice" in str(it.message) for it in caught)


def test_one_sample_over_costs_no_repeat_and_no_rank_a_step(monkeypatch):
    first, state = run(monkeypatch, 25, 4, 2, None, 1)
    rest, state = run(
        monkeypatch, 25, 2, 4, state, None, num_workers=2, multiprocessing_context="fork"
    )
    assert sorted(first + rest) == list(range(25))
    assert len(run(monkeypatch, 25, 2, 4, state, None)[0]) == 26  # the next epoch is as ever


def test_where_ranks_cannot_get_equal_steps_it_pads_aloud_or_drops_as_asked(monkeypatch):
    first, state = run(monkeypatch, 10, 3, 1, None, 1)
    with pytest.warns(UserWarning, match="7 samples.*2 ranks.*1 of them come twice"):
        assert len(run(monkeypatch, 10, 2, 1, state, None)[0]) == 8
    for options in ({"drop": True}, {"drop_last": True}):
        rest, _ = run(monkeypatch, 10, 2, 1, state, None, **options)
        assert len(set(first + rest)) == len(first + rest) == 9


def test_another_order_is_refused(monkeypatch):
    _, state = run(monkeypatch, 30, 3, 2, None, 2)
    with pytest.raises(ValueError, match=r"another number of ranks.*same seed"):
        run(monkeypatch, 30, 2, 2, state, None, seed=1)


@pytest.mark.parametrize("context", [None, "fork"])
def test_a_stream_finishes_its_epoch_with_the_workers_that_began_it(context):
    loader = DataLoader(Sharded(12), 2, num_workers=3)
    batches = iter(loader)
    next(batches)
    options = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True}
    resumed = DataLoader(Sharded(12), 2, **options)
    with pytest.warns(UserWarning, match="with 3 workers.*2 begin the next"):
        resumed.load_state_dict(loader.state_dict())
    assert plain(resumed) == plain(batches)
    assert plain(resumed)[:2] == [[0, 2], [1, 3]]
    resumed.close()


def test_a_stream_on_other_ranks_is_refused_or_begun_again(monkeypatch):
    loader = DataLoader(Sharded(6), 2)
    next(iter(loader))
    state = loader.state_dict()
    monkeypatch.setattr("unhang.torch._loader.history._world_size", lambda: 2)
    with pytest.raises(ValueError, match=r"one of 1 ranks.*dealt to 2.*strict=False"):
        loader.load_state_dict(state)
    loader.load_state_dict(state, strict=False)
    assert (loader.epoch, len(list(loader))) == (0, 3)


class Unseeded(data.IterableDataset):
    def __init__(self, wrap):
        self.wrap = wrap

    def __iter__(self):
        return map(self.wrap, random.SystemRandom().sample(range(10**9), 20))


def test_a_replay_that_gives_other_samples_says_so():
    def resumed(wrap, strict=True):
        loader = DataLoader(Unseeded(wrap), 4, num_workers=1)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict(), strict)
        return len(list(loader))

    with pytest.warns(UserWarning, match="did not give the samples.*a seed") as caught:
        assert resumed(int) == 4
    assert caught.pop(UserWarning).filename == __file__
    with pytest.raises(ValueError, match=r"dropped and repeated.*strict=False"):
        resumed(lambda key: {"__key__": key})
    assert resumed(lambda key: {"__key__": key}, strict=False) == 4


class Buffered(data.IterableDataset):
    """Its state counts what it has read, which is ahead of what it has given."""

    at = 0

    def __iter__(self):
        items = share_of(range(12))
        while buffer := items[self.at : self.at + 4]:
            self.at += 4
            yield from reversed(buffer)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_replay_mends_a_state_that_is_lossy():
    loader = DataLoader(Buffered(), None, num_workers=2)
    batches = iter(loader)
    next(batches)
    rests = []
    for replay in (None, True):
        resumed = DataLoader(Buffered(), None, num_workers=2, replay=replay)
        resumed.load_state_dict(loader.state_dict())
        rests.append(list(resumed))
    assert len(rests[0]) == 8 and rests[1] == list(batches)


def test_a_process_says_when_a_streams_random_numbers_do_not_resume():
    class Noisy(Buffered):
        def __iter__(self):
            return (random.random() for _ in super().__iter__())

    loader = DataLoader(Noisy(), 4, num_workers=1, multiprocessing_context="fork")
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="replay=True"):
        assert len(list(loader)) == 2


@pytest.mark.parametrize(
    ("context", "state_dict"),
    [(None, lambda self, count: {}), ("fork", lambda self: {"seek": lambda: None})],
    ids=["takes arguments", "cannot be pickled"],
)
def test_a_state_that_cannot_be_taken_costs_no_batch(context, state_dict):
    dataset = type("Odd", (Buffered,), {"state_dict": state_dict})()
    loader = DataLoader(dataset, 4, num_workers=1, multiprocessing_context=context)
    with pytest.warns(UserWarning, match="cannot be used.*read the dataset again"):
        warnings.filterwarnings("ignore", ".*left out of the loader's state")
        first = plain(itertools.islice(loader, 1))
        loader.load_state_dict(loader.state_dict())
        assert first + plain(loader) == [[3, 2, 1, 0], [7, 6, 5, 4], [11, 10, 9, 8]]


def test_the_number_of_ranks_may_be_known_only_after_the_load(monkeypatch):
    def with_ranks(count):
        monkeypatch.setattr("unhang.torch._loader.history._world_size", lambda: count)

    with_ranks(8)
    loader = DataLoader(Sharded(6), 2)
    next(iter(loader))
    state = loader.state_dict()
    with_ranks(1)
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="one of 8 ranks"):
        iter(loader)
    with_ranks(8)
    assert plain(loader) == [[2, 3], [4, 5]]


def test_a_rank_with_more_batches_than_the_saving_one_keeps_them(monkeypatch):
    loader = DataLoader(range(9), None, sampler=range(1, 9, 2), num_workers=2)
    list(itertools.islice(loader, 2))
    state = loader.state_dict()
    monkeypatch.setattr(History, "rank", staticmethod(lambda: 1))
    longer = DataLoader(range(9), None, sampler=range(0, 9, 2))
    with pytest.warns(UserWarning, match="state of rank 0"):
        longer.load_state_dict(state)
    assert list(longer) == [4, 6, 8]


class ByShard(data.IterableDataset):
    """Its state is the shard that it is in, which after an epoch is the last."""

    def __init__(self, start=0, epochs=10):
        self.start, self.shard = start, 0
        self.options = types.SimpleNamespace(epoch=epochs, rng=random.Random())

    def __iter__(self):
        start, self.start = int(self.start), type(self.start)(0)
        for self.shard in range(start, 4):
            yield self.shard

    def state_dict(self):
        return {"shard": self.shard}

    def load_state_dict(self, state):
        self.start = type(self.start)(state["shard"])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_state_from_an_epochs_end_cuts_the_next_short_only_aloud(options):
    def next_epoch(start):
        loader = DataLoader(ByShard(start), None, **options)
        resumed = DataLoader(ByShard(start, epochs=20), None, **options)
        list(loader)
        resumed.load_state_dict(loader.state_dict())
        assert resumed.dataset.options.epoch == 20
        return list(resumed)

    assert next_epoch(0) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="had 1 batches, and the one before the save had 4"):
        next_epoch("0")
