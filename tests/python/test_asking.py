"""`unhang status` and `unhang.status` on Python processes, which asking must never harm."""

import contextlib
import os
import sys
import time

import pytest

import unhang
from asking import JOB_REQUEST, REQUEST, Asker, connect, line_of, ranks_in, read_to_end
from python_job import UNHANG_RUN, Job, run_alone
from support import run, wait_until

ask = Asker(sys.executable, "-m", "unhang")


def threads_in(answer, function):
    groups = [it for it in answer["groups"] if function in [f["function"] for f in it["stack"]]]
    return [thread for group in groups for thread in group["threads"]]


def test_a_rank_that_waits_for_data_names_the_stage_and_where_it_is(tmp_path):
    source = """
        import unhang
        def shards():
            yield 0
            yield open("shard").read()  # never opens
        with unhang.guard() as guard:
            if RANK == 1:
                with unhang.label("load"):
                    list(unhang.prefetch(shards(), name="read"))
            wait_for("ask")
            while "waits for" not in str(answer := unhang.status()):
                pass
            mark("answer", answer)
            wait_for("never")
    """
    os.mkfifo(tmp_path / "shard")
    with Job(tmp_path, source) as job:
        job.start_ranks(3, UNHANG_RENDEZVOUS=tmp_path, UNHANG_JOIN=60)
        pid = job.processes[0].pid
        is_stuck = lambda it: any(thread["sleeps_in"] for thread in threads_in(it, "shards"))
        answer = ask.until(pid, lambda it: is_stuck(it) and ranks_in(it, "wait_for") == [0, 2])
        (producer,) = threads_in(answer, "shards")
        assert producer["works_for"] == {"kind": "prefetch", "name": "read"}
        assert producer["sleeps_in"] == {"call": "openat", "file": str(tmp_path / "shard")}
        (tmp_path / "ask").touch()
        job.wait_for("answer")
        assert unhang.status(pid).svg().startswith("<svg")
        line = line_of(job.script, "never opens")
        # Python waits in slices, so on a busy machine it is often found between two.
        in_a_slice = lambda get: wait_until(lambda: "waits for" in (it := get()) and it, "a wait")
        command, call = lambda: ask.text(pid), lambda: str(unhang.status(pid))
        for text in [in_a_slice(command), in_a_slice(call), job.read("answer")]:
            assert "train.py, 3 ranks on " in text
            assert 'waits for prefetch "read"' in text and 'in "load"' in text, text
            assert f"train.py:{line} shards" in text


def test_a_process_with_no_guard_describes_itself_and_a_bad_pid_is_named():
    answer = unhang.status()
    assert ranks_in(answer, "test_a_process_with_no_guard") == [0]
    assert "_pytest" in answer.text(full=True) and "_pytest" not in str(answer)
    with pytest.raises(unhang.Unavailable, match="there is no process 2147483647"):
        unhang.status(2**31 - 1)
    with pytest.raises(ValueError, match="pid must be 1 or more"):
        unhang.status(0)
    wrong = run([sys.executable, "-m", "unhang", "status", "--pid", "one"])
    assert wrong.returncode == 2 and '--pid is "one"' in wrong.stderr


def test_deep_stacks_and_many_threads_are_cut_and_say_so(tmp_path):
    source = """
        import unhang
        def dive(depth):
            return dive(depth - 1) if depth else print(unhang.status())
        threading.stack_size(1 << 17)
        for _ in range(1000):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        with unhang.guard():
            dive(900)
    """
    ended = run_alone(tmp_path, source)
    assert "frames are cut]" in ended.out and "more threads are cut" in ended.out
    assert len(ended.out.splitlines()) < 20


def test_an_answer_larger_than_a_sockets_buffer_waits_for_no_client(tmp_path):
    source = """
        import unhang
        for number in range(250):
            name = f"f{number}" + "x" * 900
            exec(compile(f"def {name}(): time.sleep(600)", name, "exec"))
            threading.Thread(target=globals()[name], name="sleeper", daemon=True).start()
        with unhang.guard():
            mark("ready")
            wait_for("end")
    """
    with Job(tmp_path, source) as job:
        pid = job.start().processes[0].pid
        job.wait_for("ready")
        is_cut = lambda it: any("more threads are cut" in gap["summary"] for gap in it["gaps"])
        # How many stacks that takes depends on the paths in their native frames.
        assert len(str(ask.until(pid, is_cut)["groups"])) > 256 << 10
        with connect(pid) as deaf:
            deaf.send(REQUEST)
            assert deaf.recv(6) == b"unhang"
            assert ask.json(pid)["unanswered"] == []
            (tmp_path / "end").touch()
            assert job.wait()[0] == (0, "", "")


def test_a_script_under_unhang_run_can_be_asked_until_its_interpreter_ends(tmp_path):
    source = """
        import atexit
        def lingering_thread():
            wait_for("first")
        def last_handler():
            wait_for("second")
        threading.Thread(target=lingering_thread).start()
        atexit.register(last_handler)
    """
    with Job(tmp_path, source) as job:
        pid = job.start(*UNHANG_RUN).processes[0].pid
        ask.until(
            pid, lambda it: ranks_in(it, "lingering_thread") == ranks_in(it, "_shutdown") == [0]
        )
        (tmp_path / "first").touch()
        ask.until(pid, lambda it: ranks_in(it, "last_handler") == [0])
        (tmp_path / "second").touch()
        assert job.wait()[0] == (0, "", "")


def test_a_script_that_starts_ranks_stands_for_their_job(tmp_path):
    source = """
        import subprocess, unhang
        if "RANK" in os.environ:
            with unhang.guard():
                wait_for("end")
        else:
            env = {**os.environ, "WORLD_SIZE": "2", "UNHANG_RENDEZVOUS": "cards"}
            ranks = [subprocess.Popen([sys.executable, __file__], env={**env, "RANK": rank}) for rank in "01"]
            [rank.wait() for rank in ranks]
    """  # noqa: E501
    with Job(tmp_path, source) as job:
        pid = job.start(*UNHANG_RUN).processes[0].pid
        ask.until(pid, lambda it: ranks_in(it, "wait_for") == [0, 1])


CHURN = """
    import ctypes, gc, hashlib, importlib, unhang
    libc = ctypes.CDLL(None, use_errno=True)
    def round_of_work():
        digest = hashlib.sha256()
        threads = [threading.Thread(target=sum, args=[range(9999)]) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        sys.modules.pop("colorsys", None)
        digest.update(repr(importlib.import_module("colorsys").rgb_to_hsv(1, 2, 3)).encode())
        gc.collect(0)
        libc.dlopen.restype = ctypes.c_void_p
        assert libc.dlclose(ctypes.c_void_p(libc.dlopen(b"libresolv.so.2", 2))) == 0
        if (child := os.fork()) == 0:
            os._exit(7)
        digest.update(b"%d" % os.waitpid(child, 0)[1])
        assert libc.usleep(3000) == 0 and libc.poll(None, 0, 3) == 0
        return digest.hexdigest()
    expected = round_of_work()
    with unhang.guard() as guard:
        mark(f"ready{RANK}")
        while not os.path.exists("end"):
            assert round_of_work() == expected
            guard.step()
"""


def test_asking_a_hundred_times_a_second_changes_nothing(tmp_path):
    def send(process, request):
        client = connect(process.pid)
        client.send(request)
        time.sleep(0.005)
        return client

    with Job(tmp_path, CHURN) as job:
        job.start_ranks(2, sys.executable, "-Wignore", UNHANG_RENDEZVOUS=tmp_path, UNHANG_JOIN=60)
        job.wait_for("ready0", "ready1")
        ask.until(job.processes[1].pid, lambda it: ranks_in(it, "<module>") == [0, 1])
        work = list(zip(job.processes, (REQUEST, JOB_REQUEST), strict=True))
        clients = [send(*each) for each in work * 300]
        answers = [read_to_end(client) for client in clients]
        assert all(b"MainThread" in answer for answer in answers)
        # A stack that changes under every walk is marked as torn, and may have no frames.
        assert any(b"round_of_work" in answer for answer in answers)
        (tmp_path / "end").touch()
        while any(process.poll() is None for process in job.processes):
            for each in work:
                with contextlib.suppress(ConnectionError, TypeError):  # its socket has gone
                    send(*each).close()
        assert job.wait() == [(0, "", "")] * 2
