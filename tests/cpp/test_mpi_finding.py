"""The finding of `unhang status`, on real MPI jobs that bindings/mpi records."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from asking import Asker, line_of
from mpi_support import ENV, find_mpi
from native_support import link_flags, prefix
from support import ROOT, clean_env, kill_tree, run_ok

SOURCE = Path(__file__).with_name("mpi_finding.cpp")

pytestmark = pytest.mark.timeout(600)


def at(mark):
    return f"mpi_finding.cpp:{line_of(SOURCE, f'// the {mark}')} in "


def is_proven_with_lines(finding):
    sites = [side["site"] or "" for side in finding["sides"]]
    return finding["proven"] and all(site.startswith("mpi_finding.cpp:") for site in sites)


class Trainer:
    def __init__(self, pid, orders):
        self.pid, self.orders, self.ask = pid, orders, Asker(prefix() / "bin" / "unhang")

    def order(self, word):
        self.orders.with_suffix(".new").write_text(word)
        self.orders.with_suffix(".new").replace(self.orders)

    def until(self, condition):
        return self.ask.until(self.pid, lambda it: condition(it["finding"]))["finding"]

    def sampled(self, word, *arguments):
        self.order(word)
        finding = self.ask.json(self.pid, "--seconds", 3, *arguments)["finding"]
        print(finding["summary"])
        return finding

    def text(self):
        print(text := self.ask.text(self.pid))
        return text


@contextlib.contextmanager
def trainer(name, folder):
    mpi, program, orders = find_mpi(name), folder / "train", folder / "orders"
    flags = ["-std=c++17", "-g1", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", "-pthread"]
    sources = [SOURCE, ROOT / "bindings/mpi/unhang_mpi.c"]
    run_ok([mpi.compiler, *flags, *sources, *link_flags(), "-ldl", "-o", program], timeout=300)
    env = clean_env(**ENV, UNHANG_JOIN=60, UNHANG_DEADLOCK="forever")
    launcher = subprocess.Popen(mpi.command(program, orders), env=env, stdin=subprocess.DEVNULL)
    try:
        job = Trainer(launcher.pid, orders)
        job.until(lambda it: it["kind"] == "healthy")
        yield job
    finally:
        kill_tree(launcher)


def test_a_slow_rank_is_named_with_its_line_and_then_a_mismatch(tmp_path):
    with trainer("openmpi", tmp_path) as job:
        level = job.sampled("level")
        assert (level["kind"], level["ranks"]) == ("healthy", [])
        assert "none is slower" in level["summary"]

        for word, rank, activity, line, *arguments in [
            ("work", 1, "work", at("extra work") + "augment"),
            ("loader", 2, "data", at("next batch")),
            ("spin", 0, "work", "in spin", "--native"),
        ]:
            slow = job.sampled(word, *arguments)
            assert (slow["kind"], slow["ranks"], slow["proven"]) == ("slow", [rank], False)
            assert slow["slow"]["activity"] == activity and 0 < slow["slow"]["cost"] < 1
            assert line in slow["summary"]

        job.order("mismatch")
        found = job.until(is_proven_with_lines)
        assert (found["kind"], found["ranks"], found["doubts"]) == ("mismatch", [2], [])
        odd, rest = found["sides"]
        assert (odd["ranks"], odd["operation"]) == ([2], "barrier")
        assert (rest["ranks"], rest["operation"], rest["bytes"]) == ([0, 1, 3], "all_reduce", 4)
        assert odd["site"].startswith(at("barrier")) and rest["site"].startswith(at("sum"))
        assert f"rank 2 called barrier at {at('barrier')}" in found["summary"]
        assert f"in all_reduce {rest['number']}" in job.text()


def test_the_end_of_a_chain_is_named_and_then_a_cycle(tmp_path):
    with trainer("mpich", tmp_path) as job:
        job.order("chain")
        found = job.until(lambda it: at("stuck line") + "load" in it["summary"])
        assert (found["kind"], found["ranks"], found["proven"]) == ("absent", [3], False)
        assert job.text().splitlines()[3].startswith("rank 3 ")

        job.order("level")
        job.until(lambda it: it["kind"] == "healthy")

        job.order("cycle")
        found = job.until(is_proven_with_lines)
        assert (found["kind"], found["ranks"]) == ("deadlock", [0, 1, 2, 3])
        for side in found["sides"]:
            mark = "wrong order" if side["ranks"] in ([0], [3]) else "right order"
            assert side["site"].startswith(at(mark)) and side["site"] in found["summary"]
        job.text()


@pytest.mark.parametrize("value", ["0", "0.5", "-1", "601", "nan", "inf", "ten", ""])
def test_a_bad_time_to_sample_is_refused(value):
    result = Asker(prefix() / "bin" / "unhang").run(f"--seconds={value}")
    assert result.returncode == 2
    assert f'--seconds is "{value}"; give a number from 1 to 600' in result.stderr
