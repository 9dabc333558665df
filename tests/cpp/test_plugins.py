"""Libraries with hidden symbols share one guard, and may be closed whatever they leave behind."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mpi_support import find_mpi
from native_support import CXX, HIDDEN_LIBRARY, STRICT, link_flags
from support import run, run_ok

HERE = Path(__file__).parent
OWN_HANDLER = 9


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The host, two copies of the plugin, and one with a C++ runtime of its own."""
    folder, flags = tmp_path_factory.mktemp("plugins"), [*link_flags(), "-pthread", "-ldl"]

    def compile(output, *words):
        run_ok([CXX, "-std=c++17", *STRICT, *words, *flags, "-o", folder / output], timeout=300)

    with ThreadPoolExecutor() as side_by_side:
        host = side_by_side.submit(compile, "host", HERE / "plugin_host.cpp")
        compile("plugin.o", "-c", *HIDDEN_LIBRARY, HERE / "plugin.cpp")
        compile("a", "-shared", folder / "plugin.o")
        own_runtime = ["-static-libstdc++", "-Wl,--exclude-libs,ALL"]
        compile("static", "-shared", *own_runtime, folder / "plugin.o")
        host.result()
    shutil.copy(folder / "a", folder / "b")
    return folder


def play(built, steps):
    words = [built / step if ":" in step else step for step in steps.split()]
    result = run([built / "host", *words])
    print(result.stderr)
    return result


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("a:run_well b:run_well a:run_well", "clean clean clean"),
        ("a:run_well a:close a:check", "clean loaded"),
        ("a:run_well b:run_well b:close a:close", "clean clean"),
        ("a:run_well static:run_well static:close", "clean clean"),
        ("a:run_and_fail a:close", "abort"),
        ("a:run_and_fail a:close a:check disarm a:check", "abort loaded loaded"),
    ],
)
def test_the_programs_terminate_handler_survives(built, steps, said):
    result = play(built, f"{steps} throw")
    assert (result.returncode, result.stdout.split()) == (
        OWN_HANDLER,
        [*said.split(), "own", "handler"],
    )


@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ("a:leave_a_guard_open b:run_well b:close throw", "out_of_range: from the host"),
        ("a:leave_a_guard_open a:close throw", "out_of_range: from the host"),
        ("a:run_well static:leave_a_guard_open static:throw_uncaught", "from the plugin"),
    ],
)
def test_an_uncaught_exception_is_reported_once(built, steps, text):
    result = play(built, steps)
    assert len(re.findall(f"unhang: rank 0 on .*{text}", result.stderr)) == 1
    assert "abort" in result.stdout


@pytest.mark.parametrize(
    ("steps", "said"),
    [
        ("a:leave_a_guard_open a:close", "clean"),
        ("a:run_and_fail a:close b:run_well a:check", "abort clean loaded"),
        ("pipe a:save_once_readable a:close write", "saved"),
        ("a:fill_a_queue a:close a:check free a:check", "loaded released loaded"),
        ("a:keep_a_pool a:close", "released"),
        ("a:keep_a_queue a:close", "released released"),
        ("a:leave_an_error a:close clear", "released"),
    ],
)
def test_a_callback_outlasts_dlclose(built, steps, said):
    result = play(built, steps)
    assert (result.returncode, result.stdout.split()) == (0, said.split())


def test_a_library_that_gave_no_callback_is_unloaded(built):
    assert play(built, "a:only_ask a:close a:check").stdout == "unloaded\n"


def test_a_jobs_exception_reaches_a_producer_in_another_library(built):
    assert play(built, "a:abandon").stdout == "job's own\n"


def test_the_headers_define_no_variable(tmp_path):
    """Each library would have a copy of its own. Constants, such as a type_info, do no harm."""
    source, compiled = tmp_path / "all.cpp", tmp_path / "all.o"
    source.write_text("#include <unhang/cuda.hpp>\n#include <unhang/mpi.hpp>\n")
    flags = ["-std=c++17", "-DOMPI_SKIP_MPICXX", "-fkeep-inline-functions", "-c", link_flags()[0]]
    run_ok([find_mpi("openmpi").compiler, *flags, source, "-o", compiled], timeout=300)
    symbols = run_ok(["objdump", "--syms", "--demangle", compiled]).stdout
    assert "unhang::detail::catch_terminate" in symbols
    writable = re.findall(r"\s\.t?(?:bss|data)(?!\.rel\.ro)\S*\s+\w+ +(.*unhang::.*)", symbols)
    assert [name for name in writable if not re.search("tripwire", name, re.IGNORECASE)] == []
