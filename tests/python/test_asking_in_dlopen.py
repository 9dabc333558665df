"""A rank that is asked while it loads a library from a file that does not answer."""

import os
import sys

from asking import Asker, line_of, ranks_in
from python_job import FOLLOWED, Job


def test_it_answers_and_still_follows_a_failure(tmp_path):
    source = """
        import ctypes, unhang
        with unhang.guard():
            meet("entered")
            wait_for("settled")
            if RANK == 0:
                ctypes.CDLL("./libdead.so")  # stuck
            wait_for("asked")
            raise MemoryError
    """
    os.mkfifo(tmp_path / "libdead.so")
    with Job(tmp_path, source) as job:
        settings = {"UNHANG_RENDEZVOUS": tmp_path / "meet", "UNHANG_JOIN": 60, "UNHANG_GRACE": 1}
        job.start_ranks(2, **settings).wait_for("entered0", "entered1")
        asker = Asker(sys.executable, "-m", "unhang")
        asker.until(job.processes[0].pid, lambda it: ranks_in(it, "wait_for") == [0, 1])
        (tmp_path / "settled").touch()
        answer = asker.until(job.processes[0].pid, lambda it: "libdead.so" in str(it["groups"]))
        assert ranks_in(answer, "<module>", line_of(job.script, "# stuck")) == [0]
        (tmp_path / "asked").touch()
        assert [ended.status for ended in job.wait()] == [FOLLOWED, 1]
