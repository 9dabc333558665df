"""Worker processes report what goes wrong, stop at once, and never outlive their rank."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback

import pytest
import torch
from loader_support import Calls, Sharded, nothing_is_left  # noqa: F401
from torch.utils import data

import unhang
from support import clean_env, has_ended, wait_until
from unhang.torch import DataLoader, sample_seed

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def no_worker_is_left():
    others = set(multiprocessing.active_children())
    yield
    # A killed worker needs a core to die on, and the loader waits only briefly for that.
    wait_until(lambda: set(multiprocessing.active_children()) <= others, "the workers to end", 5)


def make(dataset, batch_size=None, **options):
    options = {"num_workers": 2, "multiprocessing_context": "fork", **options}
    return DataLoader(dataset, batch_size, **options)


@pytest.mark.every_torch
def test_a_worker_is_a_process_with_the_users_dataset_and_the_loaders_sample_seeds():
    def sample(_):
        info = data.get_worker_info()
        return os.getpid(), info.id, info.dataset is dataset, sample_seed()

    dataset, runs = Calls(4, sample), []
    for context in ("fork", None):
        torch.manual_seed(0)
        runs.append(list(zip(*make(dataset, multiprocessing_context=context), strict=True)))
    pids, ids, is_own, seeds = runs[0]
    assert len({*pids, os.getpid()}) == 3 and ids == (0, 1, 0, 1) and all(is_own)
    assert seeds == runs[1][3]


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


def test_an_error_or_a_batch_that_cannot_be_sent_arrives_in_its_place():
    def corrupt_sample(index):
        if index in (1, 2, 3):
            raise {1: KeyError("label"), 2: SystemExit(0), 3: NeedsTwo("odd", "one")}[index]
        return threading.Lock() if index == 4 else index

    batches = iter(make(Calls(6, corrupt_sample)))
    assert next(batches) == 0
    for kind, words in [
        (KeyError, ["in corrupt_sample", "at index 1 "]),
        (RuntimeError, ["SystemExit was raised"]),
        (RuntimeError, ["NeedsTwo: odd one", "at index 3 "]),
        (TypeError, ["cannot pickle", "as worker 0 sent a batch"]),
    ]:
        with pytest.raises(kind) as caught:
            next(batches)
        assert all(word in "".join(traceback.format_exception(caught.value)) for word in words)
    assert list(batches) == [5]


def test_an_error_of_worker_init_fn_ends_the_pass():
    with iter(make(range(4), worker_init_fn=lambda worker: 1 // worker)) as batches:
        with pytest.raises(ZeroDivisionError):
            next(batches)
        with pytest.raises(RuntimeError, match="worker_init_fn failed in worker 0"):
            next(batches)


@pytest.mark.parametrize(
    ("die", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal: Killed"),
        (lambda: os._exit(0), "exit code 0"),
    ],
)
def test_a_death_is_raised_by_next_alone_and_the_state_resumes_at_its_batch(die, words):
    may_die, has_died = FORK.Semaphore(0), FORK.RawValue("b")

    def sample(index):
        if index == 3 and not has_died.value and may_die.acquire(timeout=60):
            has_died.value = True
            die()
        return index, os.getpid()

    loader = make(Calls(8, sample), persistent_workers=True)
    batches = iter(loader)
    pid = list(itertools.islice(batches, 3))[1][1]
    may_die.release()
    wait_until(lambda: has_ended(pid), "the worker's death")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=rf"\(pid {pid}\).*{words}.*worker 1"):
            next(batches)
    loader.load_state_dict(loader.state_dict())
    assert [index for index, _ in loader] == [3, 4, 5, 6, 7]
    loader.close()


@pytest.mark.every_torch
@pytest.mark.parametrize("ending", ["FINISH", "UNWIND", "DYING"])
def test_a_worker_is_asked_to_stop_then_unwound_then_killed(monkeypatch, ending):
    # The step that is to end it gets all the time that a busy machine may need.
    monkeypatch.setattr(f"unhang.torch._loader.processes.group._{ending}_SECONDS", 60)
    is_stuck, unwound = FORK.Semaphore(0), FORK.RawValue("b")

    class Endless(data.IterableDataset):
        def __iter__(self):
            try:
                yield os.getpid()
                if ending == "DYING":
                    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                is_stuck.release()
                yield from itertools.count() if ending == "FINISH" else [threading.Event().wait()]
            finally:
                unwound.value = True

    batches = iter(make(Endless(), num_workers=1))
    pid = next(batches)
    assert is_stuck.acquire(timeout=60)
    del batches
    assert has_ended(pid) and unwound.value == (ending != "DYING")


def test_a_timeout_and_ctrl_c_lose_no_batch_and_a_cancel_is_an_error():
    begun, go = FORK.Semaphore(0), FORK.Event()
    loader = make(Calls(4, lambda i: begun.release() or (go.wait(60) and i)), timeout=0.05)
    batches = iter(loader)
    with pytest.raises(RuntimeError, match=r"timed out after 0.05 seconds, waiting for batch 0"):
        next(batches)
    assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
    for worker in batches._group._stock._workers:
        os.kill(worker.pid, signal.SIGINT)
    go.set()
    batches._epoch._mail._timeout = None
    assert list(batches) == [0, 1, 2, 3]

    with iter(make(range(1000))) as batches, pytest.raises(unhang.Cancelled):
        unhang.cancel_all()
        list(batches)


@pytest.mark.parametrize("iterable", [False, True])
def test_out_of_order_passes_a_slow_batch_and_resumes(iterable):
    go = FORK.RawValue("b")

    def sample(index):
        wait_until(lambda: index != 1 or go.value, "leave to load")
        return index

    class Slow(Sharded):
        def __next__(self):
            return sample(super().__next__())

    loader = make(Slow(12) if iterable else Calls(12, sample), in_order=False)
    batches = iter(loader)
    early = [next(batches) for _ in range(5)]
    go.value = True
    loader.load_state_dict(loader.state_dict())
    assert 1 not in early and sorted([*early, *loader]) == list(range(12))


@pytest.mark.every_torch
def test_persistent_workers_serve_the_next_pass_after_a_break():
    loader = make(Calls(6, lambda index: (index, os.getpid())), persistent_workers=True)
    first = iter(loader)
    pid = next(first)[1]
    indices, pids = zip(*loader, strict=True)
    assert indices == (0, 1, 2, 3, 4, 5) and pids[0] == pid
    with pytest.raises(unhang.Cancelled, match="a newer one has taken its workers"):
        next(first)
    loader.close()


def test_a_worker_that_ends_as_it_writes_leaves_no_thread():
    is_writing = FORK.Semaphore(0)

    def write_half(_):
        replies = sys._getframe()
        while "data_queue" not in replies.f_locals:
            replies = replies.f_back
        os.write(replies.f_locals["data_queue"]._writer.fileno(), b"\0\1\0\0half")
        is_writing.release()
        threading.Event().wait()

    with iter(make(range(1), num_workers=1, worker_init_fn=write_half)):
        assert is_writing.acquire(timeout=60)
    wait_until(lambda: not unhang.census(), "the thread that was receiving")


def test_a_death_is_noticed_while_another_worker_keeps_up():
    class Endless(data.IterableDataset):
        def __iter__(self):
            return itertools.count() if data.get_worker_info().id == 0 else os._exit(3)

    with iter(make(Endless(), in_order=False)) as batches:
        with pytest.raises(RuntimeError, match="exit code 3"):
            wait_until(lambda: next(batches) is None, "the error")


def test_an_error_of_the_samplers_costs_no_batch_that_was_loaded():
    sampler = map(lambda index: index + 0 // (index - 2), range(5))  # noqa: C417
    batches = iter(make(range(5), sampler=sampler, num_workers=1))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [0, 1, 3, 4]


RANK = """
import os, sys, threading, torch, unhang.torch

class Stuck(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        return os.getpid() if index == 0 else threading.Event().wait()

if __name__ == "__main__":
    kept = []
    for context in ("fork", "spawn"):
        loader = unhang.torch.DataLoader(Stuck(), num_workers=1, multiprocessing_context=context)
        kept.append(iter(loader))
        print(next(kept[-1]).item(), flush=True)
    threading.Event().wait()
"""


def test_busy_workers_die_with_their_rank(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    command = [sys.executable, tmp_path / "rank.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_env()) as rank:
        try:
            pids = [int(rank.stdout.readline()) for _ in range(2)]
            assert not any(map(has_ended, pids))
        finally:
            rank.kill()
    wait_until(lambda: all(map(has_ended, pids)), "the workers to end")
