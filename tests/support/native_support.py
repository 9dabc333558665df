"""Builds the library and the test programs once, and finds and runs their cases."""

import functools
import os
import re
import shutil
from pathlib import Path

from support import EMULATOR, ROOT, run, run_ok

SUPPORT = Path(__file__).parent
BUILD = ROOT / "build" / "native"
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
# GCC's unique symbols would keep a library from ever being unloaded.
HIDDEN_LIBRARY = ["-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"]
CC, CXX = os.environ.get("CC", "cc"), os.environ.get("CXX", "c++")

# One cargo folder for every build, so that the crate is compiled once.
SHARED_CARGO = [
    "-DCMAKE_BUILD_TYPE=Debug",
    f"-DUNHANG_CARGO_TARGET_DIR={os.environ.get('CARGO_TARGET_DIR') or ROOT / 'target'}",
]


def cmake(source, folder, *options):
    run_ok(["cmake", "-S", source, "-B", folder, *options], timeout=120)
    run_ok(["cmake", "--build", folder, "--parallel", "2"], timeout=600)
    return folder


@functools.cache
def prefix():
    """An installed prefix that has been moved, with nothing left where it was installed."""
    first, moved = BUILD / "first-place", BUILD / "prefix"
    cmake(ROOT, BUILD / "library", *SHARED_CARGO)
    shutil.rmtree(moved, ignore_errors=True)
    run_ok(["cmake", "--install", BUILD / "library", "--prefix", first])
    return first.rename(moved)


def pkg_config(*questions, under=None):
    env = {"PKG_CONFIG_PATH": (under or prefix()) / "lib" / "pkgconfig"}
    return run_ok(["pkg-config", *questions, "unhang"], env=env).stdout.split()


def link_flags():
    library = prefix() / "lib"
    return [f"-I{prefix() / 'include'}", f"-L{library}", f"-Wl,-rpath,{library}", "-lunhang"]


@functools.cache
def programs():
    return cmake(SUPPORT, BUILD / "cases", f"-DCMAKE_PREFIX_PATH={prefix()}")


def cases_in(language):
    sources = sorted((ROOT / "tests" / language / "cases").glob(f"*.{language}"))
    return [name for path in sources for name in re.findall(r"\bTEST\((\w+)\)", path.read_text())]


def run_case(language, name, *, timeout=30, **env):
    """A sanitizer's finding fails the case, whatever status the case is meant to end with."""
    env = {"UNHANG_INTERFACE": "lo", "ASAN_OPTIONS": "detect_leaks=1"} | env
    folder = Path(os.environ["TEST_PROGRAMS"]) if EMULATOR else programs()
    result = run([*EMULATOR, folder / f"{language}_tests", name], timeout=timeout, env=env)
    assert not re.search(r"ERROR: \w+Sanitizer|runtime error:|check failed", result.stderr), (
        result.stderr
    )
    return result
