"""The feed's C++ wrappers and example, on the stand-in driver and on a real GPU."""

from pathlib import Path

import pytest

import stand_in
import unhang.cuda
from cpp_program import build_cpp
from support import ROOT, run_ok


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("driver"))


def test_cpp_wrappers(tmp_path, driver):
    program = build_cpp(Path(__file__).with_name("feed_wrappers.cpp"), tmp_path)
    assert run_ok([program], env=driver).stdout == "passed\n"


def test_cpp_example(tmp_path, driver):
    program = build_cpp(ROOT / "examples/cuda_feed/main.cpp", tmp_path)
    assert run_ok([program], env=driver).stdout == "100 batches arrived whole and in order\n"
    no_gpu = driver | {"STAND_IN_INIT_ERROR": stand_in.NO_DEVICE}
    assert "no GPU" in run_ok([program], env=no_gpu).stdout


@pytest.mark.gpu
def test_cpp_example_on_a_gpu(tmp_path):
    if not unhang.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and its driver")
    program = build_cpp(ROOT / "examples/cuda_feed/main.cpp", tmp_path)
    assert run_ok([program]).stdout == "100 batches arrived whole and in order\n"
