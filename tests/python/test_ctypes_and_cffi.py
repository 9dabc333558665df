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


@pytest.fixture(scope="module")
def c_api():
    ffi = pytest.importorskip("cffi", reason="this test calls the C API through cffi").FFI()
    ffi.cdef(Path(unhang.get_include(), "unhang_cdef.h").read_text())
    lib = ffi.dlopen("libunhang.so.0")

    def new_bar(**fields):
        size, place = ffi.sizeof("unhang_progress_options"), ffi.new("unhang_progress **")
        options = ffi.new("unhang_progress_options *", {"size": size, **fields})
        return lib.unhang_progress_new(options, place), place[0]

    return ffi, lib, new_bar


@pytest.mark.parametrize(
    "fields",
    [
        {"show": 5},
        {"style": -1},
        {"flags": 16},
        {"descriptor": 2**30},
        {"descriptor": 2, "capture": 1},
        {"position": -1},
        {"multiplier": float("inf")},
        {"delay_ms": -1},
    ],
    ids=str,
)
def test_a_bad_option_of_a_bar_is_named(c_api, fields):
    ffi, lib, new_bar = c_api
    assert new_bar(**fields) == (lib.UNHANG_INVALID, ffi.NULL)
    assert next(iter(fields)).encode() in ffi.string(lib.unhang_last_error())
    assert unhang.census() == []


def test_captured_text_is_kept_until_it_fits(c_api):
    ffi, lib, new_bar = c_api
    forever = lib.UNHANG_FOREVER
    _, bar = new_bar(capture=1, total=2, show=lib.UNHANG_SHOW_ALL, log_interval_ms=forever)
    lib.unhang_progress_add(bar, 1)
    lib.unhang_progress_close(bar)
    buffer, length, seen = ffi.new("char[256]"), ffi.new("size_t *"), []
    for capacity in (4, 256, 256):
        assert lib.unhang_progress_read(bar, buffer, capacity, length) == lib.UNHANG_OK
        seen.append((ffi.string(buffer)[:7], length[0] > 7))
    lib.unhang_progress_free(bar)
    assert seen == [(b"50%", True), (b"50% 1/2", True), (b"", False)]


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
