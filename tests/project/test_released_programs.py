"""Programs that were built against the release run on today's library, with no rebuild.

They are the release's own test programs, compiled with its headers and linked to its library. The
release is the commit in interfaces/release.txt.
"""

import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mpi_support import find_mpi
from native_support import CC, CXX, prefix
from support import ROOT, run, run_ok

COMMIT = (ROOT / "interfaces/release.txt").read_text().strip()
RELEASE = ROOT / "build" / f"release-{COMMIT[:12]}"
SOURCES = RELEASE / "tests/native"
MPI = "openmpi"
CAUSE = r"rank 2 on \S+ failed.*: std::length_error: tensor 7 is too long"

pytestmark = pytest.mark.timeout(900)


def side_by_side(function, items, threads=4):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, items))


def build_library():
    """Under another name, so that it can share today's compiled dependencies."""
    manifest, target = RELEASE / "Cargo.toml", os.environ.get("CARGO_TARGET_DIR", ROOT / "target")
    manifest.write_text(manifest.read_text().replace("[lib]", '[lib]\nname = "released"'))
    run_ok(
        ["cargo", "build", "--locked", "--lib", "--target-dir", target], cwd=RELEASE, timeout=600
    )
    (RELEASE / "lib").mkdir()
    shutil.copy(Path(target, "debug/libreleased.so"), RELEASE / "lib/libunhang.so.0")


def lengthen_deadlines():
    """These cases must get somewhere before a deadline, and run beside others on two cores."""
    cases = SOURCES / "cpp/guard.cpp"
    cases.write_text(re.sub(r"\b([358])00ms\b", r"4 * \g<0>", cases.read_text()))


def build_programs(mpi):
    # As the release's tests do, the C++ cases are compiled as one file, which is faster.
    includes = (f'#include "{path}"\n' for path in sorted(SOURCES.glob("cpp/*.cpp")))
    (RELEASE / "cases.cpp").write_text("".join(includes))
    flags = ["-pthread", "-Iinclude", "-Ibindings/cpp"]
    build = lambda *words: run_ok([*words, *flags], cwd=RELEASE, timeout=600)
    steps = [
        lambda: build(CXX, "-std=c++17", "-c", "cases.cpp"),
        build_library,
        lambda: build(mpi, "-std=c++17", "-DOMPI_SKIP_MPICXX", "-c", SOURCES / "mpi/job.cpp"),
        lambda: build(CC, "-c", SOURCES / "harness.c"),
    ]
    side_by_side(lambda step: step(), steps, threads=2)
    library = ["lib/libunhang.so.0", "-ldl"]
    build(CC, *SOURCES.glob("c/*.c"), "harness.o", *library, "-o", "c")
    build(CXX, "cases.o", "harness.o", *library, "-o", "cpp")
    build(mpi, "job.o", *library, "-o", "job")


@pytest.fixture(scope="module")
def libraries():
    """The variable that selects each library."""
    if not shutil.which("git") or run(["git", "cat-file", "-e", COMMIT], cwd=ROOT).returncode != 0:
        pytest.skip(f"needs the repository's history, with the released commit {COMMIT[:12]}")
    if not (RELEASE / "job").exists():
        shutil.rmtree(RELEASE, ignore_errors=True)
        RELEASE.mkdir(parents=True)
        run_ok(["git", "archive", "-o", RELEASE / "source.tar", COMMIT], cwd=ROOT)
        run_ok(["tar", "xf", "source.tar"], cwd=RELEASE)
        lengthen_deadlines()
        build_programs(find_mpi(MPI).compiler)
    found = {"old": RELEASE / "lib", "new": prefix() / "lib"}
    for folder in found.values():
        assert str(folder) in run_ok(["ldd", RELEASE / "c"], env={"LD_LIBRARY_PATH": folder}).stdout
    return found


def cases(kind, files):
    text = "".join(path.read_text() for path in sorted(SOURCES.glob(files)))
    names = re.findall(rf"\b{kind}\((\w+)\)", text)
    assert names
    return names


def run_case(program, name, library, **env):
    env |= {"LD_LIBRARY_PATH": library, "UNHANG_INTERFACE": "lo"}
    return run([RELEASE / program, name], env=env)


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_the_released_cases_pass(libraries, language):
    names = cases("TEST", f"{language}/*.{language}")
    results = side_by_side(lambda name: run_case(language, name, libraries["new"]), names)
    assert {it.args[1]: it.stderr for it in results if it.returncode != 0} == {}


def test_each_way_out_of_a_guard_ends_as_it_did(libraries, tmp_path):
    """With the same status, the same hooks, and the same ranks reporting the same error."""

    def ending(name, age):
        (cards := tmp_path / f"{name}-{age}").mkdir()
        result = run_case("cpp", name, libraries[age], CARDS=cards)
        reports = re.findall(r"^unhang: (rank \d).*(corrupt shard)", result.stderr, re.MULTILINE)
        return result.returncode, result.stdout, sorted(reports)

    names = cases("SCENARIO", "cpp/guard.cpp")
    old, new = (
        dict(zip(names, side_by_side(lambda name, age=age: ending(name, age), names), strict=True))
        for age in ("old", "new")
    )
    assert new == old
    assert new["peer_fails_during_steps"][0] == 75


def launch(libraries, ages, scenario):
    """Four ranks, each on the library of its own age."""
    choose = 'shift "$OMPI_COMM_WORLD_RANK"; LD_LIBRARY_PATH=$1 exec "$0" "$SCENARIO"'
    folders = [libraries[age] for age in ages.split()]
    env = {"SCENARIO": scenario, "UNHANG_NOTICE": 30}
    result = find_mpi(MPI).run("sh", "-c", choose, RELEASE / "job", *folders, **env)
    print(result.stdout, result.stderr)
    assert "wrong-" not in result.stdout
    return result


AGES = ["new new new new", "old new new old", "new old old new"]


@pytest.mark.parametrize("ages", AGES)
def test_ranks_stop_at_one_step_and_end_well(libraries, ages):
    result = launch(libraries, ages, "preempted")
    steps = re.findall(r"stopped-at-(\d+)", result.stdout)
    assert (result.returncode, len(steps), len(set(steps))) == (0, 4, 1)


@pytest.mark.parametrize("ages", AGES)
def test_a_failure_reaches_every_rank_and_spares_a_save(libraries, ages):
    result = launch(libraries, ages, "protected")
    assert result.returncode != 0
    assert "saved 0" in result.stdout
    assert sorted(re.findall(rf"unhang: rank (\d) stops: {CAUSE}", result.stderr)) == list("013")


def test_the_released_python_tests_pass(libraries):
    files = [f"tests/python/test_{name}.py" for name in ("queue", "pool", "once")]
    run_ok(
        [sys.executable, "-m", "pytest", "-qp", "no:cacheprovider", *files],
        cwd=RELEASE,
        timeout=300,
    )
