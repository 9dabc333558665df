"""The interpreter's exit, with live queues, prefetchers and pools. Each case is a process."""

import subprocess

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
        import contextlib, threading, time, unhang
        pool = unhang.Pool(2)
        def poll():
            time.sleep(0.001)
            pool.submit(poll)
        def feed():
            # Python aborts if a daemon is printing its traceback just as the interpreter ends.
            with contextlib.suppress(unhang.Closed, unhang.Cancelled):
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


def test_a_job_that_a_cancelled_map_submits_is_finished():
    result = run_script("""
        import threading, time, unhang
        decode, saver, entered = unhang.Pool(1), unhang.Pool(1), threading.Event()
        def apply(item):
            entered.set()
            while not unhang.cancelled(): time.sleep(0.001)
            saver.submit(lambda: time.sleep(0.1) or print("saved"))
        results = decode.map(apply, [0])
        entered.wait()
    """)
    assert (result.stdout, result.stderr) == ("saved\n", "")


def test_a_job_behind_a_blocked_map_is_finished_and_other_streams_are_spared():
    result = run_script("""
        import atexit, itertools, threading, unhang
        pool, empty, entered = unhang.Pool(1), unhang.Queue(), threading.Event()
        ahead = unhang.prefetch(itertools.count())
        atexit.register(lambda: print(next(ahead)))
        results = pool.map(lambda _: entered.set() or empty.get(), [0])
        entered.wait()
        pool.submit(print, "saved")
    """)
    assert (result.stdout, result.stderr) == ("saved\n0\n", "")


def test_a_thread_that_outlives_main_keeps_its_slow_map():
    result = run_script("""
        import threading, time, unhang
        pool, entered = unhang.Pool(1), threading.Event()
        slow = lambda item: entered.set() or time.sleep(1.3) or pool.submit(int) and item
        threading.Thread(target=lambda: print(list(pool.map(slow, [7])))).start()
        entered.wait()
        pool.submit(int)
    """)
    assert (result.stdout, result.stderr) == ("[7]\n", "")


def test_an_endless_map_that_submits_jobs_does_not_hold_the_exit():
    run_script("""
        import contextlib, itertools, threading, time, unhang
        decode, saver, is_behind = unhang.Pool(1), unhang.Pool(1), threading.Event()
        room = threading.Semaphore(20)
        def apply(item):
            room.acquire()
            saver.submit(lambda: time.sleep(0.005) or room.release())
            if item == 20: is_behind.set()
        def consume():
            with contextlib.suppress(unhang.Closed, unhang.Cancelled):
                for _ in decode.map(apply, itertools.count()): pass
        threading.Thread(target=consume, daemon=True).start()
        is_behind.wait()
    """)


@pytest.mark.parametrize("text", ["sys.stdin", "open(reading)"])
def test_a_source_that_is_blocked_in_a_file_does_not_abort_the_exit(text):
    result = run_script(
        f"""
        import os, sys, unhang
        reading, writing = os.pipe()
        os.dup2(reading, 0)
        os.write(writing, b"line\\n")
        sys.text = {text}
        def lines(readline=sys.text.buffer.readline):
            while True: yield readline()
        scope = {{}}  # The blocked frame must not keep this script's globals alive.
        stream = unhang.prefetch(type(lines)(lines.__code__, scope, None, lines.__defaults__)())
        next(stream)
        sys.exit(3)
        """,
        status=3,
    )
    assert "still in user code" in result.stderr


def test_a_worker_that_has_used_longjmp_is_parked_too(tmp_path):
    source, library = tmp_path / "jump.c", tmp_path / "jump.so"
    source.write_text("""
        #include <setjmp.h>
        void jump(void) { jmp_buf back; if (!setjmp(back)) longjmp(back, 1); }
    """)
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True, timeout=60)
    run_script(
        """
        import ctypes, sys, threading, time, unhang
        class SlowToFinalise:
            def __del__(self, sleep=time.sleep): sleep(0.1)
        jumped = threading.Event()
        def poll(pause):
            ctypes.CDLL(sys.argv[1]).jump()  # as libjpeg does on a corrupt image
            jumped.set()
            while True: time.sleep(pause)
        stream = unhang.prefetch(map(poll, [0.001]))
        jumped.wait()
        sys.slow = SlowToFinalise()
        sys.exit(3)
        """,
        library,
        status=3,
    )


@pytest.mark.parametrize(
    "wait", ["next(unhang.prefetch(map(leave, [4])))", "next(unhang.Pool(1).map(leave, [4]))"]
)
def test_a_worker_that_calls_exit_keeps_its_status_while_main_waits(wait):
    result = run_script(
        f"""
        import ctypes, os, unhang
        libc = ctypes.CDLL(None)
        # It runs after the library's handler, and gives a main thread that was let go time to end.
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(200_000), None)
        leave = libc.exit
        try: {wait}
        finally: os._exit(9)
        """,
        status=4,
    )
    assert result.stderr == ""


def test_objects_that_outlive_the_packages_modules_end_in_silence():
    source = """
        import io, itertools, os, sys, unhang, unhang.compat
        looping = iter(unhang.progress(range(9), disable=True))
        generated = unhang.compat.threaded_generator(itertools.count())
        next(looping), next(generated)
        pool = unhang.Pool(1)
        os.kept = [looping, generated, pool, pool.map(str, itertools.count()), pool.submit(int)]
        os.kept += [unhang.Queue(), unhang.compat.tqdm(disable=True)]
        os.kept.append(unhang.progress(file=io.StringIO()))
        os.modules = list(sys.modules.values())  # so that their globals are wiped
    """
    assert run_script(source).stderr == ""


def test_a_workers_thread_local_may_hold_an_object_whose_finaliser_takes_the_gil():
    source = """
        import threading, unhang
        local = threading.local()
        def keep():
            local.queue = unhang.Queue()  # A tensor's finaliser does the same.
            local.queue.put(object())
        for _ in range(20):
            with unhang.Pool(2) as pool:
                pool.submit(keep).result()
    """
    assert run_script(source, env={"PYTHONMALLOC": "debug"}).stderr == ""
