"""Seconds from a hang to its named culprit, and what being able to name it adds to a DDP step.

    python benches/culprit.py [--tiny] [--repeats N]

Two real Gloo ranks. Stock PyTorch has its flight recorder on, and gives nothing to analyse until
its timeout of 30 minutes. If it is silent for CUT_OFF seconds it is killed, and marked "cut_off".
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from faults import START_LIMIT, end, launch, small_ddp
from lines import emit

CUT_OFF = 60.0
# What a report has once it names rank 1.
HANGS = {"a mismatch": "rank 1 called barrier", "an absent rank": "for rank 1"}
RUN = ["-m", "unhang", "run", __file__]


def make_step():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    model, optimizer, batch = small_ddp()

    def step():
        optimizer.zero_grad()
        loss = model(batch).sum()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())

    for _ in range(5):
        step()
    return step


def hanging_rank(hang, folder):
    step = make_step()
    if dist.get_rank() == 1:
        Path(folder, "hang.new").write_text(str(time.monotonic()))
        os.rename(Path(folder, "hang.new"), Path(folder, "hang"))
        if hang == "a mismatch":
            dist.barrier()
        time.sleep(10 * CUT_OFF)
    step()


def timed_rank(steps, rounds):
    """All that a step runs of the recording is the wrapper of `Work.wait`. Rounds with and without
    it take turns. Its cost is also timed alone, as it is far below the noise of a step."""
    step = make_step()
    waits = {"unhang": dist.Work.wait, "stock": dist.Work.wait.__wrapped__}
    found = {subject: [] for subject in waits}
    shares = []
    for _ in range(rounds):
        alone = {}
        for subject, wait in waits.items():
            dist.Work.wait = wait
            work = dist.barrier(async_op=True)
            work.wait()
            found[subject].append(microseconds(step, steps))
            alone[subject] = microseconds(work.wait, 100 * steps)
        shares.append(100 * (alone["unhang"] - alone["stock"]) / statistics.median(found["stock"]))
    dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps([found, shares]))
    dist.destroy_process_group()


def microseconds(function, times):
    start = time.perf_counter()
    for _ in range(times):
        function()
    return (time.perf_counter() - start) / times * 1e6


def hang_to_culprit(hang, subject):
    """The seconds, or None if the job was cut off. A stock job's dump counts as naming it."""
    with tempfile.TemporaryDirectory() as name, open(Path(name, "log"), "w") as log:
        folder = Path(name)
        program, env = RUN, {}
        if subject == "stock":
            program = [__file__]
            env = {"TORCH_FR_DUMP_ON_TIMEOUT": "1", "TORCH_FR_DUMP_TEMP_FILE": f"{name}/dump"}
        arguments = "--hanging-rank", hang, name
        ranks = launch("by hand", *arguments, program=program, env=env, stdout=log, stderr=log)
        try:
            limit = time.monotonic() + START_LIMIT
            while not (folder / "hang").exists():
                if time.monotonic() > limit:
                    sys.exit(f"the job for {hang} did not start")
                time.sleep(0.005)
            start = float((folder / "hang").read_text())
            while (seconds := time.monotonic() - start) < CUT_OFF:
                if HANGS[hang] in (folder / "log").read_text() or any(folder.glob("dump*")):
                    return seconds
                time.sleep(0.02)
            return None
        finally:
            end(ranks, 0)


def measure_hang(hang, subject, repeats):
    work, values = f"From {hang} to the named culprit", []
    for _ in range(repeats):
        seconds = hang_to_culprit(hang, subject)
        if seconds is None:
            return emit(work, subject, "s", [*values, CUT_OFF], cut_off=True)
        values.append(seconds)
    emit(work, subject, "s", values)


def measure_step(steps, rounds):
    ranks = launch("by hand", "--timed-rank", steps, rounds, program=RUN, stdout=subprocess.PIPE)
    try:
        found, shares = json.loads(ranks[0].communicate(timeout=START_LIMIT)[0].splitlines()[-1])
    finally:
        end(ranks, 10)
    for subject, values in found.items():
        emit("a small DDP step that reduces its loss", subject, "us", values)
    emit("Recording as a share of that step", "unhang", "%", shares)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--hanging-rank", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--timed-rank", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hanging_rank:
        return hanging_rank(*options.hanging_rank)
    if options.timed_rank:
        return timed_rank(*options.timed_rank)
    if options.tiny:
        measure_step(steps=20, rounds=1)
        return measure_hang("a mismatch", "unhang", 1)
    measure_step(steps=300, rounds=5)
    for hang in HANGS:
        for subject in ("stock", "unhang"):
            measure_hang(hang, subject, options.repeats)


if __name__ == "__main__":
    main()
