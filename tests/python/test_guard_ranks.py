"""The Python guard on four real ranks, started by hand."""

import json
import os
import pickle
import re
import signal
import socket
import sys

import pytest

import unhang
from python_job import FOLLOWED, UNHANG_RUN, Job
from support import has_ended, wait_until

JOIN = """
    import unhang
    def joined(**options):
        guard = unhang.guard(**options)
        guard.wait_for_ranks(60)
        return guard
"""


@pytest.fixture
def start(tmp_path):
    def start(source, **env):
        job = Job(tmp_path, JOIN, source)
        return job.start_ranks(4, UNHANG_RENDEZVOUS=tmp_path / "cards", **env)

    return start


def test_every_way_of_waiting_ends_with_the_cause(start):
    source = """
        import pickle
        with joined(report="report.json") as guard:
            guard.step(), guard.step()
            print("buffered", RANK, flush=RANK == 0)
            meet("ready")
            if RANK == 0:
                hold_the_gil()
            if RANK == 1:
                threading.Event().wait()
            if RANK == 2:
                raise ValueError("bad shard")
            try:
                while guard.step():
                    time.sleep(0.001)
            except unhang.PeerFailed as error:
                with open("error", "wb") as file:
                    pickle.dump(error, file)
                raise
    """
    with start(source, UNHANG_LAST_WORDS=1) as job:
        ended = job.wait()
    assert [rank.status for rank in ended] == [FOLLOWED, FOLLOWED, 1, FOLLOWED]
    assert [rank.out for rank in ended] == [f"buffered {rank}\n" for rank in range(4)]
    assert [rank.err.count("Traceback") for rank in ended] == [0, 0, 1, 0]
    cause = f"rank 2 on {socket.gethostname()} failed at step 2: ValueError: bad shard"
    assert all(cause in rank.err for rank in ended)
    assert ended[3].err.count("\n") == 1

    error = pickle.loads((job.folder / "error").read_bytes())
    assert type(error) is unhang.PeerFailed
    assert (error.rank, error.host, error.step) == (2, socket.gethostname(), 2)
    assert error.message == "ValueError: bad shard"
    assert cause in str(error)
    assert "bad shard" in json.dumps(json.loads(job.read("report.json")))


def test_a_cancelled_wait_and_the_end_of_the_block_raise_peer_failed(start):
    source = """
        try:
            with joined(grace=30):
                batches = unhang.prefetch(iter(lambda: time.sleep(0.01), 0))
                meet("ready")
                if RANK == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                if RANK == 1:
                    for batch in batches:
                        pass
                while "lost" not in open(f"{RANK}.err").read():
                    time.sleep(0.005)
        except unhang.PeerFailed as error:
            print(error.rank)
            raise
    """
    with start(source) as job:
        killed, *others = job.wait()
    assert killed.status == -signal.SIGKILL
    assert [rank[:2] for rank in others] == [(FOLLOWED, "0\n")] * 3
    assert not any("Traceback" in rank.err for rank in others)


IN_WITH = "with joined():\n    fail()"
UNDER_RUN = "unhang.current_guard().wait_for_ranks(60)\nfail()"
LEFT_OPEN = "joined()\nfail()"


@pytest.mark.parametrize("way", [IN_WITH, UNDER_RUN, LEFT_OPEN], ids=["with", "run", "left open"])
@pytest.mark.parametrize("interruption", ["pending", "while it is described"])
def test_a_signal_handler_cannot_hide_an_error(tmp_path, way, interruption):
    if (way, interruption) == (IN_WITH, "pending") and sys.version_info < (3, 11):
        pytest.skip("Python 3.10 runs a handler that is due in place of __exit__")
    source = f"""
        import _thread, itertools, operator
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
        class Interrupted(Exception):
            def __str__(self, times=[1, 2]):
                if times:
                    times.pop()
                    signal.raise_signal(signal.SIGALRM)
                return "division by zero"
        def fail():
            meet("ready")
            if RANK == 0:
                threading.Event().wait()
            if {interruption != "pending"}:
                raise Interrupted
            # No bytecode runs between these two, so the handler is due as the error is raised.
            calls = [(_thread.interrupt_main, signal.SIGALRM), (operator.truediv, 1, 0)]
            [*itertools.starmap(type(len).__call__, calls)]
    """
    with Job(tmp_path, JOIN, source, way) as job:
        command = UNHANG_RUN if way is UNDER_RUN else []
        env = {"UNHANG_RENDEZVOUS": tmp_path / "cards", "UNHANG_GRACE": 0.05}
        ended = job.start_ranks(2, *command, **env).wait(30)
    assert [rank.status for rank in ended] == [FOLLOWED, 1]
    assert all(": division by zero" in rank.err for rank in ended)


def test_the_ranks_hear_of_an_error_that_never_finishes_describing_itself(start):
    source = """
        class Stuck(Exception):
            def __str__(self):
                threading.Event().wait()
        with joined(grace=0.05, deadline=3):
            meet("ready")
            if RANK == 1:
                raise Stuck
            threading.Event().wait()
    """
    with start(source) as job:
        ended = job.wait(30)
    assert [rank.status for rank in ended] == [FOLLOWED, 1, FOLLOWED, FOLLOWED]
    assert all(re.search("rank 1 .* failed.*: Stuck", rank.err) for rank in ended)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TaskGroup came with Python 3.11")
def test_followers_hear_the_errors_inside_a_group(start):
    source = """
        import asyncio
        async def load():
            raise MemoryError("no room")
        async def nest(inner):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(inner)
        with joined() as guard:
            meet("ready")
            if RANK == 1:
                asyncio.run(nest(nest(load())))
            threading.Event().wait()
    """
    with start(source) as job:
        ended = job.wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 1, FOLLOWED, FOLLOWED]
    assert all("MemoryError: no room (in ExceptionGroup: unhandled" in rank.err for rank in ended)


def test_a_protected_section_holds_every_rank_and_sigterm(start):
    source = """
        with joined(grace=0.05, deadline=0.3) as guard:
            if RANK == 0:
                with guard.protect():
                    meet("ready")
                    wait_for("go on")
                    mark("saved")
            else:
                meet("ready")
            if RANK == 1:
                raise ValueError("meanwhile")
            threading.Event().wait()
    """
    with start(source) as job:
        wait_until(lambda: all("meanwhile" in job.ended(r).err for r in range(4)), "the notice")
        job.processes[0].terminate()
        with pytest.raises(AssertionError, match="timed out"):
            wait_until(lambda: any(p.poll() is not None for p in job.processes), "an exit", 0.8)
        (job.folder / "go on").touch()
        assert all(rank.status != 0 for rank in job.wait())
    assert (job.folder / "saved").exists()


def test_a_signal_to_one_rank_stops_all_at_one_step_and_the_earlier_handler_is_kept(start):
    source = """
        calls = []
        signal.signal(signal.SIGUSR1, lambda number, frame: calls.append(number))
        with joined(stop_signals=[signal.SIGUSR1]) as guard:
            meet("ready")
            steps = 0
            while guard.step():
                steps += 1
                time.sleep(0.001 * (RANK + 1))
        inside = len(calls)
        signal.raise_signal(signal.SIGUSR1)
        print(steps, inside, len(calls) - inside)
    """
    with start(source) as job:
        job.wait_for(*(f"ready{rank}" for rank in range(4)))
        job.processes[3].send_signal(signal.SIGUSR1)
        ended = job.wait()
    steps = ended[0].out.split()[0]
    assert [rank[:2] for rank in ended] == [(0, f"{steps} {int(r == 3)} 1\n") for r in range(4)]


def test_a_retry_loop_gets_a_new_lifeline_each_time(start):
    source = """
        for attempt in range(3):
            try:
                with joined(grace=30) as guard:
                    meet(f"ready{attempt}-")
                    if RANK == attempt < 2:
                        raise MemoryError
                    while attempt < 2 and guard.step():
                        time.sleep(0.001)
            except MemoryError:
                print(RANK)
            except unhang.PeerFailed as error:
                print(error.rank)
    """
    with start(source) as job:
        assert [rank[:2] for rank in job.wait()] == [(0, "0\n1\n")] * 4


def test_rank_arguments_and_a_rendezvous_of_ones_own(tmp_path):
    source = """
        RANK = int(os.environ["MY_RANK"])
        class Files:
            def publish(self, card):
                mark(f"card{RANK}", card)
            def lookup(self, rank):
                return open(f"card{rank}").read() if os.path.exists(f"card{rank}") else None
        with joined(rank=RANK, world_size=2, rendezvous=Files()):
            meet("ready", range(2))
            if RANK == 0:
                threading.Event().wait()
            try:
                raise OSError("disk full")
            except OSError:
                sys.exit(3)
    """
    with Job(tmp_path, JOIN, source) as job:
        follower, failed = job.start(MY_RANK=0, UNHANG_GRACE=0).start(MY_RANK=1).wait()
    assert (follower.status, failed.status) == (FOLLOWED, 3)
    assert "rank 1" in follower.err
    assert "OSError: disk full" in follower.err


def test_an_adopted_child_dies_with_its_rank_and_not_with_its_thread(tmp_path):
    source = """
        import subprocess, unhang
        def start_children():
            adopted, bystander = (subprocess.Popen(["sleep", "600"]) for _ in range(2))
            guard.adopt(adopted.pid)
            pids.extend([adopted.pid, bystander.pid])
        with unhang.guard() as guard:
            pids = []
            thread = threading.Thread(target=start_children)
            thread.start(), thread.join()
            mark("pids", " ".join(map(str, pids)))
            threading.Event().wait()
    """

    with Job(tmp_path, source) as job:
        job.start().wait_for("pids")
        adopted, bystander = map(int, job.read("pids").split())
        try:
            assert not has_ended(adopted)
            job.processes[0].kill()
            wait_until(lambda: has_ended(adopted), "the adopted child to die")
            assert not has_ended(bystander)
        finally:
            os.kill(bystander, signal.SIGKILL)
