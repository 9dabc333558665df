"""Runs the benchmarks, prints every figure, and writes the headline ones into docs/performance.md.

Results are kept in build/bench, so that one benchmark can be run again without the others.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import page
import results

HERE = Path(__file__).resolve().parent
KEPT = HERE.parent / "build/bench"

# Each benchmark's arguments for the main run, and for the run at ten times the items.
BENCHMARKS = {
    "native": ([], ["--scale", "10", "--repeats", "1"]),
    "python_flow": ([], ["--scale", "10", "--repeats", "1"]),
    "python_progress": ([], ["--scale", "10"]),
    "loader": ([], ["--scale", "10", "--ours"]),
    "free_threaded": ([], None),
    "guard": ([], None),
    "mpi": ([], None),
    "status": ([], None),
    "sampling": ([], None),
    "faults": (["--repeats", "3"], None),
    "deaths": ([], None),
    "culprit": (["--repeats", "3"], None),
    "cuda_feed": ([], None),
}


def measure(name: str, arguments: list[str]) -> list[dict]:
    print(f"running {name} {' '.join(arguments)}", file=sys.stderr, flush=True)
    command = [sys.executable, HERE / f"{name}.py", *arguments]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument(
        "--tiny", action="store_true", help="only check that they run, and print the table"
    )
    given = parser.parse_args()
    if unknown := set(given.only) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")
    names = given.only or list(BENCHMARKS)
    if given.tiny:
        runs = [{"main": measure(name, ["--tiny"]), "tenfold": []} for name in names]
        return print(results.table(results.works(runs)))

    KEPT.mkdir(parents=True, exist_ok=True)
    for name in names:
        main_run, tenfold = BENCHMARKS[name]
        run = {
            "main": measure(name, main_run),
            "tenfold": measure(name, tenfold) if tenfold else [],
        }
        (KEPT / f"{name}.json").write_text(json.dumps(run))
    files = [KEPT / f"{name}.json" for name in BENCHMARKS]
    works = results.works([json.loads(file.read_text()) for file in files if file.exists()])
    print(results.table(works))
    page.publish(works, HERE.parent / "docs")


if __name__ == "__main__":
    main()
