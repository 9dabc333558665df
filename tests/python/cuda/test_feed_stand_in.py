"""Runs the feed against the stand-in driver, which completes copies late and injects errors."""

import ctypes.util
import importlib.util
import os
import sys
from pathlib import Path

import pytest
from feed_scenarios import SCENARIOS

import stand_in
from support import run, run_ok, run_python

PLAY = [sys.executable, "-X", "faulthandler", "-m", "feed_scenarios"]
HERE = Path(__file__).parent
ORDERINGS = [
    "consumer_waits_for_the_copy",
    "copy_waits_for_every_consumer_stream",
    "worker_waits_for_the_copy",
]
WARNINGS = {
    "a_cycle_through_the_failure_is_collected": "nobody collected the error",
    "holding_every_slot_is_explained": 'feed "greedy" can give no batch',
    "only_a_failure_that_nobody_got_is_printed": 'feed "unread" failed, and nobody collected',
}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(name, driver):
    if name.endswith("_fills_and_reads") and not importlib.util.find_spec(name.split("_")[0]):
        pytest.skip(f"{name.split('_')[0]} is not installed")
    result = run_ok([*PLAY, name], env=driver, cwd=HERE)
    warnings = [line for line in result.stderr.splitlines() if line.startswith("unhang:")]
    assert [WARNINGS.get(name, "nothing") in line for line in warnings] == [True] * (
        name in WARNINGS
    )


@pytest.mark.parametrize("name", ORDERINGS)
def test_each_ordering_scenario_fails_without_its_wait(name, driver):
    result = run([*PLAY, name, "sabotage"], env=driver, cwd=HERE)
    assert result.returncode != 0 and "AssertionError: wrong bytes" in result.stderr


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "del feed, slot, batch, capsule",
        "del feed, slot, batch, capsule; time.sleep(0.001); ctypes.CDLL(None).exit(0)",
        "stand_in.stall(0); ctypes.pythonapi.Py_IncRef(ctypes.py_object(capsule))",
    ],
)
def test_exit_is_quiet(ending, driver):
    source = f"""
        import ctypes, time, stand_in, unhang.cuda
        feed = unhang.cuda.Feed(0, 100)
        slot, batch = feed.acquire(), feed.acquire().send()
        capsule = batch.__dlpack__()
        {ending}
    """
    result = run_python(source, env=driver)
    assert (result.returncode, result.stderr) == (0, "")


def test_exit_does_not_wait_for_a_kernel_that_never_ends(driver):
    source = """
        import stand_in, unhang.cuda
        feed = unhang.cuda.Feed(0, 100)
        stand_in.stall(0)
    """
    assert run_python(source, env=driver).returncode == 0


def test_the_toolkits_stub_does_not_hide_the_driver(driver, tmp_path):
    # Like the stubs directory, this one has libcuda.so and no libcuda.so.1.
    compiler = os.environ.get("CC", "cc")
    run_ok([compiler, "-shared", "-xc", os.devnull, "-o", tmp_path / "libcuda.so"])
    env = driver | {"LD_LIBRARY_PATH": f"{tmp_path}{os.pathsep}{driver['LD_LIBRARY_PATH']}"}
    result = run_python("import unhang.cuda; unhang.cuda.Feed(0, 100)", env=env)
    assert (result.returncode, result.stderr) == (0, "")


def unavailable(env):
    source = """
        import unhang.cuda
        assert not unhang.cuda.is_available() and unhang.cuda.device_count() == 0
        try:
            unhang.cuda.Feed(0, 100)
        except unhang.Unavailable as error:
            print(error)
        assert not unhang.census()
    """
    result = run_python(source, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_no_driver():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a CUDA driver")
    assert "no CUDA driver was found" in unavailable({})


def test_old_driver(tmp_path):
    assert "lacks cuThreadExchange" in unavailable(stand_in.build(tmp_path, "-DOLD_DRIVER"))


@pytest.mark.parametrize("error", ["NO_DEVICE", "STUB_LIBRARY"])
def test_driver_that_does_not_start(error, driver):
    env = driver | {"STAND_IN_INIT_ERROR": getattr(stand_in, error)}
    assert f"CUDA_ERROR_{error}" in unavailable(env)


def test_importing_loads_no_driver(driver):
    source = "import unhang.cuda; assert 'libcuda' not in open('/proc/self/maps').read()"
    assert run_python(source, env=driver).returncode == 0
