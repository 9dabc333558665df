"""unhang.Queue does what queue.Queue does, and lets every waiter go."""

import gc
import pickle
import queue
import sys
import threading
import weakref

import pytest
from flow_support import ODD_ITEMS, Background, are_same, nothing_is_left  # noqa: F401

import unhang
from support import wait_until

both = pytest.mark.parametrize("make", [queue.Queue, unhang.Queue], ids=["standard", "unhang"])


class Item:
    pass


@both
def test_bounds_and_timeouts(make):
    q = make(maxsize=2)
    assert (q.empty(), q.full(), q.qsize(), q.maxsize) == (True, False, 0, 2)
    for get in (q.get_nowait, lambda: q.get(False, -1), lambda: q.get(timeout=0.001)):
        with pytest.raises(queue.Empty):
            get()
    q.put(item=1, block=True, timeout=None)
    q.put_nowait(item=2)
    assert (q.empty(), q.full(), q.qsize()) == (False, True, 2)
    for put in (q.put_nowait, lambda x: q.put(x, block=0), lambda x: q.put(x, True, 0.001)):
        with pytest.raises(queue.Full):
            put(3)
    assert (q.get(), q.get(True, 1), q.unfinished_tasks) == (1, 2, 2)


@both
@pytest.mark.parametrize("maxsize", [0, -1, 10**9, 10**30])
def test_no_bound_and_huge_bounds(make, maxsize):
    q = make(maxsize)
    for number in range(1000):
        q.put_nowait(number)
    assert not q.full()
    assert [q.get() for _ in range(1000)] == list(range(1000))


@both
def test_the_bound_can_be_changed(make):
    q = make(3)
    for number in range(3):
        q.put(number)
    q.maxsize = 2
    assert (q.get(), q.full(), q.maxsize) == (0, True, 2)
    with pytest.raises(queue.Full):
        q.put_nowait(3)
    q.maxsize = 0
    for number in range(3, 100):
        q.put_nowait(number)
    assert [q.get() for _ in range(98)] == list(range(1, 99))
    with q.mutex:
        assert len(q.queue) == 1
        q.queue.clear()
    assert q.empty() and not q.queue


def test_a_higher_bound_wakes_a_put_and_a_lower_one_drops_nothing():
    q = unhang.Queue(1)
    q.put(0)
    waiting = Background(q.put, 1)
    wait_until(lambda: q.stats().producer_wait > 0, "the put to wait")
    q.maxsize = 2
    assert waiting.outcome() is None
    q.maxsize = 1
    assert (q.stats().capacity, q.stats().queued, q.get(), q.get()) == (1, 2, 0, 1)
    with pytest.raises(TypeError, match="maxsize"):
        q.maxsize = "2"


@pytest.mark.parametrize("end", ["shutdown", "close", "cancel"])
def test_is_shutdown(end):
    q = unhang.Queue()
    assert q.is_shutdown is False
    getattr(q, end)()
    assert q.is_shutdown is True


def test_what_needs_the_standard_queues_deque_says_so():
    with pytest.raises(TypeError, match="only by taking them"):
        list(unhang.Queue().queue)
    with pytest.warns(RuntimeWarning, match=r"never calls Stack\._get"):

        class Stack(unhang.Queue):
            def _get(self):
                return self.queue.pop()


@both
def test_bad_calls(make):
    q = make()
    with pytest.raises(ValueError, match="timeout"):
        q.get(timeout=-1)
    with pytest.raises(ValueError, match="too many times"):
        q.task_done()
    for call in (
        q.put,
        lambda: q.put(1, item=2),
        lambda: q.put(1, True, 1, 1),
        lambda: q.get(item=1),
        lambda: q.get(True, block=True),
        lambda: q.get(timeout="1"),
    ):
        with pytest.raises(TypeError):
            call()


def test_bad_construction():
    with pytest.raises(TypeError, match="maxsize"):
        unhang.Queue("16")
    with pytest.raises(TypeError, match="name"):
        unhang.Queue(name=1)
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(unhang.Queue())
    with pytest.raises(unhang.Error, match="already"):
        unhang.Queue().__init__()
    blank = unhang.Queue.__new__(unhang.Queue)
    for call in (blank.get, blank.close, blank.stats, lambda: blank.put(1)):
        with pytest.raises(ValueError):
            call()


@both
def test_join_waits_for_every_task(make):
    q, done = make(2), []

    def work():
        for _ in range(200):
            done.append(q.get())
            q.task_done()

    worker = Background(work)
    for number in range(200):
        q.put(number)
    q.join()
    assert done == list(range(200))
    assert worker.outcome() is None


def test_many_producers_and_consumers_lose_nothing():
    q = unhang.Queue[int](3)
    consumers = [Background(list, q) for _ in range(3)]
    producers = [Background(list, map(q.put, range(start, 3000, 3))) for start in range(3)]
    for producer in producers:
        producer.outcome()
    q.close()
    assert sorted(item for each in consumers for item in each.outcome()) == list(range(3000))


def test_odd_items_arrive_as_they_are():
    q = unhang.Queue()
    for item in ODD_ITEMS:
        q.put(item)
    q.close()
    assert are_same(q, ODD_ITEMS)


def blocked_put(q):
    q.put("queued")
    waiter = Background(q.put, "blocked")
    wait_until(lambda: q.stats().producer_wait > 0, "the producer to wait")
    return waiter


def test_close_wakes_a_producer_and_keeps_what_is_queued():
    q = unhang.Queue(1)
    waiter = blocked_put(q)
    q.close()
    q.close()
    assert isinstance(waiter.outcome(), unhang.Closed)
    assert q.get() == "queued"
    with pytest.raises(queue.ShutDown if sys.version_info >= (3, 13) else unhang.Closed):
        q.get()


def test_an_immediate_shutdown_drops_items_and_releases_join():
    q = unhang.Queue(1)
    waiter, joiner = blocked_put(q), Background(q.join)
    q.shutdown(immediate=True)
    assert isinstance(waiter.outcome(), unhang.Closed)
    assert joiner.outcome() is None
    with pytest.raises(unhang.Closed):
        q.get()


@pytest.mark.parametrize("cancel", [unhang.Queue.cancel, lambda q: unhang.cancel_all()])
def test_cancel_wakes_everyone_and_is_not_a_clean_end(cancel):
    full, empty = unhang.Queue(1), unhang.Queue(1)
    waiters = [blocked_put(full), Background(full.join), Background(list, empty)]
    cancel(full)
    cancel(empty)
    assert [type(waiter.outcome()) for waiter in waiters] == [unhang.Cancelled] * 3


def test_a_failure_comes_after_the_items_of_a_full_queue():
    q, error = unhang.Queue(1), KeyError("shard 7")
    q.put(1)
    q.fail(error)
    q.fail(ValueError("later"))
    assert q.get() == 1
    for _ in range(2):
        with pytest.raises(KeyError) as caught:
            list(q)
        assert caught.value is error


def test_a_failure_that_comes_too_late_is_not_lost():
    q, error = unhang.Queue(), KeyError("shard 7")
    q.close()
    with pytest.raises(unhang.Closed) as caught:
        q.fail(error)
    assert caught.value.__cause__ is error


def test_failing_with_stop_iteration_is_not_an_end():
    q = unhang.Queue()
    q.fail(StopIteration())
    with pytest.raises(RuntimeError) as caught:
        list(iter(q.get, None))
    assert isinstance(caught.value.__cause__, StopIteration)


@pytest.mark.parametrize("in_cycle", [False, True])
def test_queued_items_go_with_the_queue(in_cycle):
    q, item = unhang.Queue(), Item()
    q.put(item)
    if in_cycle:
        q.put((q,))
    gone = weakref.ref(item)
    del q, item
    if in_cycle:
        gc.collect()
    assert gone() is None
    assert unhang.census() == []


def test_a_long_chain_of_queues_is_freed_without_overflowing_the_stack():
    q = None
    for _ in range(30_000):
        q, inner = unhang.Queue(1), q
        q.put(inner)
    del q, inner
    assert unhang.census() == []


def test_the_census_has_names_and_counts():
    q = unhang.Queue(4, name="batches \udc80\0é")
    q.put(1)
    q.put(2)
    q.get()
    (row,) = unhang.census()
    assert (row.kind, row.state, row.capacity) == ("queue", "running", 4)
    assert (row.queued, row.produced, row.consumed) == (1, 2, 1)
    assert row.name == "batches \\udc80\\x00é"


def test_fail_has_failed_the_queue_when_it_returns():
    q, entered, go = unhang.Queue(), threading.Event(), threading.Event()

    class SlowToDescribe(Exception):
        def __str__(self):
            entered.set()
            go.wait()
            return "slow"

    slow = Background(q.fail, SlowToDescribe())
    entered.wait()
    q.fail(ValueError("quick"))
    q.close()
    go.set()
    assert slow.outcome() is None
    with pytest.raises(ValueError, match="quick"):
        list(q)


def test_join_raises_the_failure_of_a_consumer_that_has_gone():
    q, error = unhang.Queue(), ValueError("disk full")
    q.put(1)
    joiner = Background(q.join)
    q.fail(error)
    assert joiner.outcome() is error
    assert (q.qsize(), q.unfinished_tasks) == (1, 1)
