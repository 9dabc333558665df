"""Tests the files that scripts/dist.sh has just built, each outside the checkout."""

import os
import re
import zipfile
from pathlib import Path

import pytest
from installing import BUILD_TIMEOUT, use_a_wheel, use_from_cmake, use_sources

from support import run_ok

DIST = os.environ.get("TEST_DIST")
SYSROOT = os.environ.get("TEST_SYSROOT")
FREE_THREADED = os.environ.get("TEST_FREE_THREADED")

pytestmark = [
    pytest.mark.skipif(not DIST, reason="`make dist` runs this, on what it builds"),
    pytest.mark.timeout(BUILD_TIMEOUT),
]


def built(pattern):
    (path,) = (path for path in Path(DIST).iterdir() if re.fullmatch(pattern, path.name))
    return path


def test_the_wheel(tmp_path):
    use_a_wheel(built(r".*-cp310-abi3-manylinux.*\.whl"), tmp_path)


@pytest.mark.skipif(not FREE_THREADED, reason="there is no Python 3.14t to build it with")
def test_the_free_threaded_wheel(tmp_path):
    use_a_wheel(built(r".*-cp314-cp314t-manylinux.*\.whl"), tmp_path, FREE_THREADED)


def test_the_sdist(tmp_path):
    use_sources(built(r"unhang-[^-]*\.tar\.gz"), tmp_path)


def test_the_prefix(tmp_path):
    run_ok(["tar", "--extract", "--file", built(r".*-linux-.*\.tar\.gz")], cwd=tmp_path)
    (prefix,) = tmp_path.iterdir()
    use_from_cmake(f"CMAKE_PREFIX_PATH={prefix}", tmp_path)
    assert str(prefix / "lib") in run_ok([prefix / "bin" / "unhang", "doctor"]).stdout


@pytest.mark.skipif(not SYSROOT, reason="there is no sysroot with an older glibc")
def test_the_wheel_needs_nothing_that_the_sysroots_glibc_lacks(tmp_path):
    with zipfile.ZipFile(built(r".*-abi3-.*\.whl")) as wheel:
        wheel.extractall(tmp_path)
    libraries = Path(SYSROOT, "lib64")
    (loader,) = libraries.glob("ld-linux*")
    # libgcc_s is the compiler's, so the sysroot has none, and this machine's needs its own glibc.
    unwinder = run_ok(["cc", "-print-file-name=libgcc_s.so.1"]).stdout.strip()
    search = f"{libraries}:{Path(unwinder).parent}"
    trace = {"LD_TRACE_LOADED_OBJECTS": 1, "LD_BIND_NOW": 1, "LD_WARN": 1}
    extension = tmp_path / "unhang" / "_native.abi3.so"
    result = run_ok([loader, "--library-path", search, extension], env=trace)
    assert str(libraries / "libc.so.6") in result.stdout
    assert str(tmp_path / "unhang" / "lib" / "libunhang.so.0") in result.stdout
    lines = (result.stdout + result.stderr).splitlines()
    complaints = [line for line in lines if "not found" in line or "undefined symbol" in line]
    assert [
        line for line in complaints if not re.search(r"symbol: _?Py|libgcc_s\S*\)$", line)
    ] == []
