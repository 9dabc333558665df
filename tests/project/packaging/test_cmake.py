"""Projects outside the checkout, by every way that there is to get the library."""

import re
import shutil
from pathlib import Path

import pytest

from native_support import BUILD, CC, SHARED_CARGO, STRICT, cmake, pkg_config, prefix
from support import ROOT, run, run_ok

VERSION = re.search(r'^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
C_EXAMPLE = ROOT / "examples" / "c"


def check_counts_lines(program, folder):
    (folder / "lines.txt").write_text("a line\n" * 50_000)
    assert run_ok([program, folder / "lines.txt"]).stdout == "50000 lines\n"


@pytest.mark.parametrize("way", ["find_package", "add_subdirectory", "FetchContent"])
def test_a_cpp_project_builds_and_runs(way, tmp_path):
    source = shutil.copytree(Path(__file__).with_name("consumer"), tmp_path / "my project")
    options = [f"-DWAY={way}", f"-DCHECKOUT={ROOT}", *SHARED_CARGO]
    if way == "find_package":
        options = [f"-DCMAKE_PREFIX_PATH={prefix()}"]
    built = cmake(source, tmp_path / "my build", *options)
    assert run_ok([built / "consumer"]).stdout == f"{VERSION}\n"


def test_a_c_project_builds_against_the_moved_prefix(tmp_path):
    source = shutil.copytree(C_EXAMPLE, tmp_path / "project")
    program = cmake(source, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix()}") / "count_lines"
    check_counts_lines(program, tmp_path)
    unreadable = run([program, tmp_path])
    assert unreadable.returncode == 1
    assert "Is a directory" in unreadable.stderr


def test_pkg_config_follows_the_moved_prefix(tmp_path):
    assert pkg_config("--modversion") == [VERSION]
    source, program = C_EXAMPLE / "count_lines.c", tmp_path / "count_lines"
    run_ok([CC, "-std=c99", *STRICT, source, *pkg_config("--cflags", "--libs"), "-o", program])
    check_counts_lines(program, tmp_path)


def test_the_package_files_hold_no_path_of_the_build():
    files = [*prefix().rglob("*.cmake"), *prefix().rglob("*.pc")]
    assert len(files) >= 3
    for path in files:
        assert str(ROOT) not in path.read_text()
    assert not (BUILD / "first-place").exists()


def test_a_prebuilt_library_needs_no_cargo_and_a_wheels_prefix_no_link(tmp_path):
    # As a subproject, so that SKBUILD does not bring in the Python extension.
    (tmp_path / "CMakeLists.txt").write_text(
        f'cmake_minimum_required(VERSION 3.18)\nproject(w NONE)\nadd_subdirectory("{ROOT}" u)\n'
    )
    prebuilt = f"-DUNHANG_PREBUILT_LIBRARY={prefix() / 'lib' / 'libunhang.so'}"
    cmake(tmp_path, tmp_path / "build", prebuilt, "-DSKBUILD=2", "-DUNHANG_CARGO=false")
    run_ok(["cmake", "--install", tmp_path / "build", "--prefix", tmp_path / "wheel"])
    libraries = {it.name: it.is_symlink() for it in (tmp_path / "wheel").rglob("libunhang*")}
    assert libraries == {"libunhang.so.0": False, "libunhang-run.so": False}
    flags = pkg_config("--cflags", "--libs", under=tmp_path / "wheel")
    run_ok([CC, C_EXAMPLE / "count_lines.c", *flags, "-o", tmp_path / "count_lines"])
    check_counts_lines(tmp_path / "count_lines", tmp_path)


@pytest.mark.parametrize(
    ("build_type", "profile"), [("", "release"), ("RelWithDebInfo", "release"), ("debug", "dev")]
)
def test_the_library_is_optimised_unless_the_build_is_debug(build_type, profile, tmp_path):
    options = ["-G", "Unix Makefiles", f"-DCMAKE_BUILD_TYPE={build_type}"]
    run_ok(["cmake", "-S", ROOT, "-B", tmp_path, *options])
    recipe = (tmp_path / "CMakeFiles" / "unhang_library.dir" / "build.make").read_text()
    assert f"--locked --lib --profile {profile} " in recipe
