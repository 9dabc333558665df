"""The examples that use the library with no extension module, alone and beside `import unhang`."""

import shutil
import sys
from pathlib import Path

import pytest

import unhang
from support import ROOT, run_ok, run_python

CLEAN = "clean: this is where a trainer destroys its process group"


@pytest.fixture(params=["ctypes", "cffi"])
def example(request, tmp_path):
    """The example's folder, and the argument that points it at a second copy of the library."""
    pytest.importorskip(request.param, reason=f"the example needs {request.param}")
    library = tmp_path / "lib/libunhang.so.0"
    for source, copy in [
        (unhang.get_library(), library),
        (Path(unhang.get_include(), "unhang_cdef.h"), tmp_path / "include/unhang_cdef.h"),
    ]:
        copy.parent.mkdir()
        shutil.copy(source, copy)
    return ROOT / "examples" / request.param, library if request.param == "ctypes" else tmp_path


def run_with(example, *statements):
    start = "import sys; sys.dont_write_bytecode = True; sys.path.insert(0, sys.argv[1])"
    return run_python("\n".join([start, "import squares", *statements]), *example)


def test_it_runs_with_nothing_left_alive(example):
    folder, argument = example
    result = run_ok([sys.executable, folder / "squares.py", argument])
    expected = ["alive: queue pool squares", "sum: 338350", CLEAN, "alive:"]
    assert result.stdout.splitlines() == expected
    assert result.stderr.startswith("squares: 100% 100/100")


def test_a_workers_error_is_printed_and_clean_is_skipped(example):
    fault = "squares.square = lambda n: 1000 // abs(n - 50)"
    result = run_with(example, fault, "squares.main(squares.load(sys.argv[2]))")
    assert result.returncode == 1
    assert "ZeroDivisionError" in result.stderr
    assert CLEAN not in result.stdout


@pytest.mark.parametrize("order", [1, -1], ids=["package first", "example first"])
def test_it_shares_one_registry_with_the_package(example, order):
    result = run_with(
        example,
        *["import unhang", "lib = squares.load(sys.argv[2])"][::order],
        "bar, seen = unhang.progress(desc='ours', disable=True), set()",
        "squares.square = lambda n: seen.update(entry.name for entry in unhang.census()) or n",
        "squares.main(lib)",
        "print({'queue', 'pool', 'squares'} <= seen)",
    )
    expected = ["alive: ours queue pool squares", "sum: 5050", CLEAN, "alive: ours", "True"]
    assert result.stdout.splitlines() == expected, result.stderr
