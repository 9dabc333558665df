"""unhang.torch.DataLoader beside PyTorch's loader, torchdata and SPDL. Prints JSON lines.

Times come from one process that takes the subjects in turn. Each memory figure comes from a fresh
process that runs alone, because PSS divides a page among all who map it. For the same reason this
process never imports torch.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

RUNNER = Path(__file__).with_name("loader_runs.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--scale", type=int, default=1, metavar="N", help="N times the batches")
    parser.add_argument("--ours", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    if options.scale < 1:
        parser.error(f"--scale must be 1 or more, not {options.scale}")

    with tempfile.TemporaryDirectory() as folder:
        size = "tiny" if options.tiny else str(options.scale)

        def run(*task):
            subprocess.run([sys.executable, RUNNER, folder, size, *task], check=True)

        if options.ours:
            run("time", "unhang")
            run("memory", "tokens", "unhang", "1")
            return
        run("time")
        if options.tiny:
            run("memory", "tokens", "unhang", "1")
            return
        for work in ("jpeg", "tokens"):
            for subject in ("unhang", "DataLoader", "torchdata, threads", "SPDL"):
                run("memory", work, subject, "1")
            for subject in ("unhang", "DataLoader"):
                run("memory", work, subject, "10")


if __name__ == "__main__":
    main()
