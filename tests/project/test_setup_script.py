"""scripts/setup.sh, on a PATH that lacks the tools. Nothing is really installed."""

import shutil

import pytest

from support import ROOT, run


@pytest.fixture
def machine(tmp_path):
    """A copy of the script, and a folder that is the whole of its PATH."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts" / "setup.sh", tmp_path / "scripts")
    (tmp_path / "bin").mkdir()
    for name in ("bash", "env", "awk", "dirname", "sort", "mkdir", "touch", "ln"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def setup(machine, *names):
    return run([machine / "scripts" / "setup.sh", *names], env={"PATH": machine / "bin"})


def add_program(machine, name, body):
    (machine / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
    (machine / "bin" / name).chmod(0o755)


def test_what_is_present_is_used_in_silence(machine):
    add_program(machine, "go", "")
    result = setup(machine, "go")
    assert (result.returncode, result.stderr) == (0, "")


def test_with_no_installer_it_prints_every_command(machine):
    add_program(machine, "make", "")
    add_program(machine, "cmake", "echo cmake version 3.9.6")
    result = setup(machine, "cmake", "mpi")
    assert result.returncode == 1
    assert "sudo apt-get install cmake make\n" in result.stderr
    assert "sudo apt-get install openmpi-bin libopenmpi-dev\n" in result.stderr


def test_conda_forge_is_tried_when_debian_fails(machine):
    add_program(machine, "apt-get", "exit 100")
    add_program(machine, "micromamba", 'echo "$@"; mkdir -p "$5/bin"; ln -s /bin/sh "$5/bin/go"')
    result = setup(machine, "go")
    assert result.returncode == 0, result.stderr
    assert f"installing go-nocgo from conda-forge into {machine}/build/tools" in result.stderr
    assert "--override-channels -c conda-forge go-nocgo" in result.stderr


def test_an_unknown_name_is_refused_with_the_known_ones(machine):
    result = setup(machine, "cmkae")
    assert result.returncode == 2
    assert "'cmkae' is not one of: cmake" in result.stderr
