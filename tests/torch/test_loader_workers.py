"""Threads share what processes copy. None of that may cost a sample, or reach the trainer."""

import concurrent.futures
import copy
import ctypes
import multiprocessing
import pickle
import random
import threading
import traceback

import numpy
import pytest
import torch
from loader_support import (
    Calls,
    Sharded,
    draw_from_all,
    nothing_is_left,  # noqa: F401
    plain,
    seed_all,
    share_of,
)
from torch.utils import data
from torch.utils.data import get_worker_info

import unhang
from support import run_python, wait_until
from unhang.compat import threaded_generator
from unhang.torch import DataLoader, sample_generator, sample_seed

pytestmark = [pytest.mark.every_torch, pytest.mark.filterwarnings("ignore:This DataLoader will")]


def test_worker_info_is_per_thread_however_it_was_imported():
    together = threading.Barrier(3)

    def sample(_):
        together.wait(30)
        info = get_worker_info()
        assert info is data.get_worker_info() is data._utils.worker.get_worker_info()
        assert info.dataset is dataset and not multiprocessing.active_children()
        return info.id, info.num_workers, info.seed - info.id

    dataset = Calls(3, sample)
    seen = []
    for batch in DataLoader(dataset, None, num_workers=3):
        assert get_worker_info() is None
        seen.append(batch)
    assert sorted(seen) == [[index, 3, seen[0][2]] for index in range(3)]
    assert list(DataLoader(Calls(1, lambda _: get_worker_info()), None)) == [None]
    assert plain(data.DataLoader(Sharded(4), 2, num_workers=2)) == [[0, 2], [1, 3]]


def in_a_thread(samples):
    with concurrent.futures.ThreadPoolExecutor(1) as helper:
        return helper.submit(list, samples).result()


class ReadByHelper(data.IterableDataset):
    """Asks which worker it is only on a thread of its own, as it may in a process."""

    def __init__(self, helper):
        self.helper = helper

    def share(self):
        yield from share_of(range(9))

    def __iter__(self):
        yield from self.helper(self.share())


@pytest.mark.parametrize(
    "helper",
    [in_a_thread, unhang.prefetch, lambda samples: in_a_thread(threaded_generator(samples))],
)
def test_a_thread_that_a_worker_starts_belongs_to_that_worker(helper):
    assert list(DataLoader(ReadByHelper(helper), None, num_workers=3)) == list(range(9))
    assert in_a_thread(get_worker_info() for _ in [0]) == [None]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:a DataLoader's thr")
def test_a_stock_loader_inside_a_worker_has_workers_of_its_own():
    inner = data.DataLoader(Sharded(4), None, num_workers=2, multiprocessing_context="fork")
    assert list(DataLoader(Calls(1, lambda _: list(inner)), None, num_workers=1)) == [[0, 1, 2, 3]]


class TakesTurns(data.IterableDataset):
    def __init__(self):
        self.lock, self.taken = multiprocessing.Lock(), multiprocessing.RawValue("i")
        self.size = multiprocessing.Value("i", 9)

    def __iter__(self):
        while True:
            with self.lock:
                self.taken.value = taken = self.taken.value + 1
            if taken > self.size.value:
                return
            yield taken - 1


def test_what_processes_would_share_is_not_copied():
    assert sorted(DataLoader(TakesTurns(), None, num_workers=3)) == list(range(9))


class Span(data.IterableDataset):
    first, step = 0, 1

    def split(self, worker):
        self.first, self.step = worker, 3

    def __iter__(self):
        return iter(range(self.first, 10, self.step))


@pytest.mark.parametrize("reach", ["worker info", "method", "closure"])
def test_worker_init_fn_changes_only_its_own_copy(reach):
    dataset = Span()
    initialize = {
        "worker info": lambda worker: get_worker_info().dataset.split(worker),
        "method": dataset.split,
        "closure": lambda worker: dataset.split(worker),
    }[reach]
    loader = DataLoader(dataset, None, num_workers=3, worker_init_fn=initialize)
    assert list(loader) == list(loader) == list(range(10))
    assert vars(dataset) == {}


def test_worker_init_fn_sees_a_workers_seeds_and_leaves_the_trainers():
    def initialize(worker):
        get_worker_info().dataset.drawn = torch.initial_seed(), *draw_from_all()
        seen[worker] = get_worker_info().dataset.drawn
        seed_all(123)

    def run(kind, **options):
        seed_all(5)
        gpu_seed = torch.cuda._lazy_seed_tracker.get_calls()
        dataset = Calls(2, lambda _: getattr(get_worker_info().dataset, "drawn", ()))
        batches = list(kind(dataset, None, num_workers=2, worker_init_fn=initialize))
        assert torch.cuda._lazy_seed_tracker.get_calls() == gpu_seed
        return batches, (torch.initial_seed(), draw_from_all())

    seen = {}
    per_worker, trainers = run(data.DataLoader)
    assert run(DataLoader)[1] == trainers
    assert [list(seen[0]), list(seen[1])] == per_worker


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_set_up_once_an_epoch_unless_they_persist(persistent):
    started = []
    options = {"worker_init_fn": started.append, "persistent_workers": persistent}
    loader = DataLoader(Sharded(6), None, num_workers=2, **options)
    next(iter(loader))
    assert list(loader) == list(range(6))
    assert started == [0, 1] * (1 if persistent else 2)
    assert list(pickle.loads(pickle.dumps(copy.copy(loader)))) == list(range(6))
    loader.close()
    wait_until(lambda: not unhang.census(), "the workers to end")
    assert list(loader) == list(range(6))


def test_a_second_pass_never_cuts_the_first_short_in_silence():
    loader = DataLoader(range(9), None, num_workers=2, persistent_workers=True)
    assert list(zip(loader, loader, strict=True)) == [(index, index) for index in range(9)]
    loader = DataLoader(Sharded(9), None, num_workers=2, persistent_workers=True)
    first, second = iter(loader), iter(loader)
    with pytest.raises(RuntimeError, match="a newer one has taken its workers"):
        next(first)
    assert list(second) == list(range(9))
    unfinished = iter(loader)
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="a state was loaded"):
        next(unfinished)
    loader.cycle = loader
    assert list(loader) == list(range(9))


class ReadsItsSeed(data.IterableDataset):
    def __iter__(self):
        yield torch.initial_seed()
        yield torch.initial_seed()


@pytest.mark.parametrize("initialize", [None, lambda worker: torch.manual_seed(7 + worker)])
def test_the_initial_seed_is_each_workers_own(initialize):
    seeds = []
    for kind in (data.DataLoader, DataLoader):
        torch.manual_seed(1)
        seeds.append(list(kind(ReadsItsSeed(), None, num_workers=3, worker_init_fn=initialize)))
        assert torch.initial_seed() == 1
    assert seeds[0] == seeds[1]
    is_own = Calls(4, lambda _: torch.initial_seed() == get_worker_info().seed)
    assert all(DataLoader(is_own, None, num_workers=2))


def test_copies_share_what_is_large_and_cannot_change(tmp_path):
    numpy.arange(8).tofile(tmp_path / "tokens")
    dataset = Calls(2, int)
    dataset.mapped = numpy.memmap(tmp_path / "tokens", dtype=int, mode="r")
    dataset.large, dataset.order, dataset.module = torch.zeros(1 << 20), numpy.arange(4), numpy
    dataset.paths = [(str(index), index) for index in range(1000)]
    dataset.nested = [[index] for index in range(1000)]
    copies = []
    keep = lambda _: copies.append(get_worker_info().dataset)
    list(DataLoader(dataset, num_workers=2, worker_init_fn=keep))

    first, second = copies
    assert first.mapped is dataset.mapped
    assert torch._C._data_address(first.large) == torch._C._data_address(second.large)
    first.large += 1
    first.order[0] = 9
    first.paths.clear()
    first.nested[0].clear()
    for other in (second, dataset):
        assert (other.large.sum(), other.order[0]) == (0, 0)
        assert (len(other.paths), other.nested[0]) == (1000, [0])


@pytest.mark.parametrize("iterable", [False, True])
def test_a_dataset_that_cannot_be_copied_is_refused(iterable):
    dataset = Sharded(4) if iterable else Calls(4, int)
    dataset.lock = threading.Lock()
    loader = DataLoader(dataset, num_workers=2, worker_init_fn=None if iterable else int)
    with pytest.raises(TypeError, match=r"own copy.*cannot be copied.*lock.*num_workers=0"):
        iter(loader)
    assert len(list(DataLoader(dataset))) == 4


def test_workers_use_one_math_thread_and_the_trainer_keeps_its_own():
    openmp = ctypes.CDLL(torch._C.__file__)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        sample = lambda _: (torch.ones(1 << 17).sum(), openmp.omp_get_max_threads())[1]
        assert list(DataLoader(Calls(2, sample), None, num_workers=2)) == [1, 1]
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_the_sample_generator_depends_on_seed_epoch_and_index_alone():
    def sample(index):
        first, second = (torch.rand((), generator=sample_generator()).item() for _ in range(2))
        assert first != second and sample_seed() == sample_seed(numpy.int64(index))
        return index, first, random.Random(sample_seed()).random()

    def run(seed, **options):
        seed_all(seed)
        loader = DataLoader(Calls(9, sample), collate_fn=list, **options)
        return [sorted(each for batch in loader for each in batch) for _ in range(2)]

    epochs = run(1)
    assert run(1, batch_size=4, shuffle=True, num_workers=3) == epochs
    assert len({each[1] for epoch in epochs + run(2) for each in epoch}) == 4 * 9
    with pytest.raises(RuntimeError, match="outside"):
        sample_generator()


def test_an_iterable_dataset_gets_a_seed_for_each_sample_and_one_for_all_workers():
    class Shuffled(data.IterableDataset):
        def __iter__(self):
            for index in share_of(torch.randperm(12, generator=sample_generator(0)).tolist()):
                yield index, sample_seed()

    indices, seeds = zip(*DataLoader(Shuffled(), None, num_workers=3), strict=True)
    assert sorted(indices) == list(range(12)) != list(indices)
    assert len(set(seeds)) == 12


def story(error):
    return "".join(traceback.format_exception(error))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [KeyError, StopIteration, SystemExit])
def test_an_error_arrives_in_its_place_with_its_traceback_and_index(workers, kind):
    thrown = kind(0)

    def corrupt_sample(index):
        if index == 5:
            raise thrown
        return index

    dataset = data.Subset(Calls(9, corrupt_sample), range(8))
    batches = iter(DataLoader(dataset, 2, num_workers=workers))
    assert plain([next(batches), next(batches)]) == [[0, 1], [2, 3]]
    with pytest.raises(KeyError if kind is KeyError else RuntimeError) as caught:
        next(batches)
    assert thrown is (caught.value if kind is KeyError else caught.value.__cause__)
    assert "in corrupt_sample" in story(caught.value) and "at index 5 " in story(caught.value)
    assert plain(batches) == [[6, 7]]


def test_errors_of_iterables_collate_fn_and_worker_init_fn_say_where():
    class Broken(data.IterableDataset):
        def __iter__(self):
            yield from range(3)
            raise OSError("shard 7")

    def fail(_):
        raise OSError("no")

    for where, loader in {
        "at sample 3 of worker 0": DataLoader(Broken(), 2, num_workers=2),
        "collate_fn, for the indices [0, 1]": DataLoader(
            range(4), 2, num_workers=1, collate_fn=fail
        ),
        "worker_init_fn in worker 0": DataLoader(range(4), num_workers=3, worker_init_fn=fail),
    }.items():
        with pytest.raises(OSError) as caught:
            list(loader)
        assert where in story(caught.value)
        del caught


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"multiprocessing_context": "thread", "num_workers": 1}, "valid start method"),
        ({"multiprocessing_context": " Fork "}, "num_workers > 0"),
        ({"replay": "yes"}, "True, False or None, not 'yes'"),
        ({"timeout": 1}, "add workers"),
        ({"num_workers": -1}, "num_workers must be 0 or more, not -1"),
        ({"num_workers": "4"}, "num_workers must be an integer, not '4'"),
        ({"num_workers": 1, "prefetch_factor": 0}, "prefetch_factor must be 1 or more"),
        ({"device": "gpu"}, "device must be 'cuda'.*not 'gpu'"),
        ({"pin_memory_device": "xpu"}, "only for CUDA"),
        ({"dataset": data.datapipes.iter.IterableWrapper([1])}, "IterableDataset"),
    ],
)
def test_arguments_that_cannot_be_honoured_say_what_to_do(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        DataLoader(**{"dataset": [1], **options})


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_device_is_an_error_and_pin_memory_a_warning():
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        iter(DataLoader([1], device=" CUDA "))
    with pytest.warns(UserWarning, match="no effect") as caught:
        assert plain(list(DataLoader([1], pin_memory=True, device="cpu"))) == [[1]]
    assert caught[0].filename == __file__


def test_a_timeout_loses_no_batch():
    go = threading.Event()
    batches = iter(
        DataLoader(Calls(6, lambda i: go.wait(30) and i), None, num_workers=1, timeout=0.05)
    )
    for _ in range(2):
        with pytest.raises(
            RuntimeError, match=r"timed out after 0.05 seconds, waiting for batch 0"
        ):
            next(batches)
    go.set()
    batches._epoch._timeout = None
    assert list(batches) == list(range(6))


@pytest.mark.parametrize("dataset", [range(10_000), Sharded(10_000)], ids=["map", "iterable"])
def test_threads_end_on_break_on_close_and_at_the_end(dataset):
    loader = DataLoader(dataset, 500, num_workers=2)
    gone = lambda: wait_until(lambda: not unhang.census(), "the workers to end")
    for _ in loader:
        assert unhang.census()
        break
    gone()
    with iter(loader) as batches:
        next(batches)
    gone()
    assert list(batches) == []
    finished = iter(loader)
    assert len(list(finished)) == 20
    gone()


def test_a_cancelled_epoch_is_an_error_and_never_a_short_one():
    loader = DataLoader(range(1000), num_workers=2)
    batches = iter(loader)
    next(batches)
    unhang.cancel_all()
    with pytest.raises(unhang.Cancelled):
        list(batches)
    assert len(list(loader)) == 1000


def test_stats_tell_who_waits(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("unhang.torch._loader.iterator.perf_counter", lambda: now[0])

    def spend(seconds):
        now[0] += seconds
        return 0

    loader = DataLoader(Calls(5, lambda _: spend(3)))
    for _ in loader:
        spend(1)
    stats = loader.stats()
    assert (stats.batches, stats.first_batch_seconds, stats.wait_seconds) == (5, 3, 12)
    assert stats.waiting == 0.75


def test_fork_ctrl_c_and_exit_with_live_workers():
    result = run_python("""
        import os, signal, sys, threading, unhang
        from unhang.torch import DataLoader

        loader = DataLoader(range(100), num_workers=2, persistent_workers=True)
        batches = iter(loader)
        next(batches)
        if os.fork() == 0:
            try:
                next(batches)
            except unhang.Forked:
                print("child:", len(list(loader)), flush=True)
            os._exit(0)
        os.wait()
        print("parent:", len(list(batches)))

        class Stuck(list):
            def __getitem__(self, index):
                waiting.wait()
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait()

        waiting = threading.Event()
        stuck = iter(DataLoader(Stuck([0]), num_workers=1))
        try:
            waiting.set()
            next(stuck)
        except KeyboardInterrupt:
            print("interrupted")
        live = iter(loader)
        sys.exit(3)
    """)
    assert (result.returncode, result.stdout) == (3, "child: 100\nparent: 99\ninterrupted\n"), (
        result.stderr
    )


@pytest.mark.parametrize(
    ("torch_module", "message"),
    [("None", "pip install torch"), ("Old", "2.5.1+cpu is installed: run `pip install --upgrade")],
)
def test_a_missing_or_old_torch_says_what_to_install(torch_module, message):
    result = run_python(f"""
        import sys, types
        Old = types.SimpleNamespace(__version__="2.5.1+cpu")
        sys.modules["torch"] = {torch_module}
        import unhang.torch
    """)
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.every_torch
def test_collation_on_a_worker_sees_its_info_and_uses_no_shared_memory():
    def imitator(samples):
        assert get_worker_info() is not None
        storage = samples[0]._typed_storage()._new_shared(len(samples), device=samples[0].device)
        return torch.stack(samples, out=samples[0].new(storage))

    def nested(samples):
        return data.default_collate([sample.clone().requires_grad_() for sample in samples])

    for collate in (None, imitator, nested):
        (batch,) = DataLoader(list(torch.arange(4.0)), 4, num_workers=1, collate_fn=collate)
        assert batch.tolist() == [0, 1, 2, 3] and not batch.is_shared()


def test_an_error_that_the_trainer_never_got_is_printed_and_the_exit_is_otherwise_silent():
    result = run_python("""
        import os, sys, threading, torch, unhang.torch
        class Shards(torch.utils.data.Dataset):
            def __init__(self, message): self.message, self.passed = message, threading.Event()
            def __len__(self): return 9
            def __getitem__(self, index):
                if index == 3: self.passed.set()
                if index in (1, 2): raise OSError(self.message)
                return index
        for message in ("caught", "unseen"):
            shards = Shards(message)
            batches = iter(unhang.torch.DataLoader(shards, num_workers=1, prefetch_factor=4))
            next(batches), shards.passed.wait()
            try: message == "caught" and next(batches)
            except OSError: pass
        os.kept = batches, list(sys.modules.values())  # so that their globals are wiped first
    """)
    assert result.stderr == (
        "unhang: nobody collected a DataLoader's error, raised by the dataset, at index 1"
        " (batch 1): OSError: unseen\n"
    )
