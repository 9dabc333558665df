"""A loader's worker that crashes, and torchrun's restarts after a death or an error."""

import json
import re
import sys

import pytest
from torch_job import IMPORTS, PATIENT, by_hand, torchrun
from warm_jobs import Server

from python_job import FOLLOWED, Job
from ranks import UNHURRIED
from support import ROOT


@pytest.mark.every_torch
def test_a_workers_crash_is_named_with_its_line(tmp_path):
    source = """
        import ctypes, os
        class Shards(torch.utils.data.Dataset):
            def __len__(self):
                return 8
            def __getitem__(self, index):
                if RANK == 1 and index == 5:
                    ctypes.string_at(8)
                return index
        dist.init_process_group("gloo")
        dist.barrier()
        import unhang.torch
        kind = unhang.torch if os.environ["LOADER"] == "unhang" else torch.utils.data
        list(kind.DataLoader(Shards(), num_workers=2, multiprocessing_context="fork"))
        dist.barrier()
    """
    env, server = by_hand(UNHANG_REPORT="report.json", **UNHURRIED), Server()
    try:
        for loader in ("stock", "unhang"):
            with server.start(tmp_path / loader, 2, IMPORTS, source, LOADER=loader, **env) as job:
                assert job.wait() == [FOLLOWED, 1]
            assert_crash_is_named(job)
    finally:
        server.close()


def assert_crash_is_named(job):
    words = f"worker 1 crashed with SIGSEGV (address 0x8) at {job.line('string_at')} in __getitem__"
    assert all(words in log for log in job.output())
    assert "Unexpected segmentation fault encountered in worker" in job.output()[1]
    death = json.loads((job.folder / "report.json").read_text())["death"]
    assert (death["worker"], death["signal"]) == ("worker 1", "SIGSEGV")


def test_torchrun_restarts_after_a_death_and_not_after_the_same_error(tmp_path):
    """The ranks have no use for torch, which would take most of the time."""
    source = """
        import unhang
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        mark(f"started{attempt}-{RANK}")
        # A rank with a save to make is waited for, so both get to raise their errors.
        with unhang.guard(rendezvous=f"cards{attempt}", on_failure=lambda: None, grace=60) as guard:
            guard.wait_for_ranks(60)
            meet(f"joined{attempt}-")
            if attempt == 0:
                if RANK == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                while guard.step():
                    time.sleep(0.01)
            raise FileNotFoundError(f"shard-{RANK}")
    """
    wrapper = ["--no-python", ROOT / "examples/requeue/attempt.sh", sys.executable]
    with Job(tmp_path, source) as job:
        job.start(
            *torchrun(2, "--max-restarts=3", *wrapper),
            UNHANG_REPORT="report.json",
            **UNHURRIED,
            **PATIENT,
        )
        (ended,) = job.wait()
        assert json.loads(job.read("report.json"))["restart"] == "will_not_help"
    started = sorted(it.name for it in tmp_path.glob("started*"))
    assert (ended.status, started) == (1, ["started0-0", "started0-1", "started1-0", "started1-1"])
    assert re.search(r"rank 0 stops.*: rank 1 on \S+ was lost: its process ended", ended.err)
    assert "not starting again" in ended.err
