"""The benchmarks still run, and check their results, at a tiny size. No time is judged here."""

import sys

import pytest

from support import ROOT, run_ok


@pytest.mark.tooling
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("native", "C queue, 1 to 1"),
        ("python_flow", "Pool.map"),
        ("python_progress", "progress, update"),
        ("loader", "Loader: "),
        ("free_threaded", "No GIL: pure Python in the loader"),
        ("guard", "A notice reaches"),
        ("status", "Status: the answer"),
        ("sampling", "share of that step"),
        ("faults", "to last exit"),
        ("deaths", "Time added to a death"),
        ("culprit", "Recording as a share"),
    ],
)
def test_benchmark_runs(name, work):
    assert (
        work
        in run_ok([sys.executable, ROOT / "benches/run.py", "--tiny", name], timeout=380).stdout
    )
