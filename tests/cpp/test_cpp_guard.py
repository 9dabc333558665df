"""Every way of leaving a C++ guard: which hooks run, what is printed, and the exit status."""

import signal

import pytest

from native_support import run_case
from ranks import UNHURRIED

FAILURE_PATH = ["on_failure", "abort"]
SHARD = "ShardError: corrupt shard"


@pytest.mark.parametrize(
    "name",
    [
        "run_to_the_end",
        "leave_the_scope",
        "exit_with_zero",
        "stop_on_a_signal",
        "nest_one_function",
    ],
)
def test_success_runs_clean_once(name):
    result = run_case("cpp", name)
    assert (result.returncode, result.stdout) == (0, "clean\n")
    assert "failed" not in result.stderr


@pytest.mark.parametrize(
    ("name", "status", "hooks", "report"),
    [
        ("throw_in_run", 1, FAILURE_PATH, f"epoch 2; caused by {SHARD}"),
        ("throw_a_string_in_run", 1, FAILURE_PATH, "a bare string"),
        ("throw_a_number_in_run", 1, FAILURE_PATH, "an exception of type int"),
        ("return_a_status_from_run", 5, FAILURE_PATH, "returned status 5"),
        ("hang_while_unwinding", 1, ["hanging"], SHARD),
        ("hang_in_what", 1, ["hanging"], "Endless"),
        ("step_after_failing", 1, FAILURE_PATH, SHARD),
        ("unwind_through_the_guard_and_retry", 0, [*FAILURE_PATH, "clean"], "an exception left"),
        ("fail_and_disarm", 0, FAILURE_PATH, "bad batch"),
        ("uncaught_exception", -signal.SIGABRT, FAILURE_PATH, SHARD),
        ("uncaught_exception_on_another_thread", 9, [*FAILURE_PATH, "own handler"], SHARD),
        ("terminate_with_no_exception", -signal.SIGABRT, FAILURE_PATH, "std::terminate"),
        ("background_save_holds_the_abort", 1, ["on_failure", "saved", "abort"], SHARD),
    ],
)
def test_failure_is_reported_and_never_cleans(name, status, hooks, report):
    result = run_case("cpp", name, **UNHURRIED)
    assert (result.returncode, result.stdout.splitlines()) == (status, hooks), result.stderr
    reports = [line for line in result.stderr.splitlines() if line.startswith("unhang: rank 0 on")]
    assert len(reports) == 1, result.stderr
    assert report in reports[0]


def test_the_destructor_throws_cleans_own_exception():
    result = run_case("cpp", "throw_in_clean")
    assert result.returncode == 6
    assert SHARD in result.stderr


def test_terminate_is_unchanged_once_the_guard_has_gone():
    result = run_case("cpp", "terminate_after_the_guard")
    assert (result.returncode, result.stdout) == (-signal.SIGABRT, "clean\n")
    assert "corrupt shard" in result.stderr
    assert "unhang" not in result.stderr


def test_a_disabled_guard_still_loses_no_error():
    result = run_case("cpp", "throw_in_run", UNHANG_DISABLE=1)
    assert result.returncode == 1
    assert result.stderr.count(SHARD) == 1


def test_a_bad_variable_is_named_and_nothing_runs():
    result = run_case("cpp", "run_to_the_end", UNHANG_DEADLINE="soon")
    assert (result.returncode, result.stdout) == (1, "")
    assert "UNHANG_DEADLINE" in result.stderr


def test_an_adopted_child_dies_with_its_rank():
    assert run_case("cpp", "adopted_child_dies_with_its_rank").returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    "name", ["peer_fails_during_steps", "peer_fails_during_a_wait", "peer_failure_is_uncaught"]
)
def test_a_follower_gets_the_cause_and_its_own_status(name, tmp_path):
    result = run_case("cpp", name, CARDS=tmp_path)
    assert result.returncode == 75, result.stderr
    assert result.stderr.count(SHARD) == 2
    assert "rank 0 stops: rank 1 on" in result.stderr


def test_a_stuck_rank_saves_on_another_thread_if_asked_to(tmp_path):
    result = run_case("cpp", "peer_fails_while_this_rank_is_stuck", CARDS=tmp_path)
    assert result.returncode == 75, result.stderr
    assert sorted(result.stdout.splitlines()) == ["on another thread", "on the trainer"]
