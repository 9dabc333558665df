"""Finds each MPI that is installed, and launches jobs under it."""

import atexit
import functools
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import run

BANNERS = {"openmpi": "Open ?(MPI|RTE)", "mpich": "HYDRA"}
# As docs/launchers.md advises, or Hydra kills the other ranks before they can speak.
HYDRA_SHELL = ["-disable-auto-cleanup", "sh", "-c", 'trap : USR1; "$@"', "sh"]

ENV = {
    "UNHANG_INTERFACE": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": 1,
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "UCX_TLS": "self,sm",
}


@functools.cache
def session_folders():
    """A launcher that is killed leaves its own behind."""
    folder = tempfile.mkdtemp(prefix="ompi.")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@dataclass(frozen=True)
class Mpi:
    name: str
    compiler: str
    launcher: str

    def compiler_for(self, language):
        wrapper = {"c": "mpicc", "cpp": "mpicxx", "f90": "mpifort"}[language]
        path = Path(self.compiler)
        return path.with_name(path.name.replace("mpicxx", wrapper))

    def command(self, *words, ranks=4):
        flags = []
        if self.name == "openmpi":
            # A launcher that ends removes the usual folder, even under one that is starting.
            folder = tempfile.mkdtemp(dir=session_folders())
            flags = [
                "--oversubscribe",
                "--bind-to",
                "none",
                "--mca",
                "orte_top_session_dir",
                folder,
            ]
        return [self.launcher, *flags, "-n", str(ranks), *words]

    def run(self, *words, ranks=4, **env):
        """The test programs print to TEST_STDOUT, as an abort can overtake a launcher's output."""
        with tempfile.NamedTemporaryFile("r") as said:
            env = ENV | {"TEST_STDOUT": said.name} | env
            result = run(self.command(*words, ranks=ranks), env=env)
            result.stdout += said.read()
        return result


@functools.cache
def find_mpi(name):
    for suffix in (f".{name}", ""):
        compiler, launcher = shutil.which(f"mpicxx{suffix}"), shutil.which(f"mpirun{suffix}")
        if compiler and launcher and re.search(BANNERS[name], run([launcher, "--version"]).stdout):
            return Mpi(name, compiler, launcher)
    return pytest.skip(f"{name} is not installed; run scripts/setup.sh {name}")
