"""Exit, Ctrl-C and fork, with live queues, prefetchers and pools. Each case is a process."""

import signal

import pytest
from flow_support import run_script


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(7)", 7), ("1 / 0", 1)])
def test_busy_workers_keep_the_exit_status_and_close_their_sources(ending, status):
    result = run_script(
        f"""
        import itertools, sys, threading, time, unhang
        def source():
            try:
                yield from itertools.count()
            finally:
                sys.stdout.write("closed ")
        def consume(items):
            for _ in items: pass
        pool, q = unhang.Pool(3), unhang.Queue()
        streams = [unhang.prefetch(source()), pool.map(str, source()), unhang.prefetch(source())]
        for stream in streams: next(stream)
        waiting = unhang.prefetch(q)
        for items in (streams[1], streams[2], q):
            threading.Thread(target=consume, args=[items], daemon=True).start()
        {ending}
        """,
        status=status,
    )
    assert result.stdout == "closed " * 3
    assert result.stderr == "" or result.stderr.endswith("division by zero\n")


def test_stuck_workers_share_one_deadline_and_those_that_return_late_are_parked():
    # With a deadline each, these would take longer than the script is given.
    result = run_script(
        """
        import itertools, sys, threading, time, unhang
        class SlowToFinalise:
            def __del__(self, sleep=time.sleep): sleep(0.1)
        entered = threading.Semaphore(0)
        def stuck(pause):
            entered.release()
            while True: time.sleep(pause)
        streams = [unhang.prefetch(map(stuck, [pause]), name="reader") for pause in [0.02, 99] * 20]
        streams.append(unhang.Pool(2).map(stuck, [0.02, 99]))
        for _ in range(42): entered.acquire()
        sys.slow = SlowToFinalise()
        sys.exit(3)
        """,
        status=3,
    )
    assert result.stderr.count("unhang: ") == 1
    assert "reader" in result.stderr


def test_jobs_are_finished_at_exit_whoever_submits_them():
    result = run_script("""
        import atexit, threading, time
        def save(name):
            time.sleep(0.02)
            print(name, sum(unhang.prefetch(range(4))), flush=True)
        atexit.register(lambda: pool.submit(save, "handler from before the import"))
        import unhang
        pool = unhang.Pool(1)
        atexit.register(lambda: pool.submit(save, "handler").result())
        def outlive_main():
            threading.main_thread().join()
            pool.submit(save, "thread")
        threading.Thread(target=outlive_main).start()
        pool.submit(save, "main")
    """)
    names = ["main", "thread", "handler", "handler from before the import"]
    assert (result.stdout, result.stderr) == ("".join(f"{name} 6\n" for name in names), "")


def test_a_running_job_is_finished_at_exit_though_the_rest_were_cancelled():
    result = run_script("""
        import threading, time, unhang
        pool, started = unhang.Pool(1), threading.Event()
        pool.submit(lambda: started.set() or time.sleep(0.1) or print("saved"))
        pool.submit(print, "dropped")
        started.wait()
        pool.shutdown(wait=False, cancel_futures=True)
    """)
    assert result.stdout == "saved\n"


def test_a_thread_that_a_job_started_is_waited_for():
    result = run_script("""
        import threading, unhang
        unhang.Pool(1).submit(lambda: threading.Timer(0.1, print, ["saved"]).start())
    """)
    assert result.stdout == "saved\n"


def test_the_first_pool_can_be_made_by_an_atexit_handler():
    result = run_script("""
        import atexit, threading, unhang
        atexit.register(lambda: unhang.Pool(1).submit(print, "saved"))
    """)
    assert (result.stdout, result.stderr) == ("saved\n", "")


def test_jobs_are_finished_before_atexit_handlers_clean_up(tmp_path):
    result = run_script(
        """
        import pathlib, sys, tempfile, time, unhang
        pool, folder = unhang.Pool(1), tempfile.TemporaryDirectory(dir=sys.argv[1])
        pool.submit(lambda: time.sleep(0.05) or print(pathlib.Path(folder.name).exists()))
        """,
        tmp_path,
    )
    assert result.stdout == "True\n"


def test_endless_submitters_do_not_hold_the_exit():
    run_script("""
        import threading, time, unhang
        pool = unhang.Pool(2)
        def poll():
            time.sleep(0.001)
            pool.submit(poll)
        def feed():
            while True: pool.submit(time.sleep, 0.001).result()
        poll()
        threading.Thread(target=feed, daemon=True).start()
    """)


def test_ctrl_c_gives_up_on_a_job_at_exit():
    result = run_script("""
        import os, signal, time, unhang
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def endless():
            while not unhang._exit._has_begun: time.sleep(0.001)
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
            while True: time.sleep(0.01)
        unhang.Pool(1).submit(endless)
    """)
    assert "KeyboardInterrupt" in result.stderr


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
