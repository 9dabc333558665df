"""unhang/mpi.h and unhang/mpi.hpp, in programs that link nothing but libunhang and their MPI."""

import pytest
from mpi_programs import (
    build,
    check_named_by_all,
    check_uneven_input_is_proven,
    each_mpi,
    launch,
    ranks_that_said,
)

from mpi_support import find_mpi
from native_support import STRICT, link_flags
from support import ROOT, run_ok

pytestmark = pytest.mark.timeout(600)


def linked(mpi, language, scenario, **env):
    return launch(mpi, build(mpi, language, "-DWITH_GUARD"), scenario, **env)


# row: `unhang_mpi_run(MPI_COMM_WORLD, NULL, train, NULL)`
# row: `unhang::mpi::run(MPI_COMM_WORLD, train)`
@pytest.mark.parametrize(
    ("mpi", "language", "scenario", "cause"),
    [
        ("openmpi", "cpp", "abort", "the program called MPI_Abort with code 7"),
        ("mpich", "c", "fatal", "fatal MPI error 2: Invalid count"),
    ],
)
def test_an_abort_is_named_and_waits_for_a_peers_section(mpi, language, scenario, cause):
    result = linked(mpi, language, scenario, TEST_SAVES=1, UNHANG_GRACE=30)
    check_named_by_all(result, cause)
    assert ranks_that_said("saved", result) == [0]
    # MPICH's launcher mixes in the statuses of the ranks that it kills.
    assert result.returncode == 7 or mpi == "mpich"


def test_an_early_finalize_is_a_proven_mismatch():
    check_uneven_input_is_proven(linked("openmpi", "cpp", "uneven", UNHANG_DEADLOCK=1))


def test_a_library_that_is_opened_later_spoils_the_proof():
    plugin = build("mpich", "c", "-shared", "-fPIC", source="plugin.c")
    env = {"TEST_PLUGIN": plugin, "UNHANG_DEADLOCK": 1, "UNHANG_STALL_TIMEOUT": 2}
    result = linked("mpich", "c", "uneven", **env)
    assert "not proven: a record is incomplete" in result.stderr
    assert "(stall_timeout)" in result.stderr


def test_a_body_in_c_fails_the_job_with_its_status():
    result = linked("openmpi", "c", "returns")
    check_named_by_all(result, "the trainer returned status 4")
    assert result.returncode == 1


@each_mpi
def test_the_c_example_is_strict_c99_and_learns(mpi, tmp_path):
    source, program = ROOT / "examples/c_mpi/train.c", tmp_path / "train"
    compiler = find_mpi(mpi).compiler_for("c")
    run_ok([compiler, "-std=c99", *STRICT, source, *link_flags(), "-o", program], timeout=300)
    result = launch(mpi, program, tmp_path / "weights")
    assert (result.returncode, result.stderr) == (0, "")
    assert [round(float(it), 1) for it in (tmp_path / "weights").read_text().split()] == [3, -1]

    result = launch(mpi, program, tmp_path / "missing" / "weights")
    assert result.returncode != 0
    assert result.stderr.count("failed at step 30: cannot write the weights") == 3


@each_mpi
def test_the_stand_in_for_mpi_h_agrees_with_the_real_one(mpi, tmp_path):
    names = "ANY_SOURCE ANY_TAG PROC_NULL KEYVAL_INVALID ERR_OTHER ERR_INTERN STATUS_IGNORE"
    values = [f"MPI_{name}" for name in [*names.split(), "THREAD_MULTIPLE", "SUCCESS"]]
    values += [f"sizeof(MPI_{it})" for it in ("Comm", "Request", "Datatype", "Count", "Aint")]
    lines = "".join(f'printf("{value} %ld\\n", (long){value});' for value in values)
    (tmp_path / "show.c").write_text(f"""
        #include <stdio.h>
        #include "{ROOT}/bindings/mpi/abi.h"
        #define SHOW(name, symbol, value) printf("%s %d\\n", #name, EITHER(1, value));
        int main(void) {{ {lines} HANDLES(SHOW) }}""")
    abi = (ROOT / "bindings/mpi/abi.h").read_text()
    handles = abi[abi.index("#define HANDLES") : abi.index("/* What the wrappers")]
    actual = "(void*)name == (void*)&symbol" if mpi == "openmpi" else "(int)name"
    (tmp_path / "real.c").write_text(f"""
        #include <mpi.h>
        #include <stdio.h>
        {handles}
        #define SHOW(name, symbol, value) printf("%s %d\\n", #name, {actual});
        int main(void) {{ {lines} HANDLES(SHOW) }}""")
    shown = []
    for name, flags in [("show", ["-DOPEN_MPI"] * (mpi == "openmpi")), ("real", [])]:
        compiler = find_mpi(mpi).compiler_for("c")
        run_ok([compiler, *flags, tmp_path / f"{name}.c", "-o", tmp_path / name])
        shown.append(run_ok([tmp_path / name]).stdout)
    assert shown[0] == shown[1]
