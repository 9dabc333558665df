"""The installed `unhang` program, on a real MPI job in C++ with no Python anywhere."""

import json
import subprocess
from pathlib import Path

import pytest

from asking import Asker, line_of, ranks_in
from mpi_support import BANNERS, ENV, find_mpi
from native_support import link_flags, prefix
from support import clean_env, kill_tree, run_ok, wait_until

SOURCE = Path(__file__).with_name("mpi_stuck.cpp")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", BANNERS)
def test_the_lines_of_a_lock_and_of_a_busy_loop_are_named(name, tmp_path):
    mpi, program, log = find_mpi(name), tmp_path / "stuck", tmp_path / "log"
    flags = ["-std=c++17", "-g1", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", "-pthread"]
    run_ok([mpi.compiler, *flags, SOURCE, *link_flags(), "-ldl", "-o", program], timeout=300)
    ask = Asker(prefix() / "bin" / "unhang")
    lock, expression = line_of(SOURCE, "// the lock"), line_of(SOURCE, "// the expression")
    with log.open("w") as output:
        env = clean_env(**ENV, UNHANG_JOIN=60)
        launcher = subprocess.Popen(
            mpi.command(program), env=env, stdin=subprocess.DEVNULL, stdout=output
        )
    try:
        wait_until(lambda: log.read_text().endswith("\n"), "rank 0's own answer", 60)
        own = json.loads(log.read_text())
        assert (own["world_size"], own["program"], own["unanswered"]) == (4, "stuck", [])
        answer = ask.until(launcher.pid, lambda it: ranks_in(it, "take_twice", lock) == [1])
        assert ranks_in(answer, "regex") == []
        text = ask.text_with(launcher.pid, f"mpi_stuck.cpp:{lock} take_twice > std::mutex::lock")
        print(text)
        assert "--native shows" in text

        barrier = line_of(SOURCE, "// the barrier")
        places = lambda it: [ranks_in(it, "", barrier), ranks_in(it, "match", expression)]
        ask.until(launcher.pid, lambda it: places(it) == [[0, 3], [2]], "--native")
        print(ask.text(launcher.pid, "--native"))
    finally:
        kill_tree(launcher)
