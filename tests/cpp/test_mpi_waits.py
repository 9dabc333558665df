"""The findings from real MPI jobs that bindings/mpi records. The jobs are in mpi_waits.cpp."""

import functools
import json
import re
import subprocess
from pathlib import Path

import pytest

from mpi_support import BANNERS, ENV, find_mpi
from native_support import BUILD, STRICT, cmake, prefix
from support import ROOT, clean_env, kill_tree, run_ok, wait_until

# The first test of each MPI also builds the crate and the program.
pytestmark = pytest.mark.timeout(600)

HERE = Path(__file__).parent
CYCLE = r"Deadlock \[ranks 0-3\] the waits form a cycle: "

FINDINGS = {
    "chain": r"open Absent \[rank 3\] .* in all_reduce 1 for rank 3; 2 more ranks wait",
    "order": rf"proven {CYCLE}.*rank 1 waits in all_reduce 1 of group [0-9a-f]{{16}}.*",
    "operation": r"proven Mismatch \[rank 2\] collective 2 of group world differs: rank 2 called "
    r"barrier; ranks 0-1, 3 called all_reduce \(4 bytes, int32\)",
    "root": r"proven Mismatch \[rank 1\] .*rank 1 called broadcast \(root 2, .*\(root 1, .*",
    "finalize": r"proven Mismatch \[rank 3\] .* rank 3 called finalize; .*",
    "ring": rf"proven {CYCLE}rank 0 waits in receive from rank 3 of group world; .*",
    "any_source": r"open Deadlock .*\(not proven: a receive takes any source\)",
    "sends": rf"open {CYCLE}rank 0 waits in send to rank 1.*\(not proven: a send is pending\)",
    "thread": rf"open {CYCLE}.*\(not proven: another thread uses the engine\)",
    "listener": rf"open {CYCLE}.*\(not proven: another thread uses the engine\)",
    "dispatcher": rf"open {CYCLE}.*\(not proven: another thread uses the engine\)",
    "persistent": rf"open {CYCLE}.*\(not proven: sends are not counted\)",
    "unlisted": r"open Absent \[rank 1\] rank 0 waits in receive from rank 1; 2 more ranks wait",
}


@functools.cache
def witness():
    """It stands in for libunhang.so."""
    built = run_ok(["cargo", "build", "--locked", "--message-format=json"], cwd=ROOT, timeout=600)
    files = [f for line in built.stdout.splitlines() for f in json.loads(line).get("filenames", [])]
    crates = {Path(f).name[3:-5].split("-")[0]: Path(f) for f in files if f.endswith(".rlib")}
    output = BUILD / "libmpi_witness.so"
    BUILD.mkdir(parents=True, exist_ok=True)
    flags = ["--edition=2024", "--crate-type=cdylib", "-L", crates["postcard"].parent]
    flags += [f"--extern={name}={crates[name]}" for name in ("unhang", "postcard")]
    run_ok(["rustc", *flags, HERE / "mpi_witness.rs", "-o", output], cwd=ROOT, timeout=300)
    return output


@functools.cache
def program(mpi):
    output = BUILD / f"mpi_waits-{mpi}"
    flags = ["-std=c++17", "-DOMPI_SKIP_MPICXX", "-DMPICH_SKIP_MPICXX", "-pthread", *STRICT]
    flags += [f"-I{ROOT / 'include'}", f"-I{ROOT / 'bindings/cpp'}"]
    sources = [HERE / "mpi_waits.cpp", ROOT / "bindings/mpi/unhang_mpi.c", witness()]
    run_ok([find_mpi(mpi).compiler, *flags, *sources, "-o", output], timeout=300)
    return output


@pytest.mark.parametrize("scenario", FINDINGS)
@pytest.mark.parametrize("mpi", BANNERS)
def test_a_hang_has_its_finding(mpi, scenario, tmp_path):
    log, expected = tmp_path / "log", FINDINGS[scenario]
    words = find_mpi(mpi).command(program(mpi), scenario)
    with log.open("w") as output:
        env = clean_env(**ENV, TEST_FOLDER=tmp_path)
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        launcher = subprocess.Popen(words, env=env, **streams)
    try:
        wait_until(lambda: re.search(f"(?m)^{expected}$", log.read_text()), expected, 60)
    finally:
        kill_tree(launcher)
        print(log.read_text())
    assert "wrong-" not in log.read_text()
    assert expected.startswith("proven") or not re.search("(?m)^proven", log.read_text())


@pytest.mark.parametrize("mpi", BANNERS)
def test_a_healthy_job_ends_well_with_no_mismatch(mpi, tmp_path):
    result = find_mpi(mpi).run(program(mpi), "healthy", TEST_FOLDER=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not re.search("(?m)^proven|Mismatch|wrong-", result.stdout)


@pytest.mark.parametrize(("language", "suffix"), [("C", "c"), ("CXX", "cpp")])
def test_the_cmake_target_puts_the_wrappers_in_the_program(language, suffix, tmp_path):
    compiler = find_mpi("mpich").compiler
    compiler = compiler.replace("mpicxx", "mpicc") if language == "C" else compiler
    (tmp_path / f"main.{suffix}").write_text("int main(void) { return 0; }\n")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(trainer {language})
        find_package(unhang CONFIG REQUIRED)
        add_executable(trainer main.{suffix})
        target_link_libraries(trainer unhang::mpi)
    """)
    options = [f"-DCMAKE_{language}_COMPILER={compiler}", f"-DCMAKE_PREFIX_PATH={prefix()}"]
    options.append(f"-DCMAKE_{language}_FLAGS={' '.join(STRICT)}")
    folder = cmake(tmp_path, tmp_path / "build", *options)
    assert " T MPI_Allreduce\n" in run_ok(["nm", folder / "trainer"]).stdout
