"""Runs seeded Gloo and MPI jobs under their launchers, and scores what unhang says of each.

A job with a trouble is "named", "unnamed" or given a "wrong culprit". A healthy one is "left
alone", or gets a "wrong kill" or a "false proof".
"""

import argparse
import json
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(1, str(HERE.parents[1] / "support"))

from soak_launchers import Gloo, Mpi  # noqa: E402

from asking import Asker  # noqa: E402
from support import cpu_load, wait_until  # noqa: E402

DEATHS = {"exception": "injected", "crash": "SIGSEGV", "kill": "lost|killed"}
FINDINGS = {"stuck": "absent", "mismatch": "mismatch", "cycle": "deadlock", "slow": "slow"}
ASK = Asker(sys.executable, "-m", "unhang")


def names_the_line(engine, trouble, text):
    """A kill has no line, nor has a C++ exception."""
    lines = enumerate(engine.source.read_text().splitlines(), 1)
    marked = [at for at, line in lines if line.endswith((f"# {trouble}", f"// {trouble}"))]
    return all(re.search(rf'{engine.source.name}(:|", line ){at}\b', text) for at in marked)


def score_death(engine, job, folder, trouble, culprit):
    wait_until(lambda: job.poll() is not None, "the job to end", 60)
    report = json.loads((folder / "report.json").read_text())
    blamed = re.findall(r"stops[^:\n]*: rank (\d+)", (folder / "log").read_text())
    if {report["rank"], *map(int, blamed)} != {culprit}:
        return "wrong culprit", report
    text = f"{report['summary']}\n{report['traceback']}"
    is_named = re.search(DEATHS[trouble], text) and names_the_line(engine, trouble, text)
    return "named" if is_named and job.poll() != 0 else "unnamed", report


def score_finding(engine, folder, trouble, culprit):
    # As a person would: once, when the job has been in trouble for a moment.
    time.sleep(1)
    seconds = ["--seconds", 5] if trouble == "slow" else []
    finding = ASK.json((folder / f"{culprit}.pid").read_text(), *seconds)["finding"]
    # Every rank in a cycle is part of it.
    suspects = {culprit} & set(finding["ranks"]) if trouble == "cycle" else set(finding["ranks"])
    if finding["ranks"] and suspects != {culprit}:
        return "wrong culprit", finding
    is_right = finding["kind"] == FINDINGS[trouble] and suspects == {culprit}
    is_named = is_right and names_the_line(engine, trouble, finding["summary"])
    return "named" if is_named else "unnamed", finding["summary"]


def troubled_job(engine, folder, random):
    trouble, size = random.choice([*DEATHS, *FINDINGS]), random.randint(3, 4)
    culprit = random.randrange(size)
    arguments = [trouble, culprit, random.randrange(20), 10**6, 0]
    with engine.start(folder, size, arguments) as job:
        try:
            wait_until((folder / "begun").exists, "the trouble", 90)
            if trouble in DEATHS:
                return trouble, *score_death(engine, job, folder, trouble, culprit)
            return trouble, *score_finding(engine, folder, trouble, culprit)
        except (AssertionError, FileNotFoundError) as silence:
            return trouble, "unnamed", silence


def healthy_job(engine, folder, random):
    """With limits that would end it at the slightest doubt."""
    size, proofs = random.randint(2, 4), []
    arguments = ["none", 0, 0, random.randint(5, 15), random.randrange(10**6)]
    hasty = {"UNHANG_DEADLOCK": "0.2", "UNHANG_GRACE": "0", "UNHANG_DEADLINE": "0"}
    with engine.start(folder, size, arguments, **hasty) as job:
        pids = [folder / f"{rank}.pid" for rank in range(size)]
        is_up = lambda: all(it.exists() and it.read_text() for it in pids)
        wait_until(lambda: is_up() or job.poll() is not None, "the ranks", 90)
        for _ in range(random.randint(1, 3)):
            asked, paused = (int(random.choice(pids).read_text()) for _ in range(2))
            job.signal(paused, signal.SIGSTOP)
            time.sleep(random.choices([0.01, 0.1, 1.3], [10, 10, 1])[0])
            job.signal(paused, signal.SIGCONT)
            if (answer := ASK.run("--pid", asked, "--json")).returncode == 0:
                finding = json.loads(answer.stdout)["finding"]
                proofs += [finding] if finding["proven"] else []
        wait_until(lambda: job.poll() is not None, "the job to end", 120)
    proofs += re.findall(r"unhang: .*(?:mismatch|deadlock).*", (folder / "log").read_text())
    score = "wrong kill" if job.poll() != 0 else "false proof" if proofs else "left alone"
    return "healthy", score, proofs


def run_all(kind, engines, seeds, at_once):
    def run_one(seed):
        chance = random.Random(seed)
        engine = chance.choice(engines)
        with tempfile.TemporaryDirectory() as folder:
            trouble, score, said = kind(engine, Path(folder), chance)
            if score not in ("named", "left alone"):
                log = Path(folder, "log").read_text(errors="replace")[:3000]
                print(f"seed {seed}, {engine.name}, {trouble}: {score}\n{said}\n{log}", flush=True)
        return engine.name, trouble, score

    with ThreadPoolExecutor(at_once) as threads:
        results = Counter(threads.map(run_one, seeds))
    scores = Counter()
    for (engine, trouble, score), count in sorted(results.items()):
        print(f"{engine:8} {trouble:10} {score:14} {count}")
        scores[score] += count
    print(", ".join(f"{count} {score}" for score, count in scores.most_common()), flush=True)
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300, help="jobs of each kind")
    parser.add_argument("--at-once", type=int, default=3)
    parser.add_argument("--only", choices=["troubled", "healthy"])
    arguments = parser.parse_args()
    seeds = [f"{arguments.seed}.{index}" for index in range(arguments.count)]
    scores = Counter()
    with tempfile.TemporaryDirectory() as folder:
        gloo = Gloo(Path(folder))
        engines = [gloo, gloo, Mpi(Path(folder), "openmpi"), Mpi(Path(folder), "mpich")]
        if arguments.only != "healthy":
            scores += run_all(troubled_job, engines, seeds, arguments.at_once)
        if arguments.only != "troubled":
            with cpu_load(1):
                scores += run_all(healthy_job, engines, seeds, arguments.at_once)
    is_wrong = scores["wrong culprit"] + scores["wrong kill"] + scores["false proof"] > 0
    return 1 if is_wrong or scores["unnamed"] > arguments.count / 100 else 0


if __name__ == "__main__":
    sys.exit(main())
