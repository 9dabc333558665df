"""Ctrl-C and fork, with live queues, prefetchers and pools. Each case is a process."""

import signal

import pytest
from flow_support import run_script


def test_ctrl_c_breaks_every_wait_and_spoils_nothing():
    result = run_script(
        """
        import os, signal, threading, unhang
        signal.signal(signal.SIGINT, signal.default_int_handler)
        go, empty, full, pool = threading.Event(), unhang.Queue(), unhang.Queue(1), unhang.Pool(2)
        full.put(0)
        ahead, results = unhang.prefetch(map(go.wait, [None])), pool.map(go.wait, [None])
        job = pool.submit(go.wait)
        def interrupt(): threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
        for wait in [empty.get, lambda: full.put(1), full.join, ahead.__next__, results.__next__,
                     pool.shutdown]:
            try:
                interrupt()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        go.set()
        print(list(ahead), list(results), job.result(), full.qsize(), full.unfinished_tasks)
        interrupt()
        with unhang.prefetch(empty) as items: next(items)
        """,
        status=-signal.SIGINT,
    )
    assert result.stdout == "interrupted\n" * 6 + "[True] [True] True 1 1\n"


def test_a_forked_child_gets_clear_errors_and_a_fresh_start():
    result = run_script("""
        import gc, itertools, os, sys, unhang, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        parent = os.getpid()
        class Item:
            def __del__(self, getpid=os.getpid, parent=parent):
                assert getpid() == parent, "the child released the parent's item"
        q, pool = unhang.Queue(), unhang.Pool(2)
        q.put(Item())
        ahead, results = unhang.prefetch(itertools.count()), pool.map(abs, itertools.count())
        for _ in range(5):
            next(ahead), next(results)
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                continue
            for call in [q.get, q.qsize, q.join, lambda: q.put(1), ahead.__next__, results.__next__,
                         lambda: pool.submit(int), lambda: pool.map(int, [])]:
                try: call()
                except unhang.Forked as error: assert "fork" in str(error)
                else: sys.exit(f"{call} worked")
            assert unhang.census() == []
            q.close(), ahead.close(), pool.shutdown()
            del q, ahead, results, pool, call
            gc.collect()
            assert list(unhang.Pool(2).map(abs, unhang.prefetch([-1, -2]))) == [1, 2]
            sys.exit()
        print(type(q.get()).__name__, next(ahead), next(results))
    """)
    assert (result.stdout, result.stderr) == ("Item 5 5\n", "")


def test_a_multiprocessing_child_finishes_its_jobs_even_when_a_worker_started_it():
    result = run_script("""
        import multiprocessing, time, unhang, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def child():
            unhang.Pool(1).submit(lambda: time.sleep(0.1) or print("saved", flush=True))
        def launch():
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join()
            return process.exitcode
        print(launch(), unhang.Pool(1).submit(launch).result())
    """)
    assert (result.stdout, result.stderr) == ("saved\nsaved\n0 0\n", "")


def test_a_refused_thread_is_an_error_that_loses_nothing():
    run_script("""
        import resource, unhang
        unhang.Pool, unhang.prefetch
        limits = resource.getrlimit(resource.RLIMIT_AS)
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 20), limits[1]))
        source = (number for number in range(3))
        for make in (lambda: unhang.Pool(2), lambda: unhang.prefetch(source)):
            try: make()
            except unhang.Exhausted as error: assert "thread" in str(error)
            else: raise AssertionError("a thread started")
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert unhang.census() == []
        assert list(unhang.prefetch(source)) == [0, 1, 2]
    """)


@pytest.mark.parametrize("spare_kib", [1024, 2300, 4096])
def test_a_queue_that_outgrows_the_memory_raises_and_keeps_its_items(spare_kib):
    run_script(f"""
        import itertools, resource, unhang
        items, refusals = unhang.Queue(), (unhang.Exhausted, MemoryError)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + {spare_kib} * 1024, limits[1]))
        try:
            for accepted in itertools.count(): items.put(accepted % 256)
        except refusals: pass
        resource.setrlimit(resource.RLIMIT_AS, limits)
        assert items.qsize() == items.unfinished_tasks == accepted > 10000
        assert all(items.get_nowait() == number % 256 for number in range(accepted))
    """)
