"""The headers, the library and the CMake package under the options that trainers are built with."""

from pathlib import Path

import pytest

from native_support import CC, CXX, link_flags, prefix
from support import run, run_ok

pytestmark = pytest.mark.timeout(600)


def test_thread_sanitizer_reports_a_race_and_nothing_else(tmp_path):
    source, program = Path(__file__).with_name("thread_sanitizer.cpp"), tmp_path / "trainer"
    flags = ["-std=c++17", "-g1", "-fsanitize=thread", "-pthread"]
    run_ok([CXX, *flags, source, *link_flags(), "-o", program], timeout=300)
    # Older runtimes cannot start under the address randomisation of newer kernels.
    fixed = ["setarch", "-R"] if run(["setarch", "-R", "true"]).returncode == 0 else []
    healthy = run([*fixed, program])
    if "unexpected memory mapping" in healthy.stderr:
        pytest.skip("this ThreadSanitizer needs address randomisation off, which is not allowed")
    assert (healthy.returncode, "Sanitizer" in healthy.stderr) == (0, False), healthy.stderr
    failed = run([*fixed, program], env={"TEST_FAILS": 1})
    assert (failed.returncode, "Sanitizer" in failed.stderr) == (3, False), failed.stderr
    raced = run([*fixed, program, "race"])
    assert raced.stderr.count("WARNING: ThreadSanitizer: data race") == 1, raced.stderr
    assert "raced" in raced.stderr


def test_the_version_macros_work_in_the_preprocessor_and_match_the_library(tmp_path):
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include <unhang.h>
        #if UNHANG_VERSION_NUMBER >= 100
        int main(void) {
          printf("%d.%d.%d ", UNHANG_VERSION_MAJOR, UNHANG_VERSION_MINOR, UNHANG_VERSION_PATCH);
          puts(unhang_version());
        }
        #endif""")
    run_ok([CC, tmp_path / "main.c", *link_flags(), "-o", tmp_path / "main"])
    header, library = run_ok([tmp_path / "main"]).stdout.split()
    assert header == library


def test_without_exceptions_the_first_error_says_what_to_do(tmp_path):
    (tmp_path / "main.cpp").write_text("#include <unhang.hpp>\n")
    flags = ["-std=c++17", "-fno-exceptions", "-fsyntax-only", f"-I{prefix() / 'include'}"]
    result = run([CXX, *flags, tmp_path / "main.cpp"])
    errors = [line for line in result.stderr.splitlines() if "error:" in line]
    assert result.returncode != 0
    assert "drop -fno-exceptions, or use unhang.h" in errors[0]


@pytest.mark.parametrize(
    ("words", "is_found"),
    [("COMPONENTS mpi", True), ("OPTIONAL_COMPONENTS cuda", True), ("COMPONENTS mpi cuda", False)],
)
def test_cmake_refuses_an_unknown_component(words, is_found, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(trainer NONE)
        find_package(unhang CONFIG REQUIRED {words})""")
    result = run(["cmake", "-S", tmp_path, "-B", tmp_path / "b", f"-Dunhang_ROOT={prefix()}"])
    assert (result.returncode == 0) == is_found, result.stderr
    assert ("unhang has no component 'cuda'" in result.stderr) != is_found
