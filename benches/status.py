"""How long `unhang status` takes on a large job, beside `py-spy dump`, and the answer's size.

The first rank and the last are real Python processes, and the last holds the GIL. The others are
status.rs's. They have no interpreter, so py-spy dumps the first rank once for each of them.
"""

import argparse
import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lines import emit

HERE = Path(__file__).resolve().parent
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
RANK = """
import ctypes, os, re, sys, unhang

def hold_the_gil():
    re.match("(a+)+$", "a" * 100 + "b")

def layer(depth):
    if depth:
        return layer(depth - 1)
    print("there", flush=True)
    sys.stdin.read() if os.environ["RANK"] == "0" else hold_the_gil()

ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # PR_SET_PTRACER_ANY, for py-spy
with unhang.guard():
    layer(30)
"""


def expect(process: subprocess.Popen, word: str) -> None:
    if process.stdout.readline().strip() != word:
        raise SystemExit(f"a process ended before it said {word!r}")


def ranks_in(answer: dict, function: str) -> set[int]:
    is_in_it = lambda group: any(at["function"] == function for at in group["stack"])
    return {rank for group in filter(is_in_it, answer["groups"]) for rank in group["ranks"]}


def ask(pid: int, size: int) -> float:
    """The time until every rank is placed. If some are late it asks again, and that counts too."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "unhang", "status", "--json", "--pid", str(pid)]
    while time.perf_counter() < start + 120:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout
        taken, answer = time.perf_counter() - start, json.loads(output)
        places = ranks_in(answer, "layer"), ranks_in(answer, "hold_the_gil")
        if places == (set(range(size)), {size - 1}):
            return taken * 1e3
        print(f"not whole after {taken:.1f} s: {answer['finding']['summary']}", file=sys.stderr)
    raise SystemExit("no answer had every rank")


def dump_each(pids: list[int], work: str) -> None:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not (spy := shutil.which("py-spy", path=path)):
        return print("py-spy is left out, as it is not installed", file=sys.stderr)

    # Two tracers cannot stop one process at once.
    command = [spy, "dump", "--nonblocking", "--pid"]
    dump = lambda pid: subprocess.run([*command, str(pid)], capture_output=True, timeout=120)
    start = time.perf_counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        dumps = list(pool.map(dump, pids))
    taken = time.perf_counter() - start
    if failed := next((it for it in dumps if b"layer" not in it.stdout), None):
        return print(f"py-spy is left out: {failed.stderr.decode()}", file=sys.stderr)
    emit(work, "py-spy dump on each rank", "ms", [taken * 1e3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    profile, size, repeats, simulated = (
        ("dev", 40, 1, ["40"]) if tiny else ("bench", 1024, 7, ["1024", "16384"])
    )
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        env = os.environ | {"WORLD_SIZE": str(size), "UNHANG_RENDEZVOUS": folder}
        env |= {"UNHANG_INTERFACE": "lo", "UNHANG_JOIN": "120"}
        cargo = ["cargo", "bench", "--quiet", "--locked", "--profile", profile, "--bench", "status"]
        command = [*cargo, "--", folder, str(size), *simulated]
        others = stack.enter_context(subprocess.Popen(command, cwd=HERE.parent, env=env, **PIPES))
        expect(others, "started")

        with contextlib.ExitStack() as real:
            ranks = []
            for rank in (0, size - 1):
                own = env | {"RANK": str(rank)}
                process = subprocess.Popen([sys.executable, "-c", RANK], env=own, **PIPES)
                ranks.append(real.enter_context(process))
                real.callback(process.kill)
            for rank in ranks:
                expect(rank, "there")
            first, last = (rank.pid for rank in ranks)
            time.sleep(0.5)  # The ranks' start-up traffic is not the question's.
            print(first, last, sep="\n", file=others.stdin, flush=True)
            expect(others, "ready")

            work = f"Status of {size} ranks, all but two simulated, one holding the GIL"
            emit(work, "unhang", "ms", [ask(first, size) for _ in range(repeats)])
            dump_each([first] * (size - 1) + [last], work)
        others.stdin.close()
        print(others.stdout.read(), end="")
    if others.returncode:
        raise SystemExit("the simulated ranks failed")


if __name__ == "__main__":
    main()
