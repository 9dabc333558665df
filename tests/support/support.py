"""Helpers for tests that run real processes. Every process has a timeout, and none is left over."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# What runs the C tests' programs when they are built for another machine.
EMULATOR = os.environ.get("TEST_EMULATOR", "").split()

LAUNCHER_PREFIXES = (
    "UNHANG_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_", "TORCHELASTIC_", "HOROVOD_",
    "OMPI_COMM_", "MV2_", "PMI_", "PMIX_RANK", "PALS_", "JSM_", "SLURM_",
)  # fmt: skip


def clean_env(**extra):
    """This environment, less whatever would make a child think that it is a rank."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(LAUNCHER_PREFIXES)}
    # Users' output is buffered, whatever this shell says.
    env.pop("PYTHONUNBUFFERED", None)
    return env | {name: str(value) for name, value in extra.items()}


def descendants(pid):
    """The live processes under one that a test started, even those in another session."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)]
    return found


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def kill_tree(process):
    """Ends a process that a test started, and all that it started in turn."""
    if process.poll() is None:
        for pid in [process.pid, *descendants(process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def cpu_load(cores):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores)]
    try:
        yield
    finally:
        for spinner in spinners:
            kill_tree(spinner)


def run(command, *, timeout=60, env=None, cwd=None):
    """Runs a command to its end. A hang raises TimeoutExpired, with the output so far."""
    command = [str(word) for word in command]
    with subprocess.Popen(
        command,
        env=clean_env(**(env or {})),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as hang:
            for stream in (hang.stdout, hang.stderr):
                print((stream or b"").decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            kill_tree(process)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_ok(command, **options):
    result = run(command, **options)
    assert result.returncode == 0, f"{result.args}\n{result.stdout}\n{result.stderr}"
    return result


def run_python(source, *args, **options):
    return run([sys.executable, "-c", textwrap.dedent(source), *args], **options)


def wait_until(condition, what, timeout=30):
    """For events that can only be polled, such as a file that another process writes."""
    end = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end, f"timed out waiting for {what}"
        time.sleep(0.005)
    return value
