"""`mpirun unhang run PROGRAM`, on real ranks of programs that know nothing of unhang."""

import json
import re
import subprocess
import sys

import pytest
from mpi_programs import (
    HERE,
    PATIENT,
    build,
    check_named_by_all,
    check_uneven_input_is_proven,
    command,
    each_mpi,
    launch,
    ranks_that_said,
)

from asking import Asker, line_of
from mpi_support import BANNERS, ENV, HYDRA_SHELL, find_mpi
from native_support import CC
from ranks import UNHURRIED
from support import clean_env, kill_tree, run, run_ok

# The first test also builds the library.
pytestmark = pytest.mark.timeout(600)

SOON = {"UNHANG_DEADLOCK": 1}


def guarded(mpi, program, scenario, **env):
    return launch(mpi, *command(), program, scenario, **env)


def check_ended_well(result):
    assert (result.returncode, ranks_that_said("done", result)) == (0, [0, 1, 2])
    assert "unhang" not in result.stderr


@pytest.mark.parametrize(
    ("mpi", "scenario"), [("mpich", "healthy"), ("openmpi", "finalize-at-exit")]
)
def test_a_healthy_job_ends_well_in_silence(mpi, scenario):
    check_ended_well(guarded(mpi, build(mpi), scenario))


# row: `mpirun -n 8 unhang run ./trainer ARGS`
@each_mpi
@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("abort", "the program called MPI_Abort with code 7"),
        ("fatal", r"fatal MPI error 2: .*[Ii]nvalid count.*_Send"),
        ("exit", r"the program called exit\(3\)"),
        ("unfinalized", "the program exited without calling MPI_Finalize"),
        ("throw", "std::length_error: tensor 7 is too long"),
    ],
)
def test_every_rank_names_the_cause(mpi, scenario, cause, tmp_path):
    program = build(mpi, "cpp" if scenario == "throw" else "c")
    # The rank that exits with 0 must outlast the others, and no other must end before the culprit.
    grace = 1 if scenario == "unfinalized" else 30
    result = guarded(mpi, program, scenario, UNHANG_GRACE=grace, UNHANG_REPORT=tmp_path / "report")
    check_named_by_all(result, cause)
    assert json.loads((tmp_path / "report").read_text())["rank"] == 1
    if mpi == "openmpi" and scenario in ("abort", "fatal", "exit"):
        assert result.returncode == {"abort": 7, "fatal": 2, "exit": 3}[scenario]


@each_mpi
@pytest.mark.parametrize(("scenario", "cause"), [("crash", "SIGSEGV"), ("assert", "assert")])
def test_every_rank_names_a_crash_with_its_function(mpi, scenario, cause):
    result = guarded(mpi, build(mpi), scenario, **UNHURRIED)
    assert result.returncode != 0
    stops = re.findall(r"unhang: rank (\d) stops: rank 1 (.*)", result.stderr)
    assert sorted(rank for rank, _ in stops) == ["0", "2"]
    assert all(cause in words and "go_wrong" in words for _, words in stops)


def test_under_hydra_a_shell_lets_the_ranks_name_a_kill_and_its_notice_keeps_none_alive():
    result = launch("mpich", *HYDRA_SHELL, *command(), build("mpich"), "kill")
    assert sorted(re.findall(r"rank (\d) stops: rank 1 on \S+ was lost", result.stderr)) == [
        "0",
        "2",
    ]
    assert (result.returncode != 0, "may be saving" in result.stderr) == (True, False)


@each_mpi
def test_threads_a_child_a_function_pointer_and_a_preloaded_tool_are_left_alone(mpi):
    tool = build(mpi, "c", "-shared", "-fPIC", "-DAS_A_TOOL", source="plugin.c")
    result = launch(mpi, "env", f"LD_PRELOAD={tool}", *command(), build(mpi), "unusual")
    check_ended_well(result)
    assert ranks_that_said("own-barrier", result) == [0, 1, 2]
    assert result.stdout.count("tool-barrier") == 3


def test_mpich_still_passes_an_error_to_the_worlds_own_handler():
    result = guarded("mpich", build("mpich"), "handler")
    check_ended_well(result)
    assert ranks_that_said("handled", result) == [0, 1, 2]


def test_status_names_the_line_of_an_absent_rank():
    words = find_mpi("openmpi").command(*command(), build("openmpi"), "stuck", ranks=2)
    launcher = subprocess.Popen(words, env=clean_env(**ENV, **PATIENT), stdin=subprocess.DEVNULL)
    line = f"trainer.c:{line_of(HERE / 'trainer.c', '// the stuck line')} in go_wrong"
    try:
        ask = Asker(command()[0])
        found = ask.until(launcher.pid, lambda it: line in it["finding"]["summary"])["finding"]
    finally:
        kill_tree(launcher)
    assert (found["kind"], found["ranks"]) == ("absent", [1])


def test_pythons_command_does_the_same():
    python = [sys.executable, "-m", "unhang", "run"]
    result = launch("mpich", *python, build("mpich"), "abort")
    check_named_by_all(result, "the program called MPI_Abort with code 7")


@pytest.mark.parametrize(("mpi", "scenario"), [("openmpi", "fatal"), ("mpich", "abort")])
def test_an_abort_waits_for_a_peers_section(mpi, scenario):
    result = guarded(mpi, build(mpi, "c", "-DWITH_SECTION"), scenario, TEST_SAVES=1)
    check_named_by_all(result, ".*MPI")
    assert ranks_that_said("saved", result) == [0]


def test_an_early_finalize_is_a_proven_mismatch_though_a_plugin_made_calls(tmp_path):
    mpi = "mpich"
    plugin = build(mpi, "c", "-shared", "-fPIC", source="plugin.c")
    env = SOON | {"TEST_PLUGIN": plugin, "UNHANG_REPORT": tmp_path / "report"}
    result = guarded(mpi, build(mpi), "uneven", **env)
    check_uneven_input_is_proven(result, "8 bytes, float64")
    assert re.search(r"all_reduce \(.*\) at trainer.c:\d+ in sum", result.stderr)
    report = json.loads((tmp_path / "report").read_text())
    assert (report["kind"], report["rank"]) == ("mismatch", 1)


@pytest.mark.parametrize(
    ("mpi", "bindings", "scenario"),
    [
        ("openmpi", "mpi", "uneven"),
        ("openmpi", "mpi_f08", "abort"),
        ("mpich", "mpi", "exit"),
        ("mpich", "mpi_f08", "abort"),
    ],
)
def test_fortran_gets_the_same(mpi, bindings, scenario):
    program = build(mpi, "f90", f"-DBINDINGS={bindings}", source="trainer.F90")
    check_ended_well(guarded(mpi, program, "healthy"))
    result = guarded(mpi, program, scenario, **SOON)
    if scenario == "uneven":
        check_uneven_input_is_proven(result)
    else:
        check_named_by_all(result, r"the program called (?:MPI_Abort with code 7|exit\(3\))")


def test_a_programs_own_wrappers_still_run_and_hide_nothing():
    # It is at a fixed address and fully bound, which changes how its imports lie.
    flags = ["-DWITH_WRAPPERS", "-no-pie", "-fno-pie", "-fno-plt", "-Wl,-z,now,-z,relro"]
    program = build("openmpi", "c", *flags)
    result = guarded("openmpi", program, "healthy")
    check_ended_well(result)
    assert result.stdout.count("own-init") == 3
    assert ranks_that_said("own-sum", result) == sorted([0, 1, 2] * 4)
    assert ranks_that_said("own-finalize", result) == [0, 1, 2]
    check_named_by_all(guarded("openmpi", program, "abort"), "the program called MPI_Abort")


def test_a_program_with_its_own_guard_keeps_it():
    program = build("mpich", "c", "-DWITH_GUARD")
    result = guarded("mpich", program, "healthy")
    assert (result.returncode, result.stderr) == (0, "")
    check_named_by_all(guarded("mpich", program, "returns"), "the trainer returned status 4")


@each_mpi
@pytest.mark.parametrize("is_wrapped", [(0, 1, 1), (1, 0, 0)])
def test_a_job_in_which_only_some_ranks_are_wrapped_ends_well(mpi, is_wrapped):
    ranks = [[*(command() if it else []), build(mpi), "healthy"] for it in is_wrapped]
    words = [*ranks[0], ":", "-n", 1, *ranks[1], ":", "-n", 1, *ranks[2]]
    result = launch(mpi, *words, ranks=1, UNHANG_JOIN=0.2)
    assert (result.returncode, ranks_that_said("done", result)) == (0, [0, 1, 2])


def test_a_failure_in_such_a_job_is_named_with_who_was_not_told(tmp_path):
    wrapped = [*command(), build("mpich"), "abort"]
    words = [*wrapped, ":", "-n", 1, build("mpich"), "abort"]
    result = launch("mpich", *words, ranks=2, UNHANG_JOIN=0.2, UNHANG_RENDEZVOUS=tmp_path)
    assert result.returncode != 0
    assert "the program called MPI_Abort with code 7" in result.stderr
    assert "cannot tell rank" in result.stderr


def test_a_directory_may_take_the_place_of_the_name_service(tmp_path):
    result = guarded("mpich", build("mpich"), "abort", UNHANG_RENDEZVOUS=tmp_path / "cards")
    check_named_by_all(result, "the program called MPI_Abort")
    assert (tmp_path / "cards").is_dir()


def test_one_rank_alone_need_not_finalize_nor_need_those_that_are_allowed():
    result = run([*command(), build("mpich"), "none-finalizes"], env=ENV)
    assert (result.returncode, result.stderr) == (0, "")
    words = ["-disable-auto-cleanup", *command(), build("mpich"), "none-finalizes"]
    assert "unhang" not in launch("mpich", *words, UNHANG_ALLOW_UNFINALIZED=1).stderr


def test_an_mpi_that_is_opened_later_is_found_and_a_second_one_is_left_alone(tmp_path):
    (tmp_path / "host.c").write_text("""
        #include <dlfcn.h>
        int main(int argc, char** argv) {
          void* first = dlopen(argv[1], RTLD_NOW);
          if (argc == 4) dlclose(first);
          ((void (*)(void))dlsym(dlopen(argv[2], RTLD_NOW), argv[3]))();
        }""")
    run_ok([CC, tmp_path / "host.c", "-ldl", "-o", tmp_path / "host"])
    host = [*command(), tmp_path / "host"]
    other, own = (build(mpi, "c", "-shared", "-fPIC", source="plugin.c") for mpi in BANNERS)
    result = launch("mpich", *host, own, own, "abort_on_rank_one")
    check_named_by_all(result, "the program called MPI_Abort")
    result = launch("mpich", *host, other, own, "start_and_end", "keep")
    assert result.returncode == 0 and "has loaded two MPIs" in result.stderr


def test_another_mpis_launcher_is_named():
    find_mpi("mpich")
    result = launch("openmpi", *command(), build("mpich"), "healthy", ranks=2)
    assert result.returncode == 0
    assert "the launcher started 2 ranks" in result.stderr
    assert "the program uses MPICH, so start it with that MPI's mpirun" in result.stderr
