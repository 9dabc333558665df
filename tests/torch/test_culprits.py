"""Stock Gloo scripts under `unhang run`: who is named, what is proven, and what is left alone."""

import contextlib
import json
import os
import pickle
import signal
import time
from importlib import metadata
from textwrap import dedent

import pytest
from torch_job import IMPORTS, PATIENT
from warm_jobs import Server

import unhang
from python_job import FOLLOWED, STALLED
from support import wait_until

needs_recorder = pytest.mark.skipif(
    metadata.version("torch").startswith(("2.6.", "2.7.")), reason="Gloo has no flight recorder"
)

START = """
    import datetime
    import torch.distributed._functional_collectives as functional
    from torch.nn.parallel import DistributedDataParallel
    size = int(os.environ["WORLD_SIZE"])
    address = f"file://{os.getcwd()}/store"
    dist.init_process_group("gloo", init_method=address, rank=RANK, world_size=size)
    import unhang
    unhang.current_guard().wait_for_ranks(60)
    tensor = torch.ones(4)
    def ddp(steps):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        for _ in range(steps):
            model(tensor).sum().backward()
        return model
    def compute_until(name):
        while not os.path.exists(name):
            torch.ones(200, 200).sum()
    meet("started")
"""
# A rank that leaves first would take the connections with it. Python's shutdown is only slow.
END = "\nmeet('done')\ndist.destroy_process_group()\nos._exit(0)\n"


@pytest.fixture(scope="module")
def start():
    server = Server()
    yield lambda folder, ranks, source, **env: server.start(
        folder, ranks, IMPORTS, START, source, END, **PATIENT, **env
    )
    server.close()


def finding_when(job, condition):
    """The first that meets `condition`, as ranks take a moment to reach their places."""
    job.wait_for(*(f"started{rank}" for rank in job.ranks))
    end = time.monotonic() + 30
    while not condition(finding := unhang.status(job.pid())["finding"]):
        assert time.monotonic() < end, finding
    return finding


def proof(job):
    return finding_when(job, lambda finding: finding["proven"])


def sides(finding, *fields):
    return sorted((side["ranks"], *map(side.get, fields)) for side in finding["sides"])


OPERATIONS_DIFFER = """
    model = ddp(3)
    if RANK == 1:
        dist.barrier()  # odd
    model(tensor).sum().backward()  # usual
"""
ORDERS_DIFFER = """
    groups = [dist.new_group(), dist.new_group()]
    if RANK == 0:
        dist.all_reduce(tensor, group=groups[0])  # first
    dist.all_reduce(tensor, group=groups[1])  # second
"""


@needs_recorder
def test_a_barrier_in_place_of_ddps_all_reduce(start, tmp_path):
    with start(tmp_path, 3, OPERATIONS_DIFFER) as job:
        finding = proof(job)
    assert (finding["kind"], finding["ranks"]) == ("mismatch", [1])
    assert sides(finding, "operation", "site") == [
        ([0, 2], "all_reduce", job.line("# usual")),
        ([1], "barrier", job.line("# odd")),
    ]


# Gloo lets one rank through this, so it waits in the next call.
SIZES_DIFFER = """
    dist.all_reduce(torch.ones(2 ** 20 * (1 + RANK)))  # here
    dist.barrier()
"""


@pytest.mark.every_torch
@pytest.mark.parametrize(
    ("source", "field", "values"),
    [
        pytest.param(SIZES_DIFFER, "bytes", [2**22, 2**23], marks=needs_recorder),
        ("dist.broadcast(tensor, 1 - RANK)  # here", "peer", [1, 0]),
    ],
    ids=["size", "root"],
)
def test_one_operation_with_different_arguments(start, tmp_path, source, field, values):
    with start(tmp_path, 2, source) as job:
        finding = proof(job)
    assert finding["kind"] == "mismatch"
    line = job.line("# here")
    assert sides(finding, field, "site") == [([0], values[0], line), ([1], values[1], line)]


@pytest.mark.every_torch
def test_groups_entered_in_different_orders(start, tmp_path):
    with start(tmp_path, 2, ORDERS_DIFFER) as job:
        finding = proof(job)
    assert finding["kind"] == "deadlock"
    assert sides(finding, "site") == [([0], job.line("# first")), ([1], job.line("# second"))]


@needs_recorder
def test_functional_calls_that_are_waited_for(start, tmp_path):
    source = """
        groups = [dist.new_group(), dist.new_group()]
        if RANK == 0:
            total = functional.all_reduce(tensor, "sum", groups[0])  # first
            total.wait()
        total = functional.all_reduce(tensor, "sum", groups[1])  # second
        total + 1
    """
    with start(tmp_path, 2, source) as job:
        finding = proof(job)
    assert sides(finding, "site") == [([0], job.line("# first")), ([1], job.line("# second"))]


@pytest.mark.every_torch
def test_a_ring_of_receives_after_the_recorder_has_dropped_its_sends(start, tmp_path):
    source = """
        for _ in range(10):
            work = dist.isend(tensor, (RANK + 1) % 3)
            dist.recv(torch.ones(4), (RANK - 1) % 3)
            work.wait()
        dist.recv(tensor, (RANK - 1) % 3)  # ring
    """
    with start(tmp_path, 3, source, TORCH_FR_BUFFER_SIZE=5) as job:
        finding = proof(job)
    assert finding["kind"] == "deadlock"
    line = job.line("# ring")
    assert sides(finding, "peer", "site") == [([0], 2, line), ([1], 0, line), ([2], 1, line)]


@pytest.mark.every_torch
def test_a_stuck_rank_at_the_end_of_a_chain_through_three_kinds_of_group(start, tmp_path):
    source = """
        def load():
            time.sleep(600)  # stuck
        tensor_group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][RANK // 2 % 2]
        data_group = dist.new_group([0, 4])
        if RANK == 3:
            load()
        if RANK == 1:
            dist.recv(tensor, 2)
        if RANK < 4:
            dist.all_reduce(tensor, group=tensor_group)
        dist.all_reduce(tensor, group=data_group)
    """
    with start(tmp_path, 5, source) as job:
        words = ["3 more ranks wait", job.line("# stuck")]
        finding = finding_when(job, lambda finding: all(it in finding["summary"] for it in words))
    assert (finding["kind"], finding["ranks"], finding["proven"]) == ("absent", [3], False)


def test_a_thread_that_has_died_is_shown(start, tmp_path):
    source = """
        def read():
            raise OSError("no such shard")
        if RANK == 1:
            reader = threading.Thread(target=read, name="reader")
            reader.start()
            reader.join()
            mark("died")
            time.sleep(600)
        dist.barrier()
    """
    with start(tmp_path, 2, source) as job:
        job.wait_for("died")
        text = str(unhang.status(job.pid()))
    assert "OSError: no such shard" in job.output()[1]
    assert "OSError: no such shard" in text
    assert job.line("no such shard") in text


@needs_recorder
def test_a_rank_that_holds_the_gil_is_named_while_the_others_are_in_fsdp(start, tmp_path):
    source = """
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        model = fully_shard(torch.nn.Linear(4, 4), mesh=init_device_mesh("cpu", (3,)))
        model(tensor).sum().backward()
        meet("stepped")
        if RANK == 2:
            hold_the_gil()
        model(tensor)  # forward
    """
    with start(tmp_path, 3, source) as job:
        job.wait_for("stepped0", "stepped1", "stepped2")
        finding = finding_when(job, lambda finding: [0, 1] in [s[0] for s in sides(finding)])
    assert (finding["kind"], finding["ranks"], finding["proven"]) == ("absent", [2], False)
    assert sides(finding, "operation", "site") == [([0, 1], "all_gather", job.line("# forward"))]


def test_a_slow_rank(start, tmp_path):
    source = """
        model = ddp(3)
        meet("stepped")
        while True:
            time.sleep(0.02)
            if RANK == 1:
                time.sleep(0.1)  # extra
            model(tensor).sum().backward()
    """
    with start(tmp_path, 3, source) as job:
        job.wait_for("stepped0", "stepped1", "stepped2")
        finding = unhang.status(job.pid(), seconds=3)["finding"]
    assert (finding["kind"], finding["ranks"]) == ("slow", [1])
    assert job.line("# extra") in finding["summary"]


# Each is the cycle that is proven above, but for one thing that could still end it.
DOUBTFUL = {
    "other_thread": """
        thread = threading.Thread(target=dist.barrier)
        thread.start()
        thread.join()
        for _ in range(10):
            dist.barrier()
        wait = lambda: dist.all_reduce(tensor, group=groups[RANK])
    """,
    "short_timeout": """
        groups[0] = dist.new_group(timeout=datetime.timedelta(minutes=5))
        wait = lambda: dist.all_reduce(tensor, group=groups[RANK])
    """,
    "own_limit": """
        wait = lambda: dist.irecv(tensor, 1 - RANK).wait(datetime.timedelta(hours=1))
    """,
    "any_source": "wait = lambda: dist.recv(tensor)\n",
    "send_pending": """
        work = dist.isend(torch.ones(4), 1 - RANK, tag=1)
        wait = lambda: dist.all_reduce(tensor, group=groups[RANK])
    """,
    "not_waited_for": """
        work = dist.all_reduce(tensor, group=groups[RANK], async_op=True)
        wait = lambda: work.get_future().wait()
    """,
    "incomplete": """
        from torch.distributed.algorithms.join import Join
        model = ddp(0)
        def wait():
            with Join([model]):
                if RANK == 1:
                    dist.all_reduce(tensor, group=groups[RANK])
    """,
}


@pytest.mark.every_torch
@pytest.mark.parametrize("doubt", DOUBTFUL)
def test_a_cycle_with_a_doubt_is_not_proven(start, tmp_path, doubt):
    if doubt == "not_waited_for" and needs_recorder.args[0]:
        pytest.skip("Gloo has no flight recorder")
    source = "groups = [dist.new_group(), dist.new_group()]\n", DOUBTFUL[doubt], "wait()\n"
    with start(tmp_path, 2, "".join(map(dedent, source)), TORCH_FR_BUFFER_SIZE=5) as job:
        is_settled = lambda it: it["kind"] == "deadlock" and "seen_once" not in it["doubts"]
        finding = finding_when(job, is_settled)
    assert not finding["proven"]
    assert doubt in finding["doubts"]


@needs_recorder
def test_the_guard_ends_a_proven_job_and_writes_the_dumps_that_were_asked_for(start, tmp_path):
    env = {"UNHANG_DEADLOCK": 1, "UNHANG_REPORT": "report.json"}
    with (
        start(tmp_path / "a", 3, OPERATIONS_DIFFER, **env, TORCH_FR_DUMP_TEMP_FILE="d/r") as first,
        start(tmp_path / "b", 2, ORDERS_DIFFER, **env, XDG_CACHE_HOME=tmp_path / "cache") as second,
    ):
        for job, marks in ((first, ["# odd", "# usual"]), (second, ["# first", "# second"])):
            assert STALLED in job.wait()
            assert 0 not in job.wait()
            assert all(job.line(mark) in log for mark in marks for log in job.output())
    kinds = [json.loads((it.folder / "report.json").read_text())["kind"] for it in (first, second)]
    assert kinds == ["mismatch", "deadlock"]
    dumps = [pickle.loads((first.folder / f"d/r{rank}").read_bytes()) for rank in first.ranks]
    names = [dump["entries"][-1]["profiling_name"] for dump in dumps]
    assert names == ["gloo:all_reduce", "gloo:barrier", "gloo:all_reduce"]
    assert not list(tmp_path.glob("cache/torch/*rank*"))


@needs_recorder
def test_a_failure_writes_the_dump_of_a_rank_that_is_stuck(start, tmp_path):
    source = """
        second = dist.new_group()
        if RANK == 1:
            wait_for("go")
            raise ValueError("bad batch")
        dist.all_reduce(tensor, group=second)
    """
    with start(tmp_path, 2, source, TORCH_NCCL_DUMP_ON_TIMEOUT=1, XDG_CACHE_HOME=tmp_path) as job:
        finding_when(job, lambda finding: finding["kind"] == "absent")
        job.mark("go")
        assert job.wait() == [FOLLOWED, 1]
    dumps = [pickle.loads(path.read_bytes()) for path in sorted(tmp_path.glob("torch/*rank_*"))]
    assert [len(dump["entries"]) for dump in dumps] == [1, 0]


def test_the_guard_reports_an_absent_rank_and_lets_the_job_go_on(start, tmp_path):
    source = """
        if RANK == 1:
            open("fifo").read()  # stuck
        ddp(2)
    """
    os.mkfifo(tmp_path / "fifo")
    with start(tmp_path, 2, source, UNHANG_STALL_REPORT=3) as job:
        is_named = lambda: f"for rank 1, at {job.line('# stuck')}" in job.output()[0]
        wait_until(is_named, "the report", 60)
        (tmp_path / "fifo").write_text("")
        assert job.wait() == [0, 0]


# Each stays in its doubtful state until the mark "go".
SILENT = {
    "evaluating": """
        ddp(2)
        if RANK == 0:
            compute_until("go")
        dist.barrier()
    """,
    "checkpoint": """
        if RANK == 0:
            with unhang.protect():
                wait_for("go")
        dist.barrier()
    """,
    "join": """
        model = ddp(0)
        with model.join():
            for step in range(2 + 2 * RANK):
                if step == 3:
                    wait_for("go")
                model(tensor).sum().backward()
    """,
    "second thread": """
        groups = [dist.new_group(), dist.new_group()]
        def other():
            dist.barrier()
            mark(f"used{RANK}")
            wait_for("go")
            dist.all_reduce(torch.ones(4), group=groups[1 - RANK])
        thread = threading.Thread(target=other)
        thread.start()
        wait_for(f"used{RANK}")
        dist.all_reduce(tensor, group=groups[RANK])
        thread.join()
    """,
    "asynchronous": """
        groups = [dist.new_group(), dist.new_group()]
        work = dist.all_reduce(torch.ones(4), group=groups[RANK], async_op=True)
        wait_for("go")
        dist.all_reduce(tensor, group=groups[1 - RANK])
        work.wait()
    """,
    "another engine": """
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        if RANK != 1:
            own = dist.ProcessGroupGloo(dist.FileStore("own", 2), RANK // 2, 2)
        if RANK == 2:
            compute_until("go")
            own.barrier().wait()
        elif RANK == 0:
            work = dist.all_reduce(torch.ones(4), group=groups[0], async_op=True)
            own.barrier().wait()
        if RANK < 2:
            dist.all_reduce(tensor, group=groups[1])
            work.wait() if RANK == 0 else dist.all_reduce(tensor, group=groups[0])
    """,
    "any source": """
        if RANK == 2:
            wait_for("go")
        else:
            dist.recv(tensor, None if RANK == 0 else 0)
        if RANK != 1:
            dist.send(tensor, (RANK + 1) % 3)
    """,
    "sizes that may differ": """
        if RANK == 2:
            wait_for("go")
        sent, received = torch.ones(3 * (RANK + 1)), torch.ones(6)
        dist.all_to_all_single(received, sent, [1, 2, 3], [RANK + 1] * 3)
    """,
}
NOISY = {
    "stopped": """
        if RANK == 1:
            mark("stopping")
            os.kill(os.getpid(), signal.SIGSTOP)
        ddp(2)
    """,
    "recovers": """
        groups = [dist.new_group(timeout=datetime.timedelta(seconds=8)) for _ in range(2)]
        try:
            dist.all_reduce(tensor, group=groups[RANK])
        except RuntimeError:
            dist.barrier()
        else:
            raise AssertionError("it did not time out")
    """,
}


@pytest.mark.timeout(240)
def test_healthy_jobs_end_well(start, tmp_path):
    with contextlib.ExitStack() as stack:
        jobs = {
            name: stack.enter_context(
                start(tmp_path / str(at), 2 + ("RANK == 2" in source), source, UNHANG_DEADLOCK=1)
            )
            for at, (name, source) in enumerate((SILENT | NOISY).items())
        }
        for job in jobs.values():
            job.wait_for(*(f"started{rank}" for rank in job.ranks))
        jobs["stopped"].wait_for("stopping")
        time.sleep(9)  # longer than the guard takes to report a proof and end the job
        os.kill(jobs["stopped"].pid(1), signal.SIGCONT)
        for job in jobs.values():
            job.mark("go")
        assert {name: set(job.wait()) for name, job in jobs.items()} == {it: {0} for it in jobs}
    assert [name for name in SILENT if "unhang" in "".join(jobs[name].output())] == []


def test_a_work_written_in_python_is_waited_for_as_before(start, tmp_path):
    source = """
        class Own(dist.Work):
            def wait(self, timeout=None):
                return "own"
        from torch._C._distributed_c10d import _create_work_from_future
        future = torch.futures.Future()
        future.set_result([tensor])
        assert Own().wait() == "own" and _create_work_from_future(future).wait()
        assert dist.barrier(async_op=True).wait(timeout=datetime.timedelta(seconds=60))
    """
    with start(tmp_path, 1, source) as job:
        assert job.wait() == [0]


def test_the_calls_of_an_nccl_batch_end_with_it(start, tmp_path):
    source = """
        from unhang.torch._guard.recorder import end_batches
        def entry(name, retired=False):
            fields = {"pg_id": 0, "is_p2p": True, "collective_seq_id": 3, "state": "scheduled"}
            return {**fields, "profiling_name": f"nccl:{name}", "retired": retired}
        calls = ["send 0->1", "recv 0<-1"]
        listed = [*map(entry, calls), entry("coalesced", True), *map(entry, [*calls, "coalesced"])]
        end_batches(listed)
        assert [each["retired"] for each in listed] == [True] * 3 + [False] * 3
    """
    with start(tmp_path, 1, source) as job:
        assert job.wait() == [0]
