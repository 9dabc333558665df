"""Starts the trainers in engines/ under torchrun and mpirun, and `unhang run`."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

from mpi_support import ENV, HYDRA_SHELL, find_mpi
from support import clean_env, descendants, run_ok

TRAINERS = Path(__file__).with_name("engines")
SETTINGS = {"UNHANG_REPORT": "report.json", "UNHANG_JOIN": "60", "UNHANG_INTERFACE": "lo"}
# Importing torch takes ten times as long as a job, so torchrun is forked from a process that has.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["__main__", "torch.distributed.run"])


class Launched:
    """`poll` gives the launcher's status. Leaving `with` kills what is left."""

    def __init__(self, pid, poll, wait):
        self.pid, self.poll, self._wait = pid, poll, wait

    def signal(self, pid, number):
        """Signals a rank, unless it has ended."""
        with contextlib.suppress(ProcessLookupError):
            if pid in descendants(self.pid):
                os.kill(pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for pid in [self.pid, *descendants(self.pid)] if self.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._wait()


def be_torchrun(folder, words, env):
    from torch.distributed import run

    os.chdir(folder)
    os.environ.update(env, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    for stream in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    run.main(words)


class Gloo:
    name, source = "Gloo", TRAINERS / "train.py"

    def __init__(self, folder):
        self.entry = folder / "entry.py"
        self.entry.write_text("import runpy; runpy.run_module('unhang', run_name='__main__')")

    def start(self, folder, size, arguments, **env):
        meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        words = [f"--nproc-per-node={size}", *meeting, "--start-method=fork", "--run-path"]
        words += map(str, [self.entry, "run", self.source, *arguments])
        process = FORKS.Process(target=be_torchrun, args=(folder, words, SETTINGS | env))
        process.start()
        return Launched(process.pid, lambda: process.exitcode, process.join)


class Mpi:
    source = TRAINERS / "train.cpp"

    def __init__(self, folder, name):
        self.name, self.mpi, self.program = name, find_mpi(name), folder / f"train-{name}"
        run_ok([self.mpi.compiler, "-g", "-DOMPI_SKIP_MPICXX", self.source, "-o", self.program])

    def start(self, folder, size, arguments, **env):
        flags = {
            "openmpi": ["--oversubscribe", "--bind-to", "none"],
            "mpich": HYDRA_SHELL,
        }
        words = [self.mpi.launcher, "-n", size, *flags[self.name]]
        words += [sys.executable, "-m", "unhang", "run", self.program, *arguments]
        with open(folder / "log", "w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            env = clean_env(**ENV | SETTINGS | env)
            process = subprocess.Popen(list(map(str, words)), cwd=folder, env=env, **streams)
        return Launched(process.pid, process.poll, process.wait)
