"""Installs unhang into a fresh environment, and uses it there as a user would."""

import os
import sys
from pathlib import Path

from support import ROOT, run_ok

BUILD_TIMEOUT = 900

USE_THE_PACKAGE = """
import ctypes, importlib.metadata, pathlib, sys, sysconfig
import unhang
assert not {"torch", "multiprocessing"} & set(sys.modules)
package = pathlib.Path(unhang.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert unhang.__version__ == importlib.metadata.version("unhang")
assert not [each for each in importlib.metadata.requires("unhang") or [] if "extra" not in each]
library = pathlib.Path(unhang.get_library())
assert sorted(package.rglob("libunhang*")) == [library.with_name("libunhang-run.so"), library]
is_free_threaded = "t" in sys.abiflags
extension = "_native" + (sysconfig.get_config_var("EXT_SUFFIX") if is_free_threaded else ".abi3.so")
for path in ["py.typed", "_native.pyi", extension, "include/unhang.hpp"]:
    assert (package / path).is_file(), path
for name in unhang.__all__: getattr(unhang, name)
for name in unhang.compat.__all__: getattr(unhang.compat, name)
assert not {"torch", "multiprocessing"} & set(sys.modules)
with unhang.Pool(2) as pool:
    assert list(pool.map(abs, unhang.prefetch([-1, -2]))) == [1, 2]
assert ctypes.CDLL("libunhang.so.0")._handle == ctypes.CDLL(unhang.get_library())._handle
assert not (is_free_threaded and sys._is_gil_enabled())
"""

C_PROGRAM = """
#include <unhang.h>
int main(void) {
  unhang_producer* producer;
  unhang_consumer* consumer;
  void* item = 0;
  unhang_queue_new(0, &producer, &consumer);
  unhang_producer_put(producer, &item, 0);
  unhang_producer_free(producer);
  unhang_consumer_get(consumer, &item, 0);
  unhang_consumer_free(consumer);
  return item != &item;
}
"""

C_PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(user C)
find_package(unhang REQUIRED)
add_executable(user user.c)
target_link_libraries(user PRIVATE unhang::unhang)
"""

OUTSIDE = {"PYTHONPATH": "", "LD_LIBRARY_PATH": ""}
# One folder for all these builds, so that dependencies are compiled once.
CARGO_FOLDER = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target") / "packaging"


def for_a_build():
    """The environment for an unoptimised build: these tests are of the packaging."""
    # cargo goes by timestamps, so it would take an earlier build for one of these sources.
    run_ok(["cargo", "clean", "--package", "unhang", "--target-dir", CARGO_FOLDER], cwd=ROOT)
    return OUTSIDE | {
        "CARGO_TARGET_DIR": CARGO_FOLDER,
        "CARGO_INCREMENTAL": 0,
        "CARGO_PROFILE_DEV_DEBUG": 0,
        "SKBUILD_CMAKE_BUILD_TYPE": "Debug",
    }


def install(requirement, folder, env, python=sys.executable):
    """Returns the new environment's bin folder."""
    run_ok([python, "-m", "venv", "--without-pip", folder / "venv"])
    programs = folder / "venv" / "bin"
    pip = [python, "-m", "pip", "--python", programs / "python"]
    command = [*pip, "install", "--no-compile", "--no-cache-dir", requirement]
    run_ok(command, env=env, cwd=folder, timeout=BUILD_TIMEOUT)
    return programs


def use_from_python(programs, folder):
    run_ok([programs / "python", "-c", USE_THE_PACKAGE], env=OUTSIDE, cwd=folder)
    doctor = run_ok([programs / "unhang", "doctor"], env=OUTSIDE, cwd=folder)
    assert str(programs.parent) in doctor.stdout


def use_from_cmake(definition, folder):
    (folder / "user.c").write_text(C_PROGRAM)
    (folder / "CMakeLists.txt").write_text(C_PROJECT)
    run_ok(["cmake", "-S", folder, "-B", folder / "build", f"-D{definition}"])
    run_ok(["cmake", "--build", folder / "build"])
    run_ok([folder / "build" / "user"], env=OUTSIDE)


def use_a_wheel(wheel, folder, python=sys.executable):
    programs = install(wheel, folder, OUTSIDE | {"PIP_NO_INDEX": 1}, python)
    use_from_python(programs, folder)
    found = run_ok([programs / "unhang", "--cmake-dir"], env=OUTSIDE)
    use_from_cmake(f"unhang_DIR={found.stdout.strip()}", folder)


def use_sources(requirement, folder):
    use_from_python(install(requirement, folder, for_a_build()), folder)
