"""The interposer, built with AddressSanitizer and UBSan, under programs that have them too."""

import re
import shutil

import pytest
from mpi_programs import build, check_named_by_all, command, each_mpi, launch, ranks_that_said

from native_support import BUILD, CC, prefix
from support import ROOT, run_ok

pytestmark = [pytest.mark.tooling, pytest.mark.timeout(900)]

SANITIZE = "-fsanitize=address,undefined"


@pytest.fixture(scope="module")
def sanitized():
    """The words that put that build in the library's place."""
    folder = BUILD / "sanitized"
    env = {"CARGO_TARGET_DIR": folder, "CFLAGS": SANITIZE}
    run_ok(["cargo", "build", "--locked", "--lib"], env=env, cwd=ROOT, timeout=800)
    library = folder / "debug/libunhang.so"
    assert "__asan_report_load" in run_ok(["nm", "-D", library]).stdout
    # The command finds its stub beside the library.
    shutil.copy(prefix() / "lib/libunhang-run.so", library.parent)
    runtimes = [
        run_ok([CC, f"-print-file-name=lib{it}.so"]).stdout.strip() for it in ("asan", "ubsan")
    ]
    # MPI itself leaks.
    return ["env", "ASAN_OPTIONS=detect_leaks=0", f"LD_PRELOAD={':'.join(runtimes)}:{library}"]


@each_mpi
@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("healthy", None),
        ("unusual", None),
        ("abort", "the program called MPI_Abort"),
        ("fatal", "fatal MPI error"),
        ("uneven", "mismatch"),
    ],
)
def test_they_find_nothing(sanitized, mpi, is_linked, scenario, cause):
    if is_linked:
        words = [build(mpi, "c", SANITIZE, "-DWITH_GUARD")]
    else:
        words = [*command(), build(mpi, "c", SANITIZE)]
    limits = {"UNHANG_DEADLOCK": 1} if scenario == "uneven" else {"UNHANG_GRACE": 30}
    result = launch(mpi, *sanitized, *words, scenario, **limits)
    assert not re.search("Sanitizer|runtime error:", result.stderr)
    if cause is None:
        assert (result.returncode, "unhang" in result.stderr) == (0, False)
        assert is_linked or ranks_that_said("done", result) == [0, 1, 2]
    elif scenario == "uneven":
        assert cause in result.stderr
    else:
        check_named_by_all(result, cause)
