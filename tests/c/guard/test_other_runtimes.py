"""Runtimes that handle the signals of a crash themselves work inside a guard as they do outside."""

import os
import shutil
from pathlib import Path

import pytest

from mpi_support import ENV, find_mpi
from ranks import OK, UNHURRIED, assert_all_follow, assert_ends_well, enter
from support import ROOT, run, run_ok

HERE = Path(__file__).with_name("runtimes")


def linking(folder):
    return [f"-I{ROOT / 'include'}", f"-L{folder}", "-l:libunhang.so.0", f"-Wl,-rpath,{folder}"]


def build_go(folder):
    include, *libraries = linking(folder)
    env = {"CC": os.environ.get("CC") or "cc", "CGO_ENABLED": 1, "GOFLAGS": "-buildvcs=false"}
    env |= {"CGO_CFLAGS": include, "CGO_LDFLAGS": " ".join(libraries)}
    run_ok(["go", "build", "-o", folder / "go", HERE / "recovers.go"], env=env, timeout=110)
    return [folder / "go"]


def build_java(folder):
    library = folder / "librecovers.so"
    run_ok(["cc", "-shared", "-fPIC", HERE / "recovers_jni.c", *linking(folder), "-o", library])
    run_ok(["javac", "-d", folder, HERE / "Recovers.java"], timeout=110)
    return ["java", "-Xshare:auto", "-XX:-UsePerfData", "-cp", folder, "Recovers", library]


@pytest.fixture(scope="module", params=["go", "javac"])
def recovering(request, rank_program):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")
    return {"go": build_go, "javac": build_java}[request.param](rank_program.parent)


@pytest.mark.parametrize("end", ["finish", "kill"])
def test_a_runtime_recovers_from_null_pointers_and_leaves_no_words(mortals, recovering, end):
    peer = mortals.start(0, 2)
    *prefix, mortals.program = recovering
    rank = mortals.start(1, 2, prefix=prefix)
    enter([peer])
    assert (rank.expect("lifeline"), rank.expect("recovered")) == (OK, 2000)
    if end == "finish":
        rank.send("finish")
        assert (rank.wait(), rank.errors) == (0, "")
        assert_ends_well([peer])
    else:
        rank.process.kill()
        assert_all_follow([peer], "was lost: its process ended without a word")


@pytest.fixture(scope="module")
def open_mpi(rank_program):
    mpi, folder = find_mpi("openmpi"), rank_program.parent
    program = folder / "open_mpi"
    run_ok([mpi.compiler_for("c"), "-g", HERE / "open_mpi.c", *linking(folder), "-o", program])
    env = ENV | UNHURRIED | {"UNHANG_GRACE": 0}
    return lambda how, cwd: run(mpi.command(program, how, ranks=2), env=env, cwd=cwd)


@pytest.mark.parametrize("entered", ["before", "after"])
def test_open_mpis_handler_still_prints_its_backtrace(open_mpi, tmp_path, entered):
    result = open_mpi(entered, tmp_path)
    assert result.returncode == 128 + 11, result.stderr
    assert "Signal: Segmentation fault (11)" in result.stderr
    assert "rank 0 stops: rank 1 on " in result.stderr
    assert result.stderr.count("SIGSEGV (address 0x0) at open_mpi.c:10 in read_null") == 2


def test_a_failed_assert_under_mpirun_cuts_no_section(open_mpi, tmp_path):
    result = open_mpi("assert", tmp_path)
    assert result.stdout.startswith("saved\n"), result.stderr
    assert "Signal: Aborted (6)" in result.stderr
    assert "was lost: it failed an assert (SIGABRT) at open_mpi.c:" in result.stderr
