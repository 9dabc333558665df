"""Jobs under `unhang run` whose ranks are forked from one process that has imported torch.

Run as a program, it starts a job for each line of its input.
"""

import contextlib
import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
from pathlib import Path


class WarmJob:
    def __init__(self, folder, ranks):
        self.folder, self.ranks = folder, range(ranks)

    def wait_for(self, *names):
        from support import wait_until

        wait_until(lambda: all((self.folder / it).exists() for it in names), f"{names}", 100)

    def pid(self, rank=0):
        self.wait_for(f"{rank}.pid")
        return int((self.folder / f"{rank}.pid").read_text())

    def mark(self, name):
        (self.folder / name).touch()

    def line(self, text):
        lines = (self.folder / "train.py").read_text().splitlines()
        (number,) = (at for at, line in enumerate(lines, 1) if text in line)
        return f"train.py:{number}"

    def output(self):
        return [(self.folder / f"{rank}.log").read_text(errors="replace") for rank in self.ranks]

    def wait(self):
        self.wait_for("statuses")
        return json.loads((self.folder / "statuses").read_text())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if not (self.folder / "statuses").exists():
            self.wait_for("launcher")
            with contextlib.suppress(ProcessLookupError):
                os.killpg(int((self.folder / "launcher").read_text()), signal.SIGKILL)
        # pytest shows this only when the test fails.
        print(self.folder.name, *self.output(), sep="\n---\n", file=sys.stderr)


class Server:
    def __init__(self):
        from support import clean_env

        env = clean_env(UNHANG_INTERFACE="lo", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
        command = [sys.executable, __file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, env=env, text=True)

    def start(self, folder, ranks, *parts, **env):
        from python_job import PRELUDE

        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(PRELUDE + "".join(map(textwrap.dedent, parts)))
        for rank in range(ranks):
            (folder / f"{rank}.log").touch()
        env = {name: str(value) for name, value in env.items()}
        print(json.dumps([str(folder), ranks, env]), file=self._process.stdin, flush=True)
        return WarmJob(folder, ranks)

    def close(self):
        self._process.kill()
        self._process.communicate()


def publish(name, value):
    Path(f"{name}.new").write_text(json.dumps(value))
    os.rename(f"{name}.new", name)


def launch(folder, ranks, env):
    """Returns only in a rank."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    os.chdir(folder)
    publish("launcher", os.getpid())
    pids = []
    for rank in range(ranks):
        if (pid := os.fork()) == 0:
            os.environ.update(env, RANK=str(rank), WORLD_SIZE=str(ranks))
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for stream in (1, 2):
                os.dup2(os.open(f"{rank}.log", os.O_WRONLY | os.O_APPEND), stream)
            return
        pids.append(pid)
        publish(f"{rank}.pid", pid)
    publish("statuses", [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids])
    os._exit(0)


def serve():
    import torch._dynamo  # DDP's, and the slowest
    import torch.distributed.fsdp  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if os.fork() == 0:
            launch(*json.loads(line))
            sys.argv[1:] = ["run", "train.py"]
            runpy.run_module("unhang", run_name="__main__")
            return


if __name__ == "__main__":
    serve()
