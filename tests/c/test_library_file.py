"""What the shared library exports and does at load, and its headers under strict compilers."""

import re
import shutil
from pathlib import Path

import pytest

from native_support import CC, CXX, STRICT, prefix
from support import run_ok


def library():
    return prefix() / "lib" / "libunhang.so.0"


def symbols(which):
    listing = run_ok(["nm", "-D", which, library()]).stdout
    return {line.split()[-1].split("@")[0] for line in listing.splitlines()}


def test_it_exports_just_what_the_header_declares():
    header = (prefix() / "include" / "unhang_cdef.h").read_text()
    declared = set(re.findall(r"\b(unhang_\w+)\(", header))
    assert "unhang_queue_new" in declared
    assert symbols("--defined-only") == declared


def test_it_cannot_make_a_named_semaphore_or_shared_memory():
    imported = symbols("--undefined-only")
    assert "pthread_create" in imported
    assert not imported & {"sem_open", "shm_open", "semget", "shmget"}


def test_soname_nodelete_and_no_engine_linked():
    dynamic = run_ok(["readelf", "-d", library()], env={"LC_ALL": "C"}).stdout
    assert "soname: [libunhang.so.0]" in dynamic
    assert "NODELETE" in dynamic
    for needed in re.findall(r"Shared library: \[(.*)\]", dynamic):
        assert re.match(r"(libc|libm|libdl|librt|libpthread|libgcc_s)\.|ld-", needed)


def test_loading_starts_no_thread_and_touches_no_signal(tmp_path):
    run_ok([CC, Path(__file__).with_name("load.c"), "-ldl", "-o", tmp_path / "load"])
    before, after, _ = run_ok([tmp_path / "load", library()]).stdout.split("--\n")
    assert "Threads:\t1\n" in before
    assert after == before


def check_syntax(compiler, *arguments):
    run_ok([compiler, *STRICT, "-fsyntax-only", f"-I{prefix() / 'include'}", *arguments])


def test_the_c_header_is_clean_as_c99_with_no_padding(tmp_path):
    (tmp_path / "user.c").write_text("#include <unhang.h>\n#include <unhang.h>\n")
    check_syntax(CC, "-std=c99", "-Wpadded", "-Wstrict-prototypes", tmp_path / "user.c")


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        (CXX, ["-std=c++17", "-Wold-style-cast", "-Wnon-virtual-dtor"]),
        (CXX, ["-std=c++20", "-fno-rtti"]),
        ("clang++", ["-std=c++17"]),
    ],
)
def test_the_cpp_headers_are_clean(compiler, flags, tmp_path):
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    (tmp_path / "user.cpp").write_text("#include <unhang.hpp>\n#include <unhang.hpp>\n")
    check_syntax(compiler, *flags, tmp_path / "user.cpp")
