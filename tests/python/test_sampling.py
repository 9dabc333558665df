"""Sampling a Python job: what is refused, and that it leaves nothing behind."""

import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import unhang
from asking import Asker
from support import clean_env, kill_tree, run_ok, wait_until

SAMPLES_ITSELF = """
    import time, unhang
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(2) as pool, unhang.guard() as guard:
        asked = [pool.submit(unhang.status, seconds=seconds) for seconds in (2, 3)]
        while not all(it.done() for it in asked):
            time.sleep(0.01)
            guard.step()
    for it in asked:
        print(it.result()["finding"]["summary"])
"""
STEPS = """
    import time, unhang
    with unhang.guard() as guard:
        while True:
            time.sleep(0.01)
            guard.step()
"""


def is_sampled(pid):
    try:
        names = [it.read_text() for it in Path(f"/proc/{pid}/task").glob("*/comm")]
    except OSError:
        return None
    return "unhang-status\n" in names


def test_two_threads_of_a_job_can_sample_it_at_once():
    result = run_ok([sys.executable, "-c", textwrap.dedent(SAMPLES_ITSELF)])
    summary = "every rank advances, and none was seen to wait in the engine"
    assert result.stdout.splitlines() == [summary] * 2


@pytest.mark.parametrize("way", ["command", "call"])
def test_ctrl_c_ends_the_asker_and_then_the_sampling(way):
    start = lambda *words: subprocess.Popen([sys.executable, *words], env=clean_env())
    started = [job := start("-c", textwrap.dedent(STEPS))]
    try:
        Asker(sys.executable, "-m", "unhang").until(job.pid, bool)
        wait_until(lambda: is_sampled(job.pid) is False, "the end of the first look", 30)
        words = {
            "command": ["-m", "unhang", "status", f"--pid={job.pid}", "--seconds=600"],
            "call": ["-c", f"import unhang; unhang.status({job.pid}, seconds=600)"],
        }
        started.append(asker := start(*words[way]))
        wait_until(lambda: is_sampled(job.pid), "sampling", 30)
        asker.send_signal(signal.SIGINT)
        assert asker.wait(30) == -signal.SIGINT
        wait_until(lambda: is_sampled(job.pid) is False, "the end of sampling", 30)
        assert job.poll() is None
    finally:
        for process in started:
            kill_tree(process)


@pytest.mark.parametrize(
    ("seconds", "error", "words"),
    [
        (0, ValueError, "from 1 to 600"),
        (float("nan"), ValueError, "from 1 to 600"),
        (True, TypeError, "give a number"),
        ("10", TypeError, "give a number"),
        (10, ValueError, "ask from another thread"),
    ],
)
def test_what_cannot_be_sampled_is_refused(seconds, error, words):
    with pytest.raises(error, match=words):
        unhang.status(seconds=seconds)
