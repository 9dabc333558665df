#!/usr/bin/env python3
"""Builds examples/mpi_trainer and runs it three times on four ranks: healthy, failing without the
guard, and failing with it. Every time that it prints was measured, and every claim was checked."""

from __future__ import annotations

import argparse
import contextlib
import os
import queue
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
RANKS = 4
FAILING_RANK = 2
FAULT_FLAGS = ["--oom-rank", str(FAILING_RANK), "--oom-step", "50"]
FAULT_LINE = re.compile(r"asks for a petabyte \(Unix time ([\d.]+)\)")
ERROR = "std::bad_alloc"
LONGEST_RUN = 120.0


@dataclass
class Run:
    lines: list[str] = field(default_factory=list)
    status: int | None = None
    """None if the job had to be cut off."""
    seconds: float = 0.0
    """From the fault, or from the start if there was none."""
    saw_fault: bool = False


def find(program: str) -> str:
    path = shutil.which(program)
    if path is None:
        sys.exit(f"demo: {program} is not on PATH; run `make demo`, which sets it up")
    return path


def build() -> Path:
    folder, compiler = ROOT / "build" / "demo", find("mpicxx")
    cache = folder / "CMakeCache.txt"
    if cache.exists() and f"={compiler}\n" not in cache.read_text(errors="replace"):
        cache.unlink()  # It remembers another MPI's libraries.
    print("Building the library and the trainer; the first time takes a minute or two.", flush=True)
    configure = [
        *("-S", str(ROOT / "examples" / "mpi_trainer"), "-B", str(folder)),
        "-DCMAKE_DISABLE_FIND_PACKAGE_unhang=ON",
        f"-DUNHANG_CARGO_TARGET_DIR={os.environ.get('CARGO_TARGET_DIR') or ROOT / 'target'}",
        f"-DMPI_CXX_COMPILER={compiler}",
    ]
    for arguments in (configure, ["--build", str(folder)]):
        step = subprocess.run([find("cmake"), *arguments], capture_output=True, check=False)
        if step.returncode != 0:
            sys.exit(
                f"{(step.stdout + step.stderr).decode(errors='replace')}demo: the build failed"
            )
    return folder / "mpi_trainer"


def launcher(mpirun: str) -> list[str]:
    """Open MPI has to be told that root, and more ranks than cores, are meant. It is kept quiet, as
    4.1.4 sometimes garbles its notice of an MPI_Abort into an ORTE_ERROR_LOG line."""
    banner = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    if re.search("Open ?(MPI|RTE)", banner.stdout + banner.stderr):
        return [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--quiet"]
    return [mpirun]


def family(pid: int) -> list[int]:
    """A process and its descendants. Launchers put their ranks in other process groups."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in listing.read_text().split():
                found += family(int(child))
    return found


def cut_off(job: subprocess.Popen[str]) -> None:
    """Asks the launcher first, so that it removes its shared memory."""
    members = family(job.pid)
    job.terminate()
    try:
        job.wait(5)
    except subprocess.TimeoutExpired:
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.wait()


def forward(stream: IO[str], lines: queue.Queue[str | None]) -> None:
    for line in stream:
        lines.put(line.rstrip())
    lines.put(None)


def watch(command: list[str], patience: float) -> Run:
    """Shows a job's output until it ends, or until `patience` seconds after its fault."""
    run = Run()
    lines: queue.Queue[str | None] = queue.Queue()
    start = time.monotonic()
    end = start + LONGEST_RUN
    job = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    threading.Thread(target=forward, args=(job.stdout, lines), daemon=True).start()
    try:
        while (line := lines.get(timeout=max(0, end - time.monotonic()))) is not None:
            if fault := FAULT_LINE.search(line):
                # By the rank's own clock, as the launcher may pass the line on late.
                run.saw_fault, start = True, time.monotonic() - (time.time() - float(fault[1]))
                end = start + patience
            run.lines.append(line)
            print(f"    {line}", flush=True)
        run.status = job.wait(max(0, end - time.monotonic()))
    except (queue.Empty, subprocess.TimeoutExpired):
        pass
    finally:
        run.seconds = time.monotonic() - start
        if job.poll() is None:
            cut_off(job)
    return run


def ranks_naming_the_cause(run: Run) -> set[int]:
    reports = (line for line in run.lines if ERROR in line)
    return {int(m[1]) for line in reports if (m := re.search(r"rank (\d+)", line))}


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        sys.exit(f"demo: {otherwise}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", help="the file to train on (default: a page of the docs)"
    )
    parser.add_argument("--cut-off", type=float, default=5.0, help="seconds to let the hang last")
    parser.add_argument("--trainer", type=Path, help="an mpi_trainer to use, in place of building")
    parser.add_argument("--mpirun", default="mpirun", help="the launcher of that trainer's MPI")
    options = parser.parse_args()

    text = Path(options.text or ROOT / "docs" / "c-and-cpp.md").expanduser().absolute()
    require(text.is_file(), f"'{text}' is not a file; give one with TEXT=file")
    require(text.stat().st_size > 0, f"'{text}' is empty; give a file of text with TEXT=file")
    trainer = options.trainer or build()
    command = [*launcher(find(options.mpirun)), "-n", str(RANKS), str(trainer), str(text)]

    print(f"\n1. A healthy job: {RANKS} ranks learn to predict the bytes of {text.name}")
    healthy = watch(command, LONGEST_RUN)
    losses = re.findall(r"step \d+: loss (\S+)", "\n".join(healthy.lines))
    require(healthy.status == 0 and bool(losses), "the healthy job did not end well")

    print(f"\n2. Rank {FAILING_RANK} runs out of memory, with MPI_Finalize in a destructor")
    stock = watch([*command, *FAULT_FLAGS, "--no-guard"], options.cut_off)
    require(stock.saw_fault, "the job without the guard never reached its fault")

    print("\n3. The same failure under unhang::mpi::run")
    guarded = watch([*command, *FAULT_FLAGS], 30)
    require(guarded.saw_fault and bool(guarded.status), "the guarded job did not end as a failure")
    named = len(ranks_naming_the_cause(guarded))

    ending = "still hanging" if stock.status is None else f"status {stock.status}"
    printed = "printed" if any(ERROR in line for line in stock.lines) else "lost"
    print(f"""
healthy            status 0 after {healthy.seconds:.2f} s; loss {losses[0]} -> {losses[-1]}
without the guard  {ending} {stock.seconds:.2f} s after the fault; the error was {printed}
with the guard     status {guarded.status}, all gone {guarded.seconds:.2f} s after the fault; \
{named} of {RANKS} ranks named the cause""")
    require(named == RANKS, "some ranks did not name the cause")


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main()
        sys.exit(0)
    sys.exit(128 + signal.SIGINT)
