"""The report says whether a restart can help, and the requeue example acts on it."""

import json
import sys
from signal import SIGKILL, SIGTERM

import pytest

from ranks import UNHURRIED, all_do, statuses, tell, wait_for_words
from support import ROOT, run, wait_until


def advice(mortals):
    path = mortals.folder / "report.json"
    return path.exists() and mortals.report["restart"]


@pytest.mark.parametrize(
    ("errors", "answer"),
    [
        (["no file shard-0", "no file shard-1", "no file shard-22"], "will_not_help"),
        (["no file shard-0", "no file shard-1", "bad shape"], "unknown"),
        (["no file shard-0", "no file shard-1"], "unknown"),
        (["gloo timed out"] * 3, "unknown"),
        (["SystemExit: 1"] * 3, "unknown"),
    ],
)
def test_only_the_same_error_on_every_rank_rules_a_restart_out(mortals, errors, answer):
    """The first error is settled and reported before the others are raised."""
    ranks = mortals.job(3, UNHANG_GRACE=30)
    ranks[0].do(f"fail {errors[0]}")
    assert wait_until(lambda: advice(mortals), "the report") == "unknown"
    for rank, error in zip(ranks[1:], errors[1:], strict=False):
        rank.do(f"fail {error}")
    if answer != "unknown":
        wait_until(lambda: advice(mortals) == answer, "the new report")
    tell(ranks, "exit 1")
    statuses(ranks)
    assert advice(mortals) == answer


def test_errors_that_follow_a_preemption_do_not(mortals):
    ranks = mortals.job(2, UNHANG_GRACE=30)
    for command in (f"handle {SIGTERM:d}", "watch", f"raise {SIGTERM:d}", "fail told to stop"):
        all_do(ranks, command)
    wait_for_words(ranks, "told to stop")
    tell(ranks, "exit 1")
    statuses(ranks)
    assert advice(mortals) == "may_help"


def test_a_silent_end_on_a_live_host_shows_nothing(mortals):
    ranks = mortals.job(2)
    ranks[0].signal(SIGKILL)
    statuses(ranks)
    assert (advice(mortals), mortals.report["death"]["signal"]) == ("unknown", None)


# Each rank reads its commands from a file.
SRUN = """#!/bin/bash
for rank in 0 1; do RANK=$rank WORLD_SIZE=2 "$@" <commands$rank & pids+=($!); done
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=1; done
exit $status
"""
JOINED = ["enter", "lifeline 30000"]


@pytest.mark.parametrize(
    ("commands", "attempt", "answer", "is_requeued"),
    [
        ([["finish", "exit 0"]] * 2, 0, None, False),
        ([["fail no such file", "exit 1"]], 0, "will_not_help", False),
        ([["train -1 1000"], [f"raise {SIGTERM:d}"]], 5, "may_help", True),
        ([["train -1 1000"], [f"raise {SIGTERM:d}"]], 20, "may_help", False),
        ([["train -1 1000"], ["null"]], 0, "unknown", True),
        ([["train -1 1000"], ["null"]], 2, "unknown", False),
    ],
)
def test_the_slurm_example(build_mortal, tmp_path, commands, attempt, answer, is_requeued):
    """srun and scontrol are stand-ins, and the ranks are real."""
    for name, text in {"srun": SRUN, "scontrol": '#!/bin/sh\necho "$@" >asked\n'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "python3").symlink_to(sys.executable)
    for rank in range(2):
        own = [*JOINED, *commands[rank % len(commands)]]
        (tmp_path / f"commands{rank}").write_text("".join(f"{it}\n" for it in own))
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": attempt}
    # A rank with a save to make is waited for, so both get to raise their errors.
    env |= {"UNHANG_RENDEZVOUS": "cards", "UNHANG_GRACE": 30, "HOOK_save": ""} | UNHURRIED
    env["UNHANG_NAME_SENDERS"] = 1
    result = run([ROOT / "examples/requeue/job.sbatch", build_mortal()], env=env, cwd=tmp_path)
    reports = [json.loads(it.read_text())["restart"] for it in tmp_path.glob("failure-7-*.json")]
    assert (result.returncode, reports) == ((1, [answer]) if answer else (0, [])), result.stderr
    asked = [it.read_text() for it in tmp_path.glob("asked")]
    assert asked == ["requeue 7\n"] * is_requeued
