"""Builds the programs of this folder once, runs them on three ranks, and reads what ranks say."""

import functools
import re
import shutil
from pathlib import Path

import pytest

from mpi_support import BANNERS, find_mpi
from native_support import BUILD, link_flags, prefix
from support import run_ok

HERE = Path(__file__).parent
# No test depends on how soon a rank starts, or hears of a failure.
PATIENT = {"UNHANG_JOIN": 60, "UNHANG_NOTICE": 30, "UNHANG_DEADLINE": 60}

each_mpi = pytest.mark.parametrize("mpi", BANNERS)


def command():
    return [prefix() / "bin" / "unhang", "run"]


@functools.cache
def build(mpi, language="c", *flags, source="trainer.c"):
    compiler = find_mpi(mpi).compiler_for(language)
    if language == "f90" and not (shutil.which("gfortran") and compiler.exists()):
        pytest.skip("Fortran is not installed; run scripts/setup.sh gfortran")
    output = BUILD / "mpi" / re.sub(r"\W+", "-", " ".join([source, mpi, language, *flags]))
    output.parent.mkdir(parents=True, exist_ok=True)
    words = ["-g1", "-pthread", *flags, HERE / source]
    if language == "cpp":
        words = ["-std=c++17", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", "-x", "c++", *words]
    linking = link_flags() if {"-DWITH_GUARD", "-DWITH_SECTION"} & set(flags) else []
    run_ok([compiler, *words, *linking, "-ldl", "-o", output], timeout=300)
    return output


def launch(mpi, *words, ranks=3, **env):
    result = find_mpi(mpi).run(*words, ranks=ranks, **PATIENT | env)
    print(result.stdout, result.stderr)
    assert "wrong-" not in result.stdout
    return result


def ranks_that_said(word, result):
    return sorted(map(int, re.findall(rf"{word} (\d)", result.stdout)))


def check_named_by_all(result, cause):
    """Rank 1's failure is the one cause, on every rank."""
    assert result.returncode != 0
    summary = rf"rank 1 on \S+ failed[^:]*: {cause}"
    assert re.search(f"unhang: {summary}", result.stderr)
    assert sorted(re.findall(rf"unhang: rank (\d) stops: {summary}", result.stderr)) == ["0", "2"]
    assert "also," not in result.stderr


def check_uneven_input_is_proven(result, size="8 bytes"):
    assert result.returncode != 0
    finding = rf"rank 1 called finalize.*; ranks 0, 2 called all_reduce \({size}.*; uneven input"
    assert len(re.findall(rf"unhang: .*mismatch: .*{finding}", result.stderr)) >= 3
