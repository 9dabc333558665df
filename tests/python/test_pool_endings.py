"""How a pool ends when its maps or workers are blocked, and what it leaves to its caller."""

import concurrent.futures
import io
import queue
import threading

import pytest
from flow_support import PATIENCE, Background, nothing_is_left  # noqa: F401

import unhang


@pytest.mark.parametrize("ending", ["error", "break", "cancel_all"])
def test_with_pool_reports_a_blocked_source_and_ends(ending, capfd):
    items, is_blocked = queue.Queue(), threading.Event()

    def source():
        yield 0
        is_blocked.set()
        yield items.get()

    def apply(item):
        assert is_blocked.wait(PATIENCE)
        return 1 / item if ending == "error" else item

    def run():
        with unhang.Pool(2, "decode") as pool:
            for _ in pool.map(apply, source()):
                if ending == "cancel_all":
                    unhang.cancel_all()
                break

    outcome = Background(run).outcome()
    items.put(1)
    assert isinstance(outcome, ZeroDivisionError) if ending == "error" else outcome is None
    printed = capfd.readouterr().err
    assert printed.count("stuck") == 1
    assert 'thread "decode_map-source" is' in printed


@pytest.mark.parametrize("how", ["shutdown", "cancel_all"])
def test_dropped_jobs_wake_their_waiters_though_no_worker_is_free(how):
    pool, entered, go = unhang.Pool(1), threading.Event(), threading.Event()
    pool.submit(lambda: entered.set() or go.wait())
    queued = pool.submit(int)
    assert entered.wait(PATIENCE)
    pool.shutdown(wait=False, cancel_futures=True) if how == "shutdown" else unhang.cancel_all()
    done = concurrent.futures.wait([queued], timeout=0).done
    go.set()
    assert done == {queued}
    assert queued.cancelled()


def test_threads_that_workers_start_are_not_daemons():
    seen = []

    def look(*_):
        seen.append(threading.Thread().daemon)

    with unhang.Pool(1, initializer=look) as pool:
        pool.submit(look).result()
        list(pool.map(look, map(look, [0])))
    list(unhang.prefetch(map(look, [0])))
    assert seen == [False] * 5


def test_the_callers_file_is_left_open():
    file = io.StringIO("a\nb\n")
    with unhang.Pool(1) as pool:
        for read in (lambda: pool.map(str, file), lambda: unhang.prefetch(file)):
            file.seek(0)
            assert list(read()) == ["a\n", "b\n"]
            assert not file.closed


def test_a_callable_source_holds_no_worker():
    items = queue.Queue()
    items.put(1)
    with unhang.Pool(1) as pool:
        results = pool.map(str, iter(items.get, None))
        try:
            assert next(results) == "1"
            assert pool.submit(int).result(PATIENCE) == 0
        finally:
            items.put(None)
        assert list(results) == []
