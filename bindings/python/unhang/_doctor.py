"""`unhang doctor`: what unhang finds on this machine.

torch and the CUDA driver can hang or crash as they load, so each is asked in a child process with
a time limit.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import shutil
import subprocess
import sys

import unhang
from unhang import _native
from unhang._patches import table

_TIME_LIMIT = 60

_ASK_TORCH = """
import torch, torch.distributed as dist
names = ("gloo", "nccl", "mpi") if dist.is_available() else ()
backends = [name for name in names if getattr(dist, f"is_{name}_available")()]
built = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
print(f"{torch.__version__}, {built}, backends: {' '.join(backends) or 'none'}")
"""

_ASK_CUDA = """
import ctypes
try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError as why:
    raise SystemExit(print(f"no driver ({why})"))
version, count = ctypes.c_int(), ctypes.c_int()
driver.cuDriverGetVersion(ctypes.byref(version))
error = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
devices = f"no usable device (CUDA error {error})" if error else f"devices: {count.value}"
print(f"driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}, {devices}")
"""


def main(argv: list[str]) -> int:
    """Prints the findings. The status is 1 if a rank variable is wrong."""
    argparse.ArgumentParser(
        prog="unhang doctor",
        description="Shows the version, the library's path, the rank and the variables that gave "
        "it, what is found of torch, MPI and CUDA, and the functions that unhang changes. Run it "
        "under your launcher to check ranks.",
    ).parse_args(argv)
    try:
        rank, status = _describe(unhang.rank()), 0
    except ValueError as why:
        rank, status = f"wrong: {why}", 1
    ours = sorted(f"{k}={v!r}" for k, v in os.environ.items() if k.startswith("UNHANG_"))
    has_torch = importlib.util.find_spec("torch") is not None
    findings = {
        "unhang": unhang.__version__,
        "library": os.path.realpath(_native.library_path()),
        "python": f"{platform.python_version()} ({sys.executable})",
        "host": platform.node(),
        "rank": rank,
        "variables": " ".join(ours) or "no UNHANG_ variable is set",
        "torch": _ask(sys.executable, "-c", _ASK_TORCH) if has_torch else "not installed",
        "MPI": _describe_mpi(),
        "CUDA": _ask(sys.executable, "-I", "-c", _ASK_CUDA),
    }
    # One write, so that ranks which share a terminal do not mix their lines.
    report = "".join(f"{name:<10} {text}\n" for name, text in findings.items())
    report += "".join(map(_describe_patch, table.rows()))
    sys.stdout.write(report.encode(errors="backslashreplace").decode())
    return status


def _describe(found: unhang.Rank) -> str:
    size = "an unknown number" if found.world_size is None else found.world_size
    local = "unknown" if found.local_rank is None else found.local_rank
    source = f"from {found.source}" if found.source else "as no launcher's variables are set"
    return f"{found.rank} of {size}, local rank {local}, {source}"


def _describe_patch(patch: table.Patch) -> str:
    bounds = (("from", patch.since), ("before", patch.until))
    releases = "".join(f" {word} {'.'.join(map(str, bound))}" for word, bound in bounds if bound)
    return (
        f"{'changes':<10} {patch.target.replace(':', '.')}{releases}"
        f" (tested with {patch.package} {table.TESTED[patch.package]})\n"
        f"{'':<12} {patch.reason}\n"
        f"{'':<12} without it, {patch.lost}\n"
    )


def _describe_mpi() -> str:
    launcher = shutil.which("mpirun") or shutil.which("mpiexec")
    if launcher is None:
        return "no mpirun or mpiexec on PATH"
    return f"{_ask(launcher, '--version')} ({launcher})"


def _ask(*command: str) -> str:
    """The first line of a program's answer that has a number in it, or why there is none."""
    try:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {_TIME_LIMIT} s"
    except OSError as why:
        return f"cannot be run: {why}"
    if answer.returncode != 0:
        last_words = answer.stderr.strip().rpartition("\n")[2]
        return f"failed with status {answer.returncode}: {last_words}"
    numbered = (line for line in answer.stdout.splitlines() if any(map(str.isdigit, line)))
    return " ".join(next(numbered, "no version given").split())
