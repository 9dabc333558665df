"""The drop-ins for OLMo-core's threaded generator and Horovod's asynchronous loader."""

import gc
import itertools
import queue
import threading

import pytest
from flow_support import (  # noqa: F401
    ODD_ITEMS,
    PATIENCE,
    Background,
    Endless,
    are_same,
    native_threads,
    nothing_is_left,
)

import unhang
from support import wait_until
from unhang.compat import AsyncDataLoaderMixin, ThreadError, threaded_generator


def test_the_stock_way_strands_a_thread_on_a_full_queue():
    q = queue.Queue(1)
    producer = Background(lambda: [q.put(item) for item in (0, 1, "end")])
    assert q.get() == 0
    producer.join(0.05)
    assert producer.is_alive()
    assert [q.get(), q.get()] == [1, "end"]
    producer.outcome()


@pytest.mark.parametrize("maxsize", [1, 2, 16])
def test_an_abandoned_generator_leaves_no_thread(maxsize):
    source = Endless()
    for number in threaded_generator(iter(source), maxsize):
        if number == 3:
            wait_until(lambda: source.made > 3 + maxsize, "a full queue")
            break
    source.check_closed_by_its_thread()
    wait_until(lambda: str(source.ran_on) not in native_threads(), "the thread's end")


def test_the_generator_starts_on_the_first_next():
    items = threaded_generator(Endless(), thread_name="reader")
    assert unhang.census() == []
    assert next(items) == 0
    assert {row.name for row in unhang.census()} == {"reader"}


@pytest.mark.parametrize("maxsize", [0, -1])
def test_the_generator_can_have_no_bound(maxsize):
    done = threading.Event()

    def source():
        yield from range(1000)
        done.set()

    items = threaded_generator(source(), maxsize=maxsize)
    assert next(items) == 0
    assert done.wait(PATIENCE)
    assert list(items) == list(range(1, 1000))


@pytest.mark.parametrize("error", [OSError("bad shard"), SystemExit(0), unhang.Cancelled()])
@pytest.mark.parametrize("options", [{}, {"error_class": LookupError}])
def test_a_failure_is_a_thread_error_after_the_items(error, options):
    def source():
        yield from ODD_ITEMS
        raise error

    got = []
    with pytest.raises(options.get("error_class", ThreadError)) as caught:
        got.extend(threaded_generator(source(), 1, "loader", **options))
    assert are_same(got, ODD_ITEMS)
    assert str(caught.value) == "generator thread loader failed"
    assert caught.value.__cause__ is error


def test_the_generators_arguments_are_checked_at_the_call():
    for arguments in [(3,), ([], "16"), ([], 1, 2)]:
        with pytest.raises(TypeError):
            threaded_generator(*arguments)


class Reader:
    def __init__(self, epoch):
        self.epoch = epoch
        self.epochs_begun = 0

    def __len__(self):
        return 4

    def _iterate(self):
        self.epochs_begun += 1
        return self.epoch()

    def _process_batch(self, batch):
        return batch, threading.current_thread() is threading.main_thread()


class Loader(AsyncDataLoaderMixin, Reader):
    def values(self, count=None):
        batches = list(itertools.islice(self, count))
        assert all(on_consumer for _, on_consumer in batches)
        return [value for value, _ in batches]


@pytest.mark.parametrize("size", [1, 2, 64])
def test_closing_over_an_endless_reader_returns(size):
    source = Endless()
    loader = Loader(size, epoch=lambda: iter(source))
    assert loader.values(1) == [0]
    wait_until(lambda: source.made > size, "a full queue")
    loader.close_async_loader()
    loader.close_async_loader()
    source.check_closed_by_its_thread()
    with pytest.raises(unhang.Closed):
        loader.values()


def test_closing_over_a_blocked_reader_returns():
    go = threading.Event()
    loader = Loader(epoch=lambda: (go.wait() if number else 0 for number in range(2)))
    assert loader.values(1) == [0]
    assert Background(loader.close_async_loader).outcome() is None
    go.set()


def test_the_loader_reads_across_epochs_and_goes_on_after_a_break():
    loader = Loader(8, False, lambda: range(4))
    loader.close_async_loader()  # It has not started, so there is nothing to close.
    assert loader.values(1) == [0]
    wait_until(lambda: loader.epochs_begun > 1, "the next epoch")
    assert (loader.values(), loader.values(), len(loader)) == ([1, 2, 3], [0, 1, 2, 3], 4)
    loader.close_async_loader()


@pytest.mark.parametrize("size", [0, -1])
def test_the_loader_can_be_synchronous(size):
    loader = Loader(async_loader_queue_size=size, epoch=lambda: range(4))
    assert (loader.values(1), unhang.census(), loader.values()) == ([0], [], [0, 1, 2, 3])
    loader.close_async_loader()


def test_the_loader_passes_odd_items_and_raises_errors_unwrapped():
    error = OSError("bad shard")

    def epoch():
        yield from ODD_ITEMS
        raise error

    loader = Loader(1, epoch=epoch)
    assert are_same(loader.values(len(ODD_ITEMS)), ODD_ITEMS)
    with pytest.raises(OSError) as caught:
        loader.values()
    assert caught.value is error


def test_a_loader_that_is_never_closed_is_collected():
    source = Endless()
    assert Loader(2, epoch=lambda: iter(source)).values(1) == [0]
    wait_until(lambda: gc.collect() >= 0 and source.closed.is_set(), "the collector")
    source.check_closed_by_its_thread()
