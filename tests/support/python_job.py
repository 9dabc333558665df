"""Starts Python ranks by hand, or under a launcher, and collects how each process ended."""

import contextlib
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

from support import clean_env, kill_tree, wait_until

FOLLOWED = 75
STALLED = 124
UNHANG_RUN = [sys.executable, "-m", "unhang", "run"]

# Ranks signal each other, and the test, through files in the job's folder.
PRELUDE = """\
import os, signal, sys, threading, time
RANK = int(os.environ.get("RANK", 0))
def mark(name, text=""):
    with open(f"{name}.new{os.getpid()}", "w") as file:
        file.write(str(text))
    os.rename(file.name, name)
def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.005)
def meet(name, ranks=range(int(os.environ.get("WORLD_SIZE", 1)))):
    mark(f"{name}{RANK}")
    wait_for(*(f"{name}{rank}" for rank in ranks))
def hold_the_gil():
    import ctypes
    while True:
        ctypes.PyDLL(None).sleep(600)
"""


class Ended(NamedTuple):
    status: int
    out: str
    err: str


def free_port():
    """One that a server may bind, and that the system gives to nobody for the next minute or so."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()):
            # The side that closes first lingers in TIME_WAIT, which keeps its port.
            server.accept()[0].close()
        return server.getsockname()[1]


class Job:
    """A script in a folder, and the processes that run it. Leaving `with` kills what is left."""

    def __init__(self, folder, *parts):
        self.folder = Path(folder)
        self.script = self.folder / "train.py"
        self.script.write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        for process in self.processes:
            kill_tree(process)
        for index in range(len(self.processes)):
            # pytest shows this only when the test fails.
            print(f"--- process {index}", *self.ended(index), sep="\n", file=sys.stderr)

    def start(self, *command, **env):
        """Runs `command`, by default Python, with the script's name after it."""
        with contextlib.ExitStack() as files:
            out, err = (
                files.enter_context(open(self.folder / f"{len(self.processes)}.{name}", "w"))
                for name in ("out", "err")
            )
            words = [*map(str, command or [sys.executable]), self.script.name]
            env = clean_env(**{"UNHANG_INTERFACE": "lo", "GLOO_SOCKET_IFNAME": "lo", **env})
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self.processes.append(subprocess.Popen(words, cwd=self.folder, env=env, **streams))
        return self

    def start_ranks(self, count, *command, **env):
        for rank in range(count):
            self.start(*command, RANK=rank, WORLD_SIZE=count, **env)
        return self

    def ended(self, index):
        out, err = (
            (self.folder / f"{index}.{name}").read_text(errors="replace") for name in ("out", "err")
        )
        return Ended(self.processes[index].poll(), out, err)

    def wait(self, timeout=90):
        done = lambda: all(process.poll() is not None for process in self.processes)
        wait_until(done, "the job to end", timeout)
        return [self.ended(index) for index in range(len(self.processes))]

    def wait_for(self, *names, timeout=90):
        marked = lambda: all((self.folder / name).exists() for name in names)
        wait_until(marked, f"the marks {names}", timeout)

    def read(self, name):
        return (self.folder / name).read_text()


def run_alone(folder, *parts, command=(), **env):
    with Job(folder, *parts) as job:
        return job.start(*command, **env).wait(60)[0]
