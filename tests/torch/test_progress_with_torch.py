"""Bars and the doctor beside a real torch."""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from support import run_ok, run_python


def test_ranks_with_no_variables_take_their_rank_from_the_process_group(tmp_path):
    source = """
        import sys, torch.distributed as dist
        from unhang.compat import trange
        store, rank = sys.argv[1:]
        dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
        list(trange(3, desc="once"))
        list(trange(3, desc="each", show="all"))
        dist.barrier()
        dist.destroy_process_group()
    """

    def bars(rank):
        result = run_python(source, tmp_path / "store", rank, env={"GLOO_SOCKET_IFNAME": "lo"})
        assert result.returncode == 0, result.stderr
        return [line.partition(":")[0] for line in result.stderr.splitlines() if "3/3" in line]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(bars, (0, 1))) == [["once", "[rank 0] each"], ["[rank 1] each"]]


def test_the_doctor_finds_torch():
    report = run_ok([sys.executable, "-m", "unhang", "doctor"], timeout=110).stdout
    (line,) = [line for line in report.splitlines() if line.startswith("torch ")]
    assert version("torch").partition("+")[0] in line
    assert "gloo" in line
