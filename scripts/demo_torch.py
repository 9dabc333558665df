"""Trains examples/ddp_trainer on two ranks twice: once in peace, and once through a preemption and
a crash. Exits 0 only if both end with the same weights. Needs unhang and torch installed.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

TRAINER = Path(__file__).resolve().parent.parent / "examples" / "ddp_trainer" / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def act(title, checkpoint, *options, expect, fails=False):
    """Runs the trainer, and gives what `expect` matched in its output."""
    print(f"\n== {title}", flush=True)
    command = [*TORCHRUN, *ON_LOOPBACK, TRAINER, "--checkpoint", checkpoint, *options]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as job:
        try:
            output, _ = job.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            job.terminate()
            sys.exit("the job did not end within 5 minutes")
    found = re.search(expect, output)
    if found is None or (job.returncode != 0) != fails:
        sys.exit(f"{output}\nexpected {expect!r}; the job's status was {job.returncode}")
    # Of a crash, the guard's own lines; the tracebacks and torchrun's summary are long.
    lines = output.splitlines()
    print(*(line for line in lines if not fails or line.startswith("unhang:")), sep="\n")
    return found[0]


def main():
    weights = r"(?<=with weights )\w+"
    with tempfile.TemporaryDirectory() as folder:
        calm, rough = Path(folder, "calm.pt"), Path(folder, "rough.pt")
        expected = act("A run that nothing disturbs", calm, expect=weights)
        act("Again, but rank 1 gets SIGTERM", rough, "--preempt-at=6", expect="stopped at step")
        act(
            "It resumes, and then rank 1 runs out of memory",
            rough,
            "--fail-at=23",
            expect="rank 1 on .* failed.*out of memory",
            fails=True,
        )
        reached = act("It resumes from its last checkpoint", rough, expect=weights)
    if reached != expected:
        sys.exit(f"\nThe weights differ: {reached} and {expected}")
    print(f"\nBoth runs reached the same weights: {reached}")


if __name__ == "__main__":
    main()
