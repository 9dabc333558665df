"""Milliseconds from a fatal signal to the end of a Python rank, with and without a guard.

Prints one JSON line for each work and subject. Each guarded death must be named on the other rank.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from lines import emit

RANK = """
import ctypes, os, resource, signal, sys, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.argv[1] == "unhang":
    import unhang
    guard = unhang.guard(grace=0)
    guard.wait_for_ranks(60)
libc = ctypes.CDLL(None)
print(flush=True)
death = input()
print(time.monotonic(), flush=True)
exec(death)
time.sleep(60)
"""
CORRUPT = """
libc.malloc.restype = ctypes.c_void_p
block, _ = libc.malloc(65528), libc.malloc(65528)
ctypes.memset(block + 65528, 255, 8)
libc.free(ctypes.c_void_p(block))
""".strip().replace("\n", "; ")
# The code, the signal, and the ranks' variables.
DEATHS = {
    "segfault": ("ctypes.string_at(8)", "SIGSEGV", {}),
    "segfault under faulthandler": ("ctypes.string_at(8)", "SIGSEGV", {"PYTHONFAULTHANDLER": "1"}),
    "SIGTERM": ("os.kill(os.getpid(), signal.SIGTERM)", "SIGTERM", {}),
    "abort with the only malloc arena locked": (CORRUPT, "SIGABRT", {"MALLOC_ARENA_MAX": "1"}),
}


def measure(subject: str, code: str, name: str, variables: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | variables | {"WORLD_SIZE": "2", "UNHANG_RENDEZVOUS": folder}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = [sys.executable, "-c", RANK, subject]
        peer, rank = (
            subprocess.Popen(command, env=env | {"RANK": it}, text=True, **pipes) for it in "01"
        )
        try:
            for each in (peer, rank):
                each.stdout.readline()
            print(code, file=rank.stdin, flush=True)
            status, ended = rank.wait(), time.monotonic()
            if status >= 0 or (subject == "unhang" and name not in peer.stderr.readline()):
                raise SystemExit(f"{name} did not end the rank, or was not named")
            return (ended - float(rank.stdout.readline())) * 1000
        finally:
            for each in (peer, rank):
                each.kill()
                each.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    repeats = 1 if parser.parse_args().tiny else 9
    for work, death in DEATHS.items():
        times = {it: [measure(it, *death) for _ in range(repeats)] for it in ("stock", "unhang")}
        for subject, values in times.items():
            emit(f"A death by {work}", subject, "ms", values)
        added = [it - median(times["stock"]) for it in times["unhang"]]
        emit(f"Time added to a death by {work}", "unhang", "ms", added)


if __name__ == "__main__":
    main()
