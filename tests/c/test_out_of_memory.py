"""A backlog that outgrows the memory gives a status, and loses nothing that it had accepted."""

import re
from pathlib import Path

import pytest

from native_support import CC, SUPPORT, link_flags
from support import run, run_ok

SOURCE = Path(__file__).with_name("out_of_memory.c")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("out_of_memory") / "program"
    harness = [f"-I{SUPPORT}", SUPPORT / "harness.c"]
    run_ok([CC, SOURCE, *harness, *link_flags(), "-pthread", "-ldl", "-o", path])
    return path


# Which allocation is the first to be refused depends on how much is spare.
@pytest.mark.parametrize("spare_kib", [1024, 1500, 2300, 4096])
@pytest.mark.parametrize("name", re.findall(r"\bTEST\((\w+)\)", SOURCE.read_text()))
def test_case(program, name, spare_kib):
    # A thread's own arena has 64 MiB reserved, which would take long to fill.
    result = run([program, name], env={"SPARE_KIB": spare_kib, "MALLOC_ARENA_MAX": 1})
    assert result.returncode == 0, result.stderr
