"""examples/mpi_trainer, built outside the checkout, and the demo that runs it."""

import re
import shutil
import sys

import pytest

from mpi_support import ENV, find_mpi
from native_support import cmake, prefix
from support import ROOT, run, run_ok

TEXT = ROOT / "LICENSE-APACHE"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    source = shutil.copytree(ROOT / "examples" / "mpi_trainer", folder / "source")
    options = [f"-DCMAKE_PREFIX_PATH={prefix()}", "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror"]
    options.append(f"-DMPI_CXX_COMPILER={find_mpi('openmpi').compiler}")
    return cmake(source, folder / "build", *options) / "mpi_trainer"


def test_the_demo_learns_hangs_without_the_guard_and_ends_with_it(trainer):
    options = ["--trainer", trainer, "--mpirun", find_mpi("openmpi").launcher, "--cut-off", 3]
    demo = [sys.executable, ROOT / "scripts" / "demo.py", TEXT, *options]
    out = run_ok(demo, env=ENV, timeout=120).stdout
    first, last = map(float, re.search(r"loss ([\d.]+) -> ([\d.]+)", out).groups())
    assert last < 0.6 * first
    assert re.search(r"without the guard +still hanging .* the error was lost", out)
    assert re.search(r"with the guard +status 1, .* 4 of 4 ranks named the cause", out)


def test_a_one_byte_text_trains_and_is_saved(trainer, tmp_path):
    (tmp_path / "tiny.txt").write_bytes(b"\xff")
    flags = ["--steps=3", "--checkpoint", tmp_path / "weights"]
    result = find_mpi("openmpi").run(trainer, tmp_path / "tiny.txt", *flags)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("step 3: loss 0.000") == 1
    assert (tmp_path / "weights").stat().st_size > 0


def test_four_ranks_give_one_line_for_a_missing_file(trainer, tmp_path):
    result = find_mpi("openmpi").run(trainer, tmp_path / "missing.txt")
    assert result.returncode == 2
    assert re.findall("mpi_trainer: .*", result.stderr) == [
        f"mpi_trainer: cannot read '{tmp_path}/missing.txt': No such file or directory"
    ]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["empty.txt"], "'empty.txt' is empty"),
        (["."], "Is a directory"),
        ([TEXT, "--steps", "ten"], "--steps is 'ten'"),
        ([TEXT, "--oom-rank", "1"], "from 0 to 0"),
    ],
)
def test_bad_input_is_one_clear_line(trainer, tmp_path, arguments, complaint):
    (tmp_path / "empty.txt").touch()
    result = run([trainer, *arguments], env=ENV, cwd=tmp_path)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert complaint in line
