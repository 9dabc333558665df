"""The Go example builds on the header and the library alone, and runs."""

import os
import shutil

import pytest

import unhang
from support import ROOT, run, run_ok


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("go"):
        pytest.skip("go is not installed; scripts/setup.sh go installs it")
    folder = tmp_path_factory.mktemp("go")
    shutil.copy(os.path.join(unhang.get_include(), "unhang.h"), folder)
    shutil.copy(unhang.get_library(), folder / "libunhang.so.0")
    env = {
        "CC": os.environ.get("CC") or "cc",
        "CGO_ENABLED": 1,
        "CGO_CFLAGS": f"-I{folder}",
        "CGO_LDFLAGS": f"-L{folder} -l:libunhang.so.0 -Wl,-rpath,{folder}",
        "GOFLAGS": "-buildvcs=false",
    }
    run_ok(
        ["go", "build", "-o", folder / "squares"], cwd=ROOT / "examples/go", env=env, timeout=110
    )
    return folder / "squares"


def test_it_runs_with_nothing_left_alive(program):
    result = run_ok([program])
    total, clean, alive = result.stdout.splitlines()
    assert (total, clean[:6], alive) == ("sum: 338350", "clean:", "still alive: 0")
    assert result.stderr.startswith("squares: 100% 100/100")


def test_a_workers_error_is_printed_and_clean_is_skipped(program):
    result = run([program, "-fail", 50])
    assert (result.returncode, result.stdout) == (1, "")
    assert "no square for 50" in result.stderr
