"""Seconds from a fault to the last rank's exit, with and without the guard; and its cost per step.

    python benches/faults.py [--tiny] [--repeats N]

Two real Gloo ranks. Prints one JSON line for each work and subject. A stock job that is there after
CUT_OFF seconds is killed, is marked "cut_off", and is not repeated.
"""

import argparse
import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from lines import emit

import unhang
import unhang.torch
from unhang.torch._guard.guard import TorchGuard

RANKS = 2
CUT_OFF = 3.0
GUARDED_CUT_OFF = 15.0
START_LIMIT = 120.0
SUBJECTS = {"stock": None, "unhang": {}, "unhang, no grace": {"grace": 0}}
LAUNCHED_FAULTS = ["exception", "SIGKILL", "uneven input"]
FAULTS = [*LAUNCHED_FAULTS, "segfault", "exception with the GIL held"]


def join_group():
    me = unhang.rank()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=me.rank, world_size=me.world_size)
    return me.rank


def meet_fault(fault, folder):
    second = dist.new_group()
    Path(folder, f"pid{dist.get_rank()}").write_text(str(os.getpid()))
    dist.barrier()
    if dist.get_rank() == 0:
        if "GIL" in fault:
            ctypes.PyDLL(None).sleep(600)
        dist.all_reduce(torch.ones(1), group=second)
        return
    time.sleep(0.05)  # until the survivor waits
    Path(folder, "fault.new").write_text(str(time.monotonic()))
    os.rename(Path(folder, "fault.new"), Path(folder, "fault"))
    if fault.startswith("exception"):
        dist.all_reduce(torch.ones(1), async_op=True)
        raise MemoryError("out of memory")
    if fault in ("SIGKILL", "segfault"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "SIGKILL" else signal.SIGSEGV)


def faulty_rank(fault, subject, folder):
    join_group()
    if SUBJECTS[subject] is None:
        try:
            meet_fault(fault, folder)
        finally:
            dist.destroy_process_group()
    else:
        with unhang.torch.guard(**SUBJECTS[subject]) as guard:
            guard.wait_for_ranks(START_LIMIT)
            meet_fault(fault, folder)


def small_ddp():
    """The model, the optimizer and the batch of a timed step."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    return model, torch.optim.SGD(model.parameters(), 1e-6), torch.ones(64, 256)


def timed_rank(steps, rounds):
    """Guarded and stock rounds take turns, so that a drift of the machine favours neither."""
    rank = join_group()
    model, optimizer, batch = small_ddp()

    def train(after_step):
        dist.barrier()
        wall, cpu = time.perf_counter(), time.process_time()
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
            after_step()
        spent = time.perf_counter() - wall, time.process_time() - cpu
        return [seconds / steps * 1e6 for seconds in spent]

    train(bool)
    found = {"stock": [], "unhang": []}
    calls = []
    for _ in range(rounds):
        found["stock"].append(train(bool))
        with TorchGuard(destroy=False) as guard:
            guard.wait_for_ranks(START_LIMIT)
            found["unhang"].append(train(guard.step))
            start = time.perf_counter()
            for _ in range(100 * steps):
                guard.step()
            calls.append((time.perf_counter() - start) / (100 * steps) * 1e9)
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps([found, calls]))


def job_environment():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "UNHANG_INTERFACE": "lo"}
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **loopback}


def launch(launcher, *arguments, program=(__file__,), env=None, **streams):
    """Starts `program` as the job's ranks, and returns the processes that it started."""
    environment = os.environ | job_environment() | (env or {})
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={environment['MASTER_PORT']}"]
    mpirun = [open_mpi(), "--allow-run-as-root", "--oversubscribe", "-n", str(RANKS)]
    commands = {
        "by hand": [sys.executable],
        "torchrun": torchrun,
        "mpirun": [*mpirun, sys.executable],
    }
    by_hand = [{"RANK": str(rank), "WORLD_SIZE": str(RANKS)} for rank in range(RANKS)]
    command = [*commands[launcher], *program, *map(str, arguments)]
    return [
        subprocess.Popen(command, env=environment | rank, stdin=subprocess.DEVNULL, **streams)
        for rank in (by_hand if launcher == "by hand" else [{}])
    ]


def end(processes, patience):
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        process.kill()
        process.wait()


def open_mpi():
    return shutil.which("mpirun.openmpi") or shutil.which("orterun") or shutil.which("prterun")


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def cut_off(subject):
    return CUT_OFF if subject == "stock" else GUARDED_CUT_OFF


def fault_to_last_exit(launcher, fault, subject):
    """The seconds, or None if the job was cut off."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes = launch(launcher, "--faulty-rank", fault, subject, folder, **quiet)
        stack.callback(end, processes, 3)
        limit = time.monotonic() + START_LIMIT
        while not Path(folder, "fault").exists():
            if time.monotonic() > limit:
                sys.exit(f"the job for {fault!r} under {launcher} did not start")
            time.sleep(0.005)
        start = float(Path(folder, "fault").read_text())
        pids = [int(path.read_text()) for path in Path(folder).glob("pid*")]
        while (pids := list(filter(alive, pids))) and time.monotonic() < start + cut_off(subject):
            time.sleep(0.002)
        seconds = time.monotonic() - start
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return None if pids else seconds


def measure_fault(launcher, fault, subject, repeats):
    work, values = f"{fault} to last exit, {launcher}", []
    for _ in range(repeats):
        seconds = fault_to_last_exit(launcher, fault, subject)
        if seconds is None:
            return emit(work, subject, "s", [*values, cut_off(subject)], cut_off=True)
        values.append(seconds)
    emit(work, subject, "s", values)


def measure_step(steps, rounds):
    ranks = launch("by hand", "--timed-rank", str(steps), str(rounds), stdout=subprocess.PIPE)
    try:
        found, calls = json.loads(ranks[0].communicate(timeout=START_LIMIT)[0].splitlines()[-1])
    finally:
        end(ranks, 10)
    for subject, pairs in found.items():
        wall, cpu = map(list, zip(*pairs, strict=True))
        emit("a small DDP training step", subject, "us", wall, cpu)
    emit("guard.step() from Python", "unhang", "ns", calls)
    step_ns = statistics.median(wall for wall, _ in found["stock"]) * 1000
    emit("guard.step() as a share of that step", "unhang", "%", [100 * c / step_ns for c in calls])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--faulty-rank", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--timed-rank", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.faulty_rank:
        return faulty_rank(*options.faulty_rank)
    if options.timed_rank:
        return timed_rank(*options.timed_rank)
    if options.tiny:
        measure_step(steps=5, rounds=1)
        return measure_fault("by hand", "exception", "unhang", 1)
    measure_step(steps=300, rounds=5)
    cases = [("by hand", fault) for fault in FAULTS]
    cases += [("torchrun", fault) for fault in LAUNCHED_FAULTS]
    if open_mpi():
        cases += [("mpirun", fault) for fault in LAUNCHED_FAULTS]
    else:
        print("Open MPI is not installed, so mpirun is left out", file=sys.stderr)
    for launcher, fault in cases:
        for subject in SUBJECTS:
            # A launcher ends the survivors itself when a rank dies, so no grace adds nothing new.
            if subject != "unhang, no grace" or launcher == "by hand" or fault == "exception":
                measure_fault(launcher, fault, subject, options.repeats)


if __name__ == "__main__":
    main()
