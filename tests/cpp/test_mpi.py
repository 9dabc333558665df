"""unhang::mpi::run on four real ranks, under Open MPI and MPICH. The jobs are in mpi_job.cpp."""

import contextlib
import functools
import math
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mpi_support import BANNERS, ENV, find_mpi
from native_support import BUILD, HIDDEN_LIBRARY, STRICT, link_flags
from support import clean_env, kill_tree, run, run_ok, wait_until

CAUSE = r"rank 2 on \S+ failed.*: std::length_error: tensor 7 is too long"

each_mpi = pytest.mark.parametrize("mpi", BANNERS)


@functools.cache
def build(mpi, name, *extra):
    output, source = BUILD / f"{name}-{mpi}", Path(__file__).with_name(f"{name}.cpp")
    flags = ["-std=c++17", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", "-pthread", *STRICT, *extra]
    run_ok(
        [find_mpi(mpi).compiler, *flags, source, *link_flags(), "-ldl", "-o", output], timeout=300
    )
    return output


def job_program(mpi):
    return build(mpi, "mpi_job")


def launch(mpi, *arguments, **env):
    result = find_mpi(mpi).run(job_program(mpi), *arguments, UNHANG_NOTICE=30, **env)
    print(result.stdout, result.stderr)
    assert "wrong-" not in result.stdout
    return result


@contextlib.contextmanager
def started(mpi, scenario, until, *options):
    """A launcher whose output has shown `until`, and a function that reads that output."""
    words = find_mpi(mpi).command(*options, job_program(mpi), scenario)
    with tempfile.NamedTemporaryFile() as log:
        read = Path(log.name).read_text
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        launcher = subprocess.Popen(words, env=clean_env(**ENV), **streams)
        try:
            wait_until(lambda: until in read(), repr(until), 60)
            yield launcher, read
        finally:
            kill_tree(launcher)


def side_by_side(function, jobs):
    for mpi in BANNERS:
        job_program(mpi)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, jobs))


def times_of(event, result):
    """When each rank said so, on the monotonic clock."""
    found = re.findall(rf"^{event} (\d+) ([\d.]+)$", result.stdout, re.MULTILINE)
    return {int(rank): float(seconds) for rank, seconds in found}


def check_ended_well(result):
    assert result.returncode == 0
    assert sorted(times_of("finalize", result)) == [0, 1, 2, 3]
    assert not times_of("abort", result)


def check_every_rank_named_the_cause(result):
    assert result.returncode != 0
    assert len(re.findall(f"unhang: {CAUSE}", result.stderr)) == 1
    assert sorted(re.findall(rf"unhang: rank (\d) stops: {CAUSE}", result.stderr)) == list("013")


@each_mpi
@pytest.mark.parametrize("arguments", [["healthy"], ["nested-then-exit", "multiple"]])
def test_a_healthy_job_is_finalized_in_silence(mpi, arguments):
    result = launch(mpi, *arguments)
    check_ended_well(result)
    assert "unhang" not in result.stderr


@each_mpi
@pytest.mark.parametrize("scenario", ["late-and-brief", "disabled-on-one"])
def test_a_rank_that_is_late_or_disabled_harms_nobody(mpi, scenario):
    check_ended_well(launch(mpi, scenario))


def test_a_run_in_a_library_with_hidden_symbols_leaves_mpi_to_the_outer_one():
    plugin = build("openmpi", "plugin", "-DWITH_MPI", *HIDDEN_LIBRARY)
    check_ended_well(launch("openmpi", "nested-in-a-library", PLUGIN=plugin))


def test_one_rank_may_call_mpi_finalize_itself():
    check_ended_well(launch("openmpi", "one-finalizes-by-itself"))


def test_clean_may_free_the_communicator():
    check_ended_well(launch("mpich", "clean-frees"))


def test_an_intercommunicator_is_refused():
    result = launch("mpich", "intercommunicator")
    assert result.returncode == 1
    assert "MPI_Intercomm_merge" in result.stderr


@each_mpi
def test_an_mpi_error_costs_only_the_lifeline(mpi):
    result = launch(mpi, "refused-gather", UNHANG_JOIN="0.2")
    check_ended_well(result)
    assert "MPI_Iallgather failed" in result.stderr


@each_mpi
def test_one_half_of_the_world_may_wait_for_the_other_to_finalize(mpi):
    check_ended_well(launch(mpi, "halves", UNHANG_FINISH_TIMEOUT="0.2"))


@each_mpi
def test_the_stock_program_hangs_and_loses_its_error(mpi):
    # The test ends it: with a rank in MPI_Finalize, Open MPI's own abort can hang too.
    with started(mpi, "stock", "hung 2") as (_, read):
        assert re.findall(r"finalize (\d)", read()) == ["2"]
        assert "tensor 7" not in read()


@each_mpi
def test_one_throw_ends_the_job_within_two_seconds(mpi):
    job_program(mpi)
    result = launch(mpi, "throw")
    assert time.monotonic() - times_of("fault", result)[2] < 2
    check_every_rank_named_the_cause(result)
    assert result.returncode == 1
    assert not times_of("finalize", result)


@each_mpi
@pytest.mark.parametrize(
    "scenario", ["throw-at-once", "late-throw", "throw-after-the-rest-finish", "finalizer-inside"]
)
def test_every_rank_names_the_cause(mpi, scenario):
    check_every_rank_named_the_cause(launch(mpi, scenario))


@each_mpi
def test_another_thread_fails_the_job_without_calling_mpi(mpi):
    result = launch(mpi, "throw-on-a-thread")
    check_every_rank_named_the_cause(result)
    assert 2 not in times_of("abort", result)


@each_mpi
def test_a_protected_section_holds_every_abort(mpi):
    result = launch(mpi, "protected")
    check_every_rank_named_the_cause(result)
    saved = times_of("saved", result)[0]
    assert times_of("fault", result)[2] < saved
    assert all(aborted >= saved for aborted in times_of("abort", result).values())
    assert result.returncode == 1


def test_the_status_is_one_even_if_the_followers_end_first():
    result = launch("openmpi", "followers-end-first")
    assert (result.returncode, times_of("abort", result)) == (1, {})


def test_a_clean_that_throws_is_not_followed_by_mpi_finalize():
    result = launch("mpich", "clean-throws")
    assert result.returncode != 0
    assert 2 not in times_of("finalize", result)
    assert "clean failed: std::length_error" in result.stderr


def test_one_groups_abort_waits_for_another_groups_section():
    jobs = [(mpi, "beside-a-save") for mpi in BANNERS] + [("mpich", "beside-a-save-twice")]
    for result in side_by_side(lambda job: launch(*job), jobs):
        assert result.returncode != 0
        assert (
            min(times_of("abort", result).values(), default=math.inf)
            >= times_of("saved", result)[0]
        )
        scope = "unhang: within a communicator of ranks 2-3 of MPI_COMM_WORLD: "
        assert re.search(rf"{scope}rank 1 on \S+ failed", result.stderr)
        assert f"{scope}rank 0 stops" in result.stderr


def test_sigterm_to_the_launcher_leaves_time_to_save_as_the_docs_say():
    def terminate(job):
        mpi, *options = job
        with started(mpi, "terminated", "ready", *options) as (launcher, read):
            launcher.terminate()
            launcher.wait(60)
            return read().count("saved")

    patient = ("openmpi", "--mca", "odls_base_sigkill_timeout", "6")
    assert side_by_side(terminate, [("openmpi",), patient, ("mpich",)]) == [0, 4, 4]


@each_mpi
def test_a_signal_to_one_rank_stops_all_at_one_step(mpi):
    result = launch(mpi, "preempted")
    check_ended_well(result)
    steps = re.findall(r"stopped-at-(\d+)", result.stdout)
    assert steps == steps[:1] * 4 != []


@each_mpi
def test_a_disabled_guard_prints_the_error_and_does_not_finalize(mpi):
    result = launch(mpi, "disabled-throw", UNHANG_DISABLE=1)
    assert result.returncode != 0
    assert result.stderr.count("tensor 7 is too long") == 1
    assert not times_of("finalize", result)


def test_running_before_mpi_init_says_what_to_do():
    result = run([job_program("openmpi"), "before-init"])
    assert result.returncode == 1
    assert "call MPI_Init first" in result.stderr


def test_rank_zero_may_work_fifteen_seconds_longer():
    for result in side_by_side(lambda mpi: launch(mpi, "slow-rank-zero"), BANNERS):
        check_ended_well(result)
        assert list(times_of("saved", result)) == [0]
        assert "unhang" not in result.stderr
