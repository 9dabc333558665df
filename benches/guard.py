"""What the guard costs a healthy job of 4 ranks, and how fast a notice crosses the lifeline."""

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

from lines import emit

import unhang

HERE = Path(__file__).resolve().parent
COSTS = [
    ("Guard: step, from C", "ns"),
    ("Idle guard: threads", "threads"),
    ("Idle guard: memory, but for shared code", "KiB"),
    ("Idle guard: CPU", "% of a core"),
    ("An engine call recorded from C, its start and its end", "ns"),
]


def costs(folder: str, steps: int, idle: float) -> None:
    program, library = f"{folder}/guard_cost", Path(unhang.get_library())
    flags = ["-O2", "-I", unhang.get_include(), f"-Wl,-rpath,{library.parent}"]
    subprocess.run(["cc", *flags, HERE / "guard_cost.c", library, "-o", program], check=True)
    env = os.environ | {"WORLD_SIZE": "4", "UNHANG_RENDEZVOUS": folder}
    command = [program, str(steps), str(idle)]
    ranks = [
        subprocess.Popen(command, env=env | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(4)
    ]
    figures = [map(float, rank.communicate(timeout=120)[0].split()) for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise SystemExit("a rank of guard_cost failed")
    for (work, unit), values in zip(COSTS, zip(*figures, strict=True), strict=True):
        emit(work, "unhang", unit, values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    tiny = parser.parse_args().tiny
    with tempfile.TemporaryDirectory() as folder:
        costs(folder, *((1000, 0.05) if tiny else (50_000_000, 15)))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    profile, *sizes = ("dev", "1", "40") if tiny else ("bench", "7", "102", "1024")
    command = ["cargo", "bench", "--quiet", "--locked", "--profile", profile, "--bench", "lifeline"]
    for arguments in (sizes, ["simulated", *(sizes if tiny else ("3", "1024", "16384"))]):
        subprocess.run([*command, "--", *arguments], cwd=HERE.parent, check=True)


if __name__ == "__main__":
    main()
