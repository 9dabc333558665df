import functools
from pathlib import Path

import pytest

from ranks import Cluster, Mortals, build_rank
from support import ROOT, run_ok


@pytest.fixture(scope="session")
def rank_program(tmp_path_factory):
    return build_rank(tmp_path_factory.mktemp("rank"))


@pytest.fixture
def cluster(rank_program, tmp_path):
    cluster = Cluster(rank_program, tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(scope="session")
def build_mortal(rank_program):
    """Compiles rank.c with the commands of crashes.c."""
    folder, here = rank_program.parent, Path(__file__).parent
    sources = [ROOT / "tests/support/rank.c", here / "crashes.c", folder / "libunhang.so.0"]

    @functools.cache
    def build(*flags):
        program = folder / "".join(["mortal", *flags])
        linking = ["-pthread", f"-Wl,-rpath,{folder}", "-lrt", "-o", program]
        run_ok(["cc", "-g", *flags, "-I", ROOT / "include", *sources, *linking])
        return program

    return build


@pytest.fixture
def mortals(build_mortal, tmp_path):
    cluster = Mortals(build_mortal(), tmp_path)
    yield cluster
    cluster.close()
