"""mpi4py scripts under `unhang run`, with Open MPI and with MPICH."""

import os
import shlex
import sys
from pathlib import Path

import pytest
from framework_job import check_all, check_failing, launch, needs

from mpi_support import ENV, find_mpi
from python_job import UNHANG_RUN, run_alone

pytestmark = [needs("mpi4py"), pytest.mark.timeout(600)]

TRAIN = """
    import numpy
    from mpi4py import MPI
    def train(steps=6):
        world = MPI.COMM_WORLD
        weights, inputs = numpy.ones(4), numpy.arange(4.0) + world.rank
        for step in range(steps):
            fault(world.rank, step)
            gradient = (weights @ inputs) * inputs
            world.Allreduce(MPI.IN_PLACE, gradient)
            weights -= 0.01 * gradient
        record(world.rank, [weights])
"""
BY_ITSELF = "import mpi4py; mpi4py.rc.initialize = False\n"
FINALLY = """
    MPI.Init()
    try:
        train()
    finally:
        MPI.Finalize()
"""
# A rank that waited in MPI_Finalize would outlast the test.
NO_DEADLINE = {"UNHANG_DEADLINE": 900, "UNHANG_DEADLOCK": "forever"}


@pytest.fixture(params=["openmpi", "mpich"])
def mpirun(request, monkeypatch, tmp_path):
    # Debian's MPICH has another name than the one that mpi4py's wheel asks for.
    if library := next(Path("/usr/lib").glob("*/libmpich.so.12"), None):
        (tmp_path / "libmpi.so.12").symlink_to(library)
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    for name, value in {**ENV, "MPI4PY_MPIABI": request.param}.items():
        monkeypatch.setenv(name, str(value))
    mpi = find_mpi(request.param)
    return lambda *words: mpi.command(*words, ranks=2)


# row: `mpirun unhang run train.py`
@pytest.mark.parametrize(
    "parts", [[TRAIN, "train()"], [BY_ITSELF, TRAIN, FINALLY]], ids=["at exit", "finally"]
)
def test_the_same_weights_and_an_exception_ends_all_with_its_cause(tmp_path, mpirun, parts):
    plain, guarded = (lambda: mpirun(sys.executable)), (lambda: mpirun(*UNHANG_RUN))
    check_all(tmp_path, parts, plain, guarded, **NO_DEADLINE)


def test_by_the_variable(tmp_path, mpirun):
    check_failing(
        tmp_path, [TRAIN, "train()"], mpirun(sys.executable), UNHANG_AUTO=1, **NO_DEADLINE
    )


def test_a_failure_ends_the_ranks_that_have_no_guard(tmp_path, mpirun):
    # MPICH's launcher would otherwise end them itself.
    stay = ["-disable-auto-cleanup"] if os.environ["MPI4PY_MPIABI"] == "mpich" else []
    choose = f'[ "$PMI_RANK$PMIX_RANK" = 0 ] && exec {sys.executable} "$0"; '
    choose += f'exec {shlex.join(UNHANG_RUN)} "$0"'
    env = {"FAILS": 1, "UNHANG_JOIN": 0, "UNHANG_NOTICE": 0}
    ended = launch(tmp_path, [TRAIN, "train()"], mpirun(*stay, "sh", "-c", choose), **env)
    assert ended.status != 0
    assert "FloatingPointError: the loss is NaN" in ended.err


def test_a_script_that_finalizes_in_an_except_ends_well(tmp_path, mpirun):
    source = """
        MPI.Init()
        try:
            train()
            raise OSError("it recovers")
        except OSError:
            MPI.Finalize()
    """
    ended = launch(tmp_path, [BY_ITSELF, TRAIN, source], mpirun(*UNHANG_RUN))
    assert (ended.status, "unhang" in ended.err) == (0, False)


def test_uneven_input_is_named(tmp_path, mpirun):
    source = "train(2 + MPI.COMM_WORLD.rank)"
    ended = launch(tmp_path, [TRAIN, source], mpirun(*UNHANG_RUN), UNHANG_DEADLOCK=1)
    assert ended.status != 0
    assert "uneven input" in ended.err


def test_a_rank_of_another_launcher_that_only_looks_is_left_alone(tmp_path, mpirun):
    source = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
    assert run_alone(tmp_path, source, command=UNHANG_RUN, RANK=1, WORLD_SIZE=2) == (0, "1\n", "")
