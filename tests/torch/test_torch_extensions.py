"""The C++ operators, a user's own extension, and a libtorch trainer, built as the docs say."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import unhang
from python_job import free_port
from support import ROOT, run, run_ok
from unhang.torch import _ops

pytestmark = pytest.mark.timeout(600)


def build_example(name, folder):
    found = [f"-Dunhang_DIR={unhang.get_cmake_dir()}", f"-DPython_EXECUTABLE={sys.executable}"]
    flags = "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"
    run_ok(["cmake", "-S", ROOT / "examples" / name, "-B", folder, *found, flags])
    run_ok(["cmake", "--build", folder], timeout=500)
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Compiles the operators and the example extension side by side."""
    folder = tmp_path_factory.mktemp("extensions")
    env = {"TORCH_EXTENSIONS_DIR": folder, "CXXFLAGS": "-O0 -Wall -Wextra -Werror"}
    with ThreadPoolExecutor() as pool:
        example = pool.submit(build_example, "torch_extension", folder / "example")
        ops = run_ok([sys.executable, "-m", "unhang.torch", "build"], env=env, timeout=500)
    # With no compiler, whatever runs later can only be using what was just built.
    return env | {"CXX": "false"}, Path(ops.stdout.strip()), example.result() / "libsquares.so"


@pytest.mark.every_torch
def test_the_operators(built):
    env, _, extension = built
    result = run([sys.executable, Path(__file__).with_name("ops_scenarios.py"), extension], env=env)
    assert (result.returncode, result.stderr) == (7, "")


def test_the_example_extension_shares_the_registry(built):
    env, _, extension = built
    result = run_ok([sys.executable, ROOT / "examples/torch_extension/use.py", extension], env=env)
    alive, *batches = result.stdout.splitlines()
    assert "'results'" in alive and "'squares'" in alive
    assert batches == [str([n * n] * 4) for n in range(5)]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this PyTorch's stable ABI is too small")
def test_the_operators_use_only_the_stable_abi(built):
    symbols = run_ok(["nm", "--dynamic", "--undefined-only", "--demangle", built[1]]).stdout
    assert "torch_call_dispatcher" in symbols
    assert not any(space in symbols for space in ("at::", "c10::", "torch::"))


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CXX": "no-such-compiler"}, "'no-such-compiler' was not found: install g"),
        ({"CXXFLAGS": "--no-such-flag"}, "(?s)did not compile.*error.*--no-such-flag"),
        ({"TORCH_EXTENSIONS_DIR": "/dev/null/cache"}, "set TORCH_EXTENSIONS_DIR"),
    ],
)
def test_a_build_that_fails_says_why_and_leaves_nothing(tmp_path, monkeypatch, variables, message):
    for name, value in {"TORCH_EXTENSIONS_DIR": str(tmp_path), **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(unhang.Error, match=message):
        _ops.build()
    assert not list(tmp_path.glob("unhang/*"))


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    compiler = run(["c++", "-M", "-xc++", "-include", "gloo/context.h", "/dev/null"])
    if compiler.returncode != 0:
        pytest.skip("needs Gloo's headers, which PyTorch's wheels lack: install libgloo-dev")
    return build_example("torch_c10d", tmp_path_factory.mktemp("c10d")) / "trainer"


# The example's trainer in Python. As the last rank, it fails as the example does with --fail.
PYTHON_RANK = """
import torch, torch.distributed as dist, unhang.torch
dist.init_process_group("gloo")
gradients = dist.new_group()
with unhang.torch.guard() as guard:
    for step in range(20):
        guard.step()
        if (dist.get_rank(), step) == (1, 5):
            raise RuntimeError("out of memory")
        dist.all_reduce(torch.zeros(1), group=gradients)
"""


def two_ranks(*command, port=None, python_rank=None, **env):
    env |= {"WORLD_SIZE": 2, "MASTER_PORT": port or free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"MASTER_ADDR": "127.0.0.1", "UNHANG_INTERFACE": "lo"}
    commands = [
        [sys.executable, "-c", PYTHON_RANK] if r == python_rank else command for r in (0, 1)
    ]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: run(commands[rank], env=env | {"RANK": rank}), range(2)))


def test_a_libtorch_job_ends_well(trainer):
    for rank, result in enumerate(two_ranks(trainer)):
        assert (result.returncode, result.stdout) == (0, f"rank {rank}: weight 0.500\n"), result
        assert "unhang" not in result.stderr


@pytest.mark.parametrize("stale_cards", [False, True])
def test_a_libtorch_failure_is_named_on_every_rank(trainer, stale_cards):
    options = {}
    if stale_cards:
        store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
        options = {"port": store.port, "TORCHELASTIC_USE_AGENT_STORE": "True"}
        assert [result.returncode for result in two_ranks(trainer, **options)] == [0, 0]
        assert store.check(["unhang/c10d/card/0", "unhang/c10d/card/1"])
        options["TORCHELASTIC_RESTART_COUNT"] = 1
    results = two_ranks(trainer, "--fail", **options)
    assert [result.returncode for result in results] == [75, 1], results
    for result in results:
        assert "rank 1 on" in result.stderr and "out of memory" in result.stderr


@pytest.mark.parametrize("python_rank", [0, 1])
def test_a_cpp_rank_and_a_python_rank_form_one_lifeline(trainer, python_rank):
    results = two_ranks(trainer, "--fail", python_rank=python_rank, UNHANG_JOIN=60)
    assert [result.returncode for result in results] == [75, 1], results
    assert re.search(
        r"rank 0 stops: rank 1 on \S+ failed at step 6.*out of memory", results[0].stderr
    )
