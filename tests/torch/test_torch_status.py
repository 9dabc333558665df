"""`unhang status` on an unchanged script under torchrun."""

import sys

from torch_job import IMPORTS, PATIENT, torchrun

from asking import Asker, line_of, ranks_in
from python_job import Job

TROUBLES = """
    import re
    dist.init_process_group("gloo")
    def train(steps):
        for _ in steps:
            dist.all_reduce(torch.ones(1))
    def is_going_on():
        flag = torch.tensor([float(os.path.exists("lock"))])
        dist.all_reduce(flag)
        return not flag.item()
    train(iter(is_going_on, False))
    lock = threading.Lock()
    if RANK == 1:
        lock.acquire()
        threading.Thread(target=lambda: [wait_for("regex"), lock.release()]).start()
    lock.acquire()  # the lock
    train(range(1))
    if RANK == 2:
        re.match("(a+)+$", "a" * 99 + "b")  # the expression
    train(range(1))
"""


def test_the_line_of_a_lock_and_of_an_expression_that_holds_the_gil_is_named(tmp_path):
    ask = Asker(sys.executable, "-m", "unhang")
    with Job(tmp_path, IMPORTS, TROUBLES) as job:
        launcher = job.start(*torchrun(3, "-m", "unhang", "run"), **PATIENT).processes[0].pid
        is_healthy = lambda it: (it["finding"]["kind"], it["world_size"]) == ("healthy", 3)
        ask.until(launcher, is_healthy, patience=100)
        for trouble, mark, odd, others in [
            ("lock", "# the lock", 1, [0, 2]),
            ("regex", "# the expression", 2, [0, 1]),
        ]:
            (tmp_path / trouble).touch()
            line = line_of(job.script, mark)
            places = lambda it: [ranks_in(it, "<module>", line), ranks_in(it, "all_reduce")]  # noqa: B023
            answer = ask.until(launcher, lambda it: places(it) == [[odd], others])  # noqa: B023
            assert answer["groups"][0]["ranks"] == [odd]
            assert answer["finding"]["kind"] != "healthy"
            text = ask.text(launcher)
            print(text)
            first = text.splitlines()[3]
            assert first.startswith(f"rank {odd} ") and f"train.py:{line} <module>" in first
            assert ("holds the GIL" in first) == (trouble == "regex")
            assert " train > all_reduce" in text
