"""Hangs examples/hang on four ranks, asks it where it is, and then lets it finish. Exits 0 only if
the answer names the right rank. Needs unhang and torch installed.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from demo_torch import ON_LOOPBACK

TRAINER = Path(__file__).resolve().parent.parent / "examples" / "hang" / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", *ON_LOOPBACK]
PATIENCE = 180


def ask_until_stuck(job, shard):
    """The first answer that has a rank in the bad shard, and all the others waiting for it."""
    end = time.monotonic() + PATIENCE
    while job.poll() is None and time.monotonic() < end:
        time.sleep(2)
        ask = [sys.executable, "-m", "unhang", "status", "--pid", str(job.pid)]
        answer = subprocess.run(ask, capture_output=True, text=True).stdout
        if str(shard) in answer and "ranks 0-1, 3 wait" in answer:
            return answer
    sys.exit("the job did not hang as it was meant to")


def main():
    with tempfile.TemporaryDirectory() as folder:
        for number in range(80):
            Path(folder, f"shard-{number:02}").write_text("1 2 3 4")
        bad = Path(folder, "shard-42")
        bad.unlink()
        os.mkfifo(bad)
        print("$ torchrun --nproc-per-node 4 -m unhang run train.py\n... and it hangs", flush=True)
        environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **os.environ}
        command = [*TORCHRUN, "-m", "unhang", "run", TRAINER, folder]
        with subprocess.Popen(command, env=environment) as job:
            try:
                answer = ask_until_stuck(job, bad)
                print(f"\n$ unhang status\n{answer}", flush=True)
                bad.write_text("1 2 3 4")
                status = job.wait(PATIENCE)
            finally:
                job.terminate()
    print(f"Once the shard could be read, the job went on, and ended with status {status}.")
    sys.exit(0 if status == 0 and "for rank 2, at train.py" in answer else 1)


if __name__ == "__main__":
    main()
