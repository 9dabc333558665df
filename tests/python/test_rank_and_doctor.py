"""`unhang.rank` and `unhang doctor`. The order of the launchers is tested in src/rank.rs."""

import os
import shutil
import sys

import pytest

import unhang
from mpi_support import ENV as MPI_ENV
from mpi_support import find_mpi
from support import run, run_ok, run_python
from unhang import Rank


def test_variables_are_read_at_each_call_and_arguments_beat_them(monkeypatch):
    monkeypatch.setenv("RANK", " 2 ")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", "-1")
    assert (unhang.rank(), unhang.rank().source) == (Rank(2, 4, None), "RANK, WORLD_SIZE")
    assert unhang.rank(local_rank=1) == Rank(2, 4, 1)
    monkeypatch.setenv("WORLD_SIZE", "four")
    assert unhang.rank(7, 8) == Rank(7, 8, None)
    with pytest.raises(ValueError, match='WORLD_SIZE is "four"'):
        unhang.rank()


@pytest.mark.parametrize(
    ("error", "arguments", "message"),
    [
        (ValueError, (4, 4), "rank is 4 but world_size is 4"),
        (ValueError, (0, 0), "world_size must be 1 or more, not 0"),
        (ValueError, (0, 1, -1), "local_rank must be 0 or more, not -1"),
        (ValueError, (2**40,), "or less, not 1099511627776"),
        (TypeError, ("0",), "rank must be an integer"),
    ],
)
def test_a_bad_argument_is_named(error, arguments, message):
    with pytest.raises(error, match=message):
        unhang.rank(*arguments)


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [("mpirun.openmpi", ["--allow-run-as-root", "--oversubscribe"]), ("mpirun.mpich", [])],
)
def test_real_launchers_are_detected(launcher, flags):
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    source = (
        "import os, unhang; r = unhang.rank();"
        "os.write(1, f'{r.rank}/{r.world_size}/{r.local_rank} '.encode())"
    )
    result = run_ok([launcher, *flags, "-n", 3, sys.executable, "-c", source])
    assert sorted(result.stdout.split()) == ["0/3/0", "1/3/1", "2/3/2"]


def doctor(tmp_path, **variables):
    """Runs the command beside a torch that crashes as it loads."""
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")
    path = os.pathsep.join([str(tmp_path), os.path.dirname(unhang.__path__[0])])
    env = {"PYTHONPATH": path, "PATH": tmp_path, **variables}
    result = run([sys.executable, "-m", "unhang", "doctor"], env=env)
    lines = [line for line in result.stdout.splitlines() if not line.startswith(" ")]
    return result.returncode, dict(line.split(maxsplit=1) for line in lines)


def test_the_doctor_says_what_it_finds(tmp_path):
    status, found = doctor(tmp_path, PMI_RANK=1, PMI_SIZE=2, UNHANG_PROGRESS="all")
    assert status == 0
    assert found["unhang"] == unhang.__version__
    assert os.path.samefile(found["library"], unhang.get_library())
    assert found["rank"] == "1 of 2, local rank unknown, from PMI_RANK, PMI_SIZE"
    assert found["variables"] == "UNHANG_PROGRESS='all'"
    assert found["torch"] == "failed with status 1: ImportError: libtorch is missing"
    assert found["MPI"] == "no mpirun or mpiexec on PATH"
    assert found["CUDA"].startswith(("no driver", "driver for CUDA"))


def test_the_doctor_names_a_wrong_variable_and_still_says_the_rest(tmp_path):
    status, found = doctor(tmp_path, RANK="first")
    assert status == 1
    assert found["rank"].startswith('wrong: RANK is "first"')
    assert "CUDA" in found


def test_a_process_that_starts_mpi_by_itself_is_alone_and_obeys_its_stop_signal():
    find_mpi("openmpi")
    source = """
        import ctypes, os, signal, time, unhang
        mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)  # what importing mpi4py.MPI does
        assert mpi.MPI_Init(None, None) == 0
        assert unhang.rank() == unhang.Rank(0, 1, 0), unhang.rank()
        with unhang.guard(stop_signals=["SIGTERM"], clean=mpi.MPI_Finalize) as guard:
            os.kill(os.getpid(), signal.SIGTERM)
            while guard.step():
                time.sleep(0.001)
    """
    result = run_python(source, env=MPI_ENV)
    assert result.returncode == 0, result.stderr
