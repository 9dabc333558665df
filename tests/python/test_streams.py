"""What `prefetch` and `Pool.map` both promise: order, bounds, errors, and threads that end."""

import contextvars
import gc
import itertools
import signal
import subprocess
import threading
import traceback
import weakref

import pytest
from flow_support import (  # noqa: F401
    ODD_ITEMS,
    PATIENCE,
    Background,
    Endless,
    are_same,
    native_threads,
    nothing_is_left,
    run_script,
)

import unhang
from support import FREE_THREADED, wait_until


def mapped(source, depth=16):
    return unhang.Pool(2).map(lambda item: item, source, buffersize=depth)


@pytest.fixture(params=[unhang.prefetch, mapped], ids=["prefetch", "map"])
def ahead(request):
    return request.param


def wait_until_full(stream, source, depth):
    wait_until(lambda: stream.stats().queued >= depth and source.made >= depth, "a full queue")


@pytest.mark.parametrize("depth", [1, 2, 16])
@pytest.mark.parametrize("wrap", [list, lambda items: (item for item in items)])
def test_order_is_kept_and_the_end_frees_everything(ahead, depth, wrap):
    stream = ahead(wrap(range(500)), depth)
    assert list(stream) == list(range(500))
    assert list(stream) == []
    assert stream.stats().consumed == 500
    wait_until(lambda: not unhang.census(), "an empty census")


def test_odd_items_arrive_as_they_are(ahead):
    assert are_same(ahead(ODD_ITEMS), ODD_ITEMS)


def test_it_runs_no_further_ahead_than_it_may(ahead):
    source = Endless()
    with ahead(source, 4) as stream:
        assert [next(stream) for _ in range(3)] == [0, 1, 2]
        wait_until_full(stream, source, 4)
    source.check_closed_by_its_thread()
    assert 3 + 4 <= source.made <= 3 + 4 + (ahead is unhang.prefetch)


@pytest.mark.parametrize("depth", [1, 2, 16])
def test_dropping_it_ends_the_thread_and_closes_the_source(ahead, depth):
    source = Endless()
    stream = ahead(source, depth)
    next(stream)
    wait_until_full(stream, source, depth)
    del stream
    source.check_closed_by_its_thread()
    wait_until(lambda: str(source.ran_on) not in native_threads(), "the thread's end")


def test_a_cycle_through_the_source_and_the_items_is_collected(ahead):
    source = Endless()

    class Trainer:
        def batches(self):
            for _ in source:
                yield self

    trainer = Trainer()
    trainer.stream = ahead(trainer.batches(), 2)
    wait_until_full(trainer.stream, source, 2)
    del trainer
    wait_until(lambda: gc.collect() >= 0 and source.closed.is_set(), "the collector")
    # With no GIL, the collector holds on to an inner generator such as this one, and closes it.
    if not FREE_THREADED:
        source.check_closed_by_its_thread()


def test_a_cycle_through_an_unread_error_is_collected(ahead):
    class Trainer:
        def batches(self):
            yield 1
            raise ValueError(self)

    trainer = Trainer()
    trainer.stream = ahead(trainer.batches())
    wait_until(lambda: any(row.produced for row in unhang.census()), "the first item")
    gone = weakref.ref(trainer)
    del trainer
    wait_until(lambda: gc.collect() >= 0 and gone() is None, "the collector")


@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt, GeneratorExit])
def test_an_error_comes_after_the_items_as_the_same_object(ahead, kind):
    error = kind("shard 7")

    def read_shards():
        yield from range(3)
        raise error

    stream, got = ahead(read_shards(), 1), []
    for _ in range(2):
        with pytest.raises(kind) as caught:
            got.extend(stream)
        assert caught.value is error
    assert got == [0, 1, 2]
    assert "read_shards" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def test_use_after_close_is_an_error_and_closing_twice_is_not(ahead):
    stream = ahead(itertools.count())
    closers = [Background(stream.close) for _ in range(4)]
    assert [closer.outcome() for closer in closers] == [None] * 4
    stream.close()
    with pytest.raises(unhang.Closed, match="closed"):
        next(stream)


@pytest.mark.parametrize("cancel", [unhang.Stream.cancel, lambda stream: unhang.cancel_all()])
def test_a_cancelled_epoch_does_not_look_whole(ahead, cancel):
    stream = ahead(Endless())
    next(stream)
    cancel(stream)
    with pytest.raises(unhang.Cancelled):
        list(stream)


def test_closing_wakes_a_consumer_and_frees_a_source_that_waits_on_a_queue(ahead):
    q = unhang.Queue()
    stream = ahead(q)
    consumer = Background(next, stream)
    wait_until(lambda: stream.stats().consumer_wait and q.stats().consumer_wait, "both to wait")
    stream.close(PATIENCE)
    assert isinstance(consumer.outcome(), unhang.Closed)
    q.put("the queue still works")


def test_a_timeout_leaves_the_stream_usable(ahead):
    q = unhang.Queue()
    stream = ahead(q)
    for timeout in (0, 0.001):
        with pytest.raises(TimeoutError):
            stream.get(timeout=timeout)
    q.put(1)
    q.close()
    assert stream.get(PATIENCE) == 1
    with pytest.raises(StopIteration):
        stream.get()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_its_own_worker_can_end_it(ahead, how):
    holder, go, closed = [], threading.Event(), threading.Event()

    def source():
        try:
            assert go.wait(PATIENCE)
            holder[0].close(None) if how == "close" else holder.clear()
            yield from itertools.count()
        finally:
            closed.set()

    holder.append(ahead(source()))
    go.set()
    assert closed.wait(PATIENCE)


def test_an_items_finaliser_can_close_it(ahead):
    streams, finalised = [], []

    class Item:
        def __del__(self):
            streams[0].close(0.01)
            finalised.append(1)

    source = Endless()
    streams.append(ahead((Item() for _ in source), 2))
    wait_until_full(streams[0], source, 2)
    next(streams[0])
    # With no GIL, an item's maker frees it, or else the collector.
    collect = gc.collect if FREE_THREADED else int
    wait_until(
        lambda: collect() >= 0 and len(finalised) == source.made, "each item to be released once"
    )


def test_a_stuck_source_is_named_and_cleans_up_when_it_returns(capsys):
    entered, go, saw_cancelled = threading.Event(), threading.Event(), []

    def source():
        try:
            entered.set()
            go.wait(PATIENCE)
            yield 1
        finally:
            saw_cancelled.append(unhang.cancelled())

    stream = unhang.prefetch(source(), name="slow reader")
    assert entered.wait(PATIENCE)
    stream.close(timeout=0.01)
    assert "'slow reader' is still in user code" in capsys.readouterr().err
    assert {row.name for row in unhang.census()} == {"slow reader"}
    go.set()
    wait_until(lambda: saw_cancelled == [True], "the source to be closed")


def test_interrupt_frees_a_blocked_source():
    entered, go = threading.Event(), threading.Event()
    stream = unhang.prefetch(iter(lambda: entered.set() or go.wait(), None), interrupt=go.set)
    assert entered.wait(PATIENCE)
    stream.close(None)
    assert go.is_set()


def test_an_error_in_the_sources_clean_up_is_printed():
    result = run_script("""
        import unhang
        def source():
            try:
                while True: yield
            finally:
                raise OSError("could not unmap")
        with unhang.prefetch(source()) as items: next(items)
    """)
    assert "OSError: could not unmap" in result.stderr


def test_the_source_sees_the_callers_context_variables(ahead):
    variable = contextvars.ContextVar("variable")
    variable.set("caller's")

    def source():
        yield variable.get()
        variable.set("own")
        yield variable.get()

    assert list(ahead(source())) == ["caller's", "own"]
    assert variable.get() == "caller's"


def test_a_worker_is_a_named_thread_whose_children_can_be_terminated():
    def source():
        with subprocess.Popen(["sleep", "20"]) as child:
            child.terminate()
            yield child.wait(), threading.current_thread().name

    assert list(unhang.prefetch(source(), name="reader")) == [(-signal.SIGTERM, "reader")]
    wait_until(lambda: "reader" not in [t.name for t in threading.enumerate()], "threading")


def test_an_endless_source_in_c_lets_other_threads_run():
    with unhang.prefetch(itertools.repeat(None), depth=None) as stream:
        wait_until(lambda: stream.stats().produced > 1000, "items")


def test_a_consumer_that_holds_the_gil_hands_it_to_the_worker():
    # With this interval, the interpreter itself never would before the queue is empty.
    run_script("""
        import itertools, sys, time, unhang
        sys.setswitchinterval(1000)
        depth = 5000
        stream = unhang.prefetch(itertools.count(), depth)
        while stream.stats().queued < depth: time.sleep(0.001)
        for _ in range(depth - 1):
            next(stream)
            end = time.perf_counter() + 0.001
            while time.perf_counter() < end: pass
            if stream.stats().produced > depth + 20: sys.exit()
        sys.exit("the worker was starved")
    """)


def test_streams_nest_and_stop_together():
    source = Endless()
    with unhang.Pool(1) as pool:
        stream = unhang.prefetch(pool.map(str, pool.map(abs, unhang.prefetch(source))))
        assert list(itertools.islice(stream, 100)) == [str(number) for number in range(100)]
        del stream
    source.check_closed_by_its_thread()


def test_bad_arguments_are_refused_at_the_call():
    for error, message, call in [
        (TypeError, "must be iterable", lambda: unhang.prefetch(3)),
        (TypeError, "call it", lambda: unhang.prefetch(list)),
        (TypeError, "depth", lambda: unhang.prefetch([], depth=1.5)),
        (ValueError, "depth", lambda: unhang.prefetch([], depth=0)),
        (TypeError, "name", lambda: unhang.prefetch([], name=b"x")),
        (TypeError, "interrupt", lambda: unhang.prefetch([], interrupt=1)),
        (TypeError, "prefetch", unhang.Stream),
        (unhang.Closed, "closed", lambda: next(unhang.Stream.__new__(unhang.Stream))),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.timeout(400)  # On a busy machine each epoch waits its turn for a core.
def test_ten_thousand_abandoned_epochs_leave_nothing():
    program = """
        import gc, itertools, os, sys, time, unhang
        from unhang.compat import threaded_generator

        def batches():
            while True:
                yield bytes(1024)

        pool = unhang.Pool(2)
        mapped = lambda items, depth: pool.map(len, items, buffersize=depth)
        kinds = [unhang.prefetch, threaded_generator, mapped]

        def after(epochs):
            for kind in itertools.islice(itertools.cycle(kinds), epochs):
                next(kind(batches(), 2))
            while len(os.listdir("/proc/self/task")) > 3 or len(unhang.census()) > 3:
                time.sleep(0.001)
            gc.collect()
            with open("/proc/self/statm") as statm:
                resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return len(os.listdir("/proc/self/fd")), sys.getallocatedblocks(), resident

        first, last = after(1000), after(10_000)
        assert last[0] == first[0], (first, last)
        assert last[1] - first[1] < 500, (first, last)
        assert last[2] - first[2] < 1 << 20, (first, last)
    """
    run_script(program, timeout=360)
