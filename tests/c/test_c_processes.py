"""Exit, fork and bars, judged from outside the C program."""

import re

import pytest

from native_support import run_case


def test_exit_keeps_its_status_and_shares_one_deadline():
    # Forty stuck workers with a second each would outlast the timeout.
    result = run_case("c", "exit_with_live_and_stuck_workers", timeout=20)
    assert result.returncode == 7, result.stderr


def test_a_submitted_job_is_finished_at_exit():
    result = run_case("c", "exit_with_a_save_in_flight")
    assert (result.returncode, result.stdout) == (0, "saved\n")


def test_exit_with_an_error_aborts_and_never_cleans():
    result = run_case("c", "exit_with_an_error_under_a_guard")
    assert (result.returncode, result.stdout) == (3, "abort\n")


def test_the_deadline_needs_no_stdio_lock():
    result = run_case("c", "fail_with_stdio_held_by_a_dead_thread")
    assert result.returncode == 1
    assert "out of memory in layer 12" in result.stderr


def test_a_childs_exit_runs_no_hook_and_draws_no_bar():
    # The child cannot reach what the parent's threads hold, which would be called a leak.
    result = run_case("c", "child_exits_under_a_guard_and_a_bar", ASAN_OPTIONS="detect_leaks=0")
    assert (result.returncode, result.stdout) == (0, "clean\n")
    assert re.fullmatch(r"epoch: 7it .*\n", result.stderr)


@pytest.mark.parametrize("rank", [0, 1, 3])
def test_only_rank_zero_draws_and_its_log_is_short(rank):
    result = run_case("c", "bar_with_many_updates", RANK=rank, WORLD_SIZE=4)
    assert result.returncode == 0
    if rank != 0:
        assert result.stderr == ""
        return
    lines = result.stderr.splitlines()  # It splits at a carriage return too.
    assert 1 <= len(lines) <= 3
    assert "100%" in lines[-1]
    assert "\x1b" not in result.stderr


def test_the_rate_after_a_resume_counts_only_new_work():
    last_line = run_case("c", "bar_after_a_resume").stderr.splitlines()[-1]
    assert "900010" in last_line
    rate = re.search(r"([\d.]+) ?it/s", last_line)
    assert rate is not None, last_line
    assert 0 < float(rate[1]) <= 50
