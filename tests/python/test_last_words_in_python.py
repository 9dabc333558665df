"""A Python rank that crashes names its line on every rank, and `faulthandler` works as ever."""

import json
import signal

import pytest

from python_job import FOLLOWED, Job
from ranks import UNHURRIED

START = """
    import ctypes, faulthandler, mmap, unhang
    def segfault():
        ctypes.string_at(8)  # here: segfault
    def abort():
        os.abort()  # here: abort
    def bus_error():
        with open("shard", "w+b") as file:
            file.truncate(1 << 16)
            shard = mmap.mmap(file.fileno(), 0)
            file.truncate(0)
            return shard[5000]  # here: bus_error
    def overflow():
        nested = ()
        for _ in range(1_000_000):
            nested = (nested,)
        return hash(nested)  # here: overflow
    def on_a_thread(crash):
        threading.Thread(target=crash).start()
    def in_a_pool(crash):
        unhang.Pool(1).submit(crash).result()
"""


def crash(folder, how, before="", inside=""):
    source = f"""
        {before}
        with unhang.guard(report="report.json", grace=0) as guard:
            guard.wait_for_ranks(60)
            {inside}
            meet("ready")
            if RANK == 1:
                {how}
            threading.Event().wait()
    """
    with Job(folder, START, source) as job:
        peer, ended = job.start_ranks(2, UNHANG_RENDEZVOUS="cards", **UNHURRIED).wait()
        report = json.loads(job.read("report.json"))
        death, lines = report["death"], job.script.read_text().splitlines()
    assert lines[death["line"] - 1].endswith(f"# here: {death['function']}")
    assert (peer.status, ended.status) == (FOLLOWED, -signal.Signals[death["signal"]])
    assert f"at train.py:{death['line']} in {death['function']}" in report["summary"]
    assert report["summary"] in peer.err
    assert report["summary"] in ended.err
    return death, ended.err


@pytest.mark.parametrize(
    ("how", "name"),
    [
        ("segfault()", "SIGSEGV"),
        ("on_a_thread(segfault)", "SIGSEGV"),
        ("abort()", "SIGABRT"),
        ("bus_error()", "SIGBUS"),
        ("overflow()", "SIGSEGV"),
        ("in_a_pool(overflow)", "SIGSEGV"),
    ],
)
def test_the_python_line_is_named(tmp_path, how, name):
    death, _ = crash(tmp_path, how)
    assert (death["signal"], death["stack_overflow"]) == (name, "overflow" in how)
    assert death["function"] in how


@pytest.mark.parametrize("how", ["bus_error()", "overflow()"])
@pytest.mark.parametrize(
    "enabled",
    [
        {"before": "faulthandler.enable()"},
        {"inside": "faulthandler.enable()"},
        {"inside": "faulthandler.enable(); unhang._native.guard_watch_signals()"},
    ],
    ids=["before the guard", "after it", "after it, and seen"],
)
def test_faulthandler_still_prints(tmp_path, enabled, how):
    death, errors = crash(tmp_path, how, **enabled)
    assert errors.count("Fatal Python error: ") == 1
    assert f'train.py", line {death["line"]} in {how[:-2]}' in errors
    assert death["stack_overflow"] or death["mapped_file"]["cut_short"]
