"""What `unhang run` adds to an 8-byte all-reduce between two ranks of one host, for each MPI."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from lines import emit

HERE = Path(__file__).resolve().parent
NAMES = {"openmpi": "Open MPI", "mpich": "MPICH"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def times(mpi: str, program: str, *arguments: str) -> tuple[float, float]:
    """With the wrappers, and without."""
    flags = ["--oversubscribe"] if mpi == "openmpi" else ["--bind-to", "core"]
    command = [f"mpirun.{mpi}", *flags, "-n", "2", sys.executable, "-m", "unhang", "run", program]
    env = os.environ | AS_ROOT
    output = subprocess.check_output([*command, *arguments], env=env, timeout=300)
    wrapped, bare = map(float, output.split())
    return wrapped, bare


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    blocks, repeats = ("2", 1) if parser.parse_args().tiny else ("5000", 5)
    for mpi, name in NAMES.items():
        if not shutil.which(f"mpicc.{mpi}"):
            print(f"{name} is left out; run scripts/setup.sh {mpi}", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as folder:
            program = f"{folder}/mpi_cost"
            compiler = [f"mpicc.{mpi}", "-O2", "-fPIE", "-pie", HERE / "mpi_cost.c", "-ldl"]
            subprocess.run([*compiler, "-o", program], check=True)
            for kind, more in [
                ("8-byte all-reduce", []),
                ("8-byte all-reduce of changing type", ["x"]),
            ]:
                runs = [times(mpi, program, blocks, *more) for _ in range(repeats)]
                emit(f"{name}: {kind}", "unhang", "ns", [run[0] for run in runs])
                emit(f"{name}: {kind}", "MPI alone", "ns", [run[1] for run in runs])
                shares = [100 * (wrapped / bare - 1) for wrapped, bare in runs]
                emit(f"Interposer's share of an {kind}, {name}", "unhang", "%", shares)


if __name__ == "__main__":
    main()
