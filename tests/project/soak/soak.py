"""Looks for a hang, a leak, a lost cause or a wrong kill, in thousands of seeded random runs."""

import argparse
import contextlib
import random
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(1, str(HERE.parents[1] / "support"))

from soak_jobs import faulty_job, healthy_job  # noqa: E402

from ranks import Cluster, build_rank  # noqa: E402
from support import cpu_load, run, run_ok  # noqa: E402

AT_ONCE = 4
IN_PYTHON = [sys.executable, HERE / "soak_python.py"]


def job_runner(job, program):
    def run_job(seed):
        with tempfile.TemporaryDirectory() as folder:
            cluster = Cluster(program, Path(folder))
            try:
                job(cluster, random.Random(seed))
            except AssertionError as error:
                logs = [
                    f"{rank.log.stem} ({rank.process.poll()}) {rank.heard}\n{rank.errors}"
                    for rank in cluster.started
                ]
                raise AssertionError("\n".join(logs)) from error
            finally:
                cluster.close()

    return run_job


def exit_once(seed):
    status = random.Random(seed).choice([0, 3])
    result = run([*IN_PYTHON, "exit", status, seed])
    assert (result.returncode, result.stdout, result.stderr) == (status, "job done\n", ""), result


def in_one_process(part, count):
    return lambda seed: print(
        run_ok([*IN_PYTHON, part, count, seed], timeout=60 + count / 10).stdout, end=""
    )


def count_faults(title, run_one, seeds):
    def is_faulty(seed):
        try:
            return bool(run_one(seed))
        except Exception:
            print(f"{title}, seed {seed}:\n{traceback.format_exc()}", file=sys.stderr)
            return True

    started = time.monotonic()
    with ThreadPoolExecutor(AT_ONCE) as threads:
        faults = sum(threads.map(is_faulty, seeds))
    print(f"{title}: {faults} went wrong ({time.monotonic() - started:.0f} s)", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=1000, help="runs of each part")
    parser.add_argument(
        "--only", choices=["faulty", "healthy", "abandon", "exit", "fork"], nargs="+"
    )
    arguments = parser.parse_args()
    count, cycles = arguments.count, arguments.count * 100
    seeds = [f"{arguments.seed}.{index}" for index in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        program = build_rank(Path(folder))
        parts = {
            "faulty": (f"{count:,} jobs with a fault", job_runner(faulty_job, program), seeds),
            "healthy": (
                f"{count:,} healthy jobs under load",
                job_runner(healthy_job, program),
                seeds,
            ),
            "abandon": (
                f"{cycles:,} create-and-abandon cycles",
                in_one_process("abandon", cycles),
                seeds[:1],
            ),
            "exit": (f"{count:,} exits with workers busy", exit_once, seeds),
            "fork": (
                f"{count:,} forks with workers busy",
                in_one_process("fork", count),
                seeds[:1],
            ),
        }
        faults = 0
        for name in arguments.only or parts:
            with cpu_load(2) if name == "healthy" else contextlib.nullcontext():
                faults += count_faults(*parts[name])
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
