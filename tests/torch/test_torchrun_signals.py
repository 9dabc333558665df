"""Signals to a real torchrun, which passes them on to every rank. No save is lost."""

import signal

import pytest
import torch
from torch_job import IMPORTS, PATIENT, torchrun

from python_job import Job

HASTY = {"UNHANG_GRACE": 0.05, "UNHANG_DEADLINE": 0.5, **PATIENT}
# A test run in the background of a shell inherits an ignored SIGINT.
START = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dist.init_process_group("gloo")
"""


def signalled(folder, source, number, *options, **env):
    with Job(folder, IMPORTS, START, source) as job:
        job.start(*torchrun(2, *options, "-m", "unhang", "run"), **HASTY | env)
        job.wait_for("ready0", "ready1")
        job.processes[0].send_signal(number)
        return job.wait()[0]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_a_rank_that_saves_after_the_signal_outlives_one_that_gives_up(tmp_path, number):
    source = """
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            mark(f"ready{RANK}")
            wait_for("never")
        except KeyboardInterrupt:
            if RANK == 0:
                time.sleep(2.5)
                torch.save(torch.ones(3), "saved.pt")
            raise
    """
    # The grace is also the time that a rank has to take its signal.
    signalled(tmp_path, source, number, UNHANG_GRACE=1)
    assert torch.load(tmp_path / "saved.pt").tolist() == [1, 1, 1]


def test_ctrl_c_inside_torch_save_waits_for_the_file(tmp_path):
    source = """
        class Slow:
            def __reduce__(self):
                mark("ready0")
                wait_for("interrupted1")
                time.sleep(1)
                return set, ([7],)
        try:
            if RANK == 0:
                torch.save(Slow(), "saved.pt")
            mark(f"ready{RANK}")
            wait_for("never")
        finally:
            mark(f"interrupted{RANK}", repr(sys.exc_info()[1]))
    """
    signalled(tmp_path, source, signal.SIGINT)
    assert torch.load(tmp_path / "saved.pt", weights_only=False) == {7}
    assert (tmp_path / "interrupted0").read_text() == "KeyboardInterrupt()"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("TERM", [], marks=pytest.mark.every_torch),
        ("USR1", ["--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", "--shutdown-timeout=110"]),
    ],
)
def test_the_recipes_for_preemption_under_slurm(tmp_path, name, options):
    source = """
        import unhang
        steps = 0
        while unhang.step():
            dist.all_reduce(torch.ones(1))
            steps += 1
            mark(f"ready{RANK}")
        torch.save(steps, f"saved{RANK}.pt")
        dist.destroy_process_group()
    """
    signalled(tmp_path, source, signal.Signals[f"SIG{name}"], *options, UNHANG_STOP_SIGNALS=name)
    assert torch.load(tmp_path / "saved0.pt") == torch.load(tmp_path / "saved1.pt") > 0
