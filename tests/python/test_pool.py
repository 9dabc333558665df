"""unhang.Pool is an Executor, and its map is lazy and bounded."""

import asyncio
import concurrent.futures as futures
import contextvars
import gc
import itertools
import threading
import weakref
from concurrent.futures.thread import BrokenThreadPool

import pytest
from flow_support import PATIENCE, Endless, native_threads, nothing_is_left  # noqa: F401

import unhang
from support import wait_until

both = pytest.mark.parametrize(
    "make", [futures.ThreadPoolExecutor, unhang.Pool], ids=["standard", "unhang"]
)


def occupy(pool):
    """Keeps one worker busy until the returned event is set."""
    started, go = threading.Event(), threading.Event()
    future = pool.submit(lambda: started.set() or go.wait(PATIENCE))
    assert started.wait(PATIENCE)
    return future, go


@both
def test_futures_are_real(make):
    with make(max_workers=2) as pool:
        jobs = [pool.submit(int, "11", base=base) for base in (2, 3, 99)]
        assert set(futures.as_completed(jobs, PATIENCE)) == set(jobs)
        assert [job.result() for job in jobs[:2]] == [3, 4]
        assert isinstance(jobs[2].exception(), ValueError)

        async def through_asyncio():
            return await asyncio.get_running_loop().run_in_executor(pool, pow, 2, 5)

        assert asyncio.run(through_asyncio()) == 32


@both
def test_leaving_the_block_finishes_jobs_and_refuses_more(make):
    with make(1) as pool:
        jobs = [pool.submit(abs, -number) for number in range(50)]
        later = pool.map(pow, range(50), itertools.repeat(2))
    assert [job.result(0) for job in jobs] == list(range(50))
    assert list(later) == [number**2 for number in range(50)]
    for call in (lambda: pool.submit(int), lambda: pool.map(int, [1])):
        with pytest.raises(RuntimeError, match="after shutdown"):
            call()
    pool.shutdown()


@both
def test_cancelling_spares_the_running_job(make):
    pool = make(1)
    running, go = occupy(pool)
    first, second = pool.submit(int), pool.submit(int)
    assert first.cancel()
    assert not running.cancel()
    pool.shutdown(wait=False, cancel_futures=True)
    assert second.cancelled()
    go.set()
    pool.shutdown()
    assert running.result(0) is True


@both
def test_each_worker_is_initialised_once_and_keeps_its_locals(make):
    local, calls = threading.local(), []

    def initializer(value):
        local.value = value
        calls.append(threading.current_thread().name)

    with make(2, "decode", initializer, ("set",)) as pool:
        assert set(pool.map(lambda _: local.value, range(100))) == {"set"}
    assert sorted(calls) in (["decode_0"], ["decode_0", "decode_1"])


def test_cancelling_futures_cancels_maps():
    pool = unhang.Pool(1)
    results = pool.map(abs, itertools.count())
    pool.shutdown(cancel_futures=True)
    with pytest.raises(unhang.Cancelled):
        next(results)


def test_a_failed_initializer_breaks_jobs_and_maps():
    go, error = threading.Event(), OSError("no device")

    def initializer():
        go.wait(PATIENCE)
        raise error

    with unhang.Pool(1, initializer=initializer) as pool:
        job, results = pool.submit(int), pool.map(int, "12")
        go.set()
        for call in (lambda: job.result(PATIENCE), lambda: next(results), lambda: pool.submit(int)):
            with pytest.raises(BrokenThreadPool, match="no device") as caught:
                call()
            assert caught.value.__cause__ is error


def test_a_dropped_pool_finishes_its_jobs():
    pool = unhang.Pool(1)
    _, go = occupy(pool)
    job = pool.submit(int, "7")
    del pool
    go.set()
    assert job.result(PATIENCE) == 7


def test_a_pool_whose_initializer_is_its_owners_method_is_collected():
    class Owner:
        def set_up(self):
            pass

    owner = Owner()
    owner.pool = unhang.Pool(2, initializer=owner.set_up)
    gone = weakref.ref(owner)
    del owner
    wait_until(lambda: gc.collect() >= 0 and gone() is None, "the collector")


def test_a_job_can_shut_down_its_own_pool():
    pool = unhang.Pool(2)
    assert pool.submit(pool.shutdown).result(PATIENCE) is None


def test_cancel_all_settles_futures_and_tells_running_jobs():
    with unhang.Pool(1) as pool:
        started = threading.Event()
        running = pool.submit(lambda: started.set() or wait_until(unhang.cancelled, "cancelling"))
        queued = pool.submit(int)
        assert started.wait(PATIENCE)
        unhang.cancel_all()
        assert not futures.wait([running, queued], PATIENCE).not_done
    assert running.result() is True
    assert queued.cancelled()


def test_workers_know_their_index():
    barrier = threading.Barrier(3, timeout=PATIENCE)
    with unhang.Pool(3) as pool:
        indices = pool.map(lambda _: (barrier.wait(), unhang.worker_index())[1], range(3))
        assert sorted(indices) == [0, 1, 2]
    assert unhang.worker_index() is None
    assert not unhang.cancelled()


def test_jobs_and_maps_see_the_context_of_their_call():
    variable = contextvars.ContextVar("variable")
    with unhang.Pool(2) as pool:
        variable.set("job")
        job = pool.submit(variable.get)
        variable.set("map")
        results = pool.map(variable.get, range(50))
        variable.set("later")
        assert (job.result(), set(results)) == ("job", {"map"})


@pytest.mark.parametrize("ordered", [True, False])
def test_a_slow_item_holds_back_only_an_ordered_map(ordered):
    go = threading.Event()
    with unhang.Pool(2) as pool:
        results = pool.map(lambda n: n or (go.wait(PATIENCE) and 0), range(2), ordered=ordered)
        if ordered:
            with pytest.raises(TimeoutError):
                results.get(0.01)
        else:
            assert next(results) == 1
        go.set()
        assert list(results) == ([0, 1] if ordered else [0])


@pytest.mark.parametrize("kind", [StopIteration, SystemExit, ZeroDivisionError])
def test_a_functions_error_never_looks_like_the_end(kind):
    error, got = kind(), []

    def decode(number):
        if number == 20:
            raise error
        return number

    with unhang.Pool(3) as pool:
        with pytest.raises(RuntimeError if kind is StopIteration else kind) as caught:
            got.extend(pool.map(decode, itertools.count()))
    assert got == list(range(20))
    assert (caught.value.__cause__ if kind is StopIteration else caught.value) is error


@both
def test_a_maps_timeout_ends_it(make):
    go = threading.Event()
    with make(1) as pool:
        with pytest.raises(futures.TimeoutError):
            next(pool.map(go.wait, [PATIENCE], timeout=0.01))
        go.set()


def test_every_source_of_a_map_is_closed():
    first, second = Endless(), Endless()
    with unhang.Pool(2) as pool:
        assert list(pool.map(max, first, second, range(3))) == [0, 1, 2]
    first.check_closed_by_its_thread()
    second.check_closed_by_its_thread()


def test_a_job_can_map_on_its_own_pool():
    with unhang.Pool(1) as pool:
        assert pool.submit(lambda: sum(pool.map(abs, range(100)))).result(PATIENCE) == 4950


def test_bad_arguments_are_refused_at_the_call():
    with unhang.Pool(1) as pool:
        for error, message, call in [
            (ValueError, "max_workers", lambda: unhang.Pool(0)),
            (ValueError, "4096", lambda: unhang.Pool(10**30)),
            (TypeError, "max_workers", lambda: unhang.Pool("4")),
            (TypeError, "initializer", lambda: unhang.Pool(1, initializer=3)),
            (TypeError, "fn", lambda: pool.submit(3)),
            (TypeError, "fn", lambda: pool.map(3, [])),
            (TypeError, "iterable", lambda: pool.map(int)),
            (TypeError, "iterable", lambda: pool.map(int, 3)),
            (ValueError, "buffersize", lambda: pool.map(int, [], buffersize=0)),
            (ValueError, "chunksize", lambda: pool.map(int, [], chunksize=0)),
            (ValueError, "timeout", lambda: pool.map(int, [], timeout=float("nan"))),
        ]:
            with pytest.raises(error, match=message):
                call()
