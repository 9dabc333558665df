"""The package's face: what importing it costs, its names, and its command."""

import sys

import pytest
from flow_support import run_script

import unhang
from support import run


def test_importing_starts_nothing_and_loads_nothing_heavy():
    run_script("""
        import os, signal, sys
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        before = set(sys.modules)
        import unhang
        heavy = {"torch", "multiprocessing", "concurrent.futures", "logging", "ctypes", "typing"}
        assert not heavy & (set(sys.modules) - before)
        assert len(os.listdir("/proc/self/task")) == 1
        assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    """)


@pytest.mark.parametrize("package", [unhang, unhang.compat])
def test_every_public_name_is_there_and_no_other(package):
    for name in package.__all__:
        assert callable(getattr(package, name))
        assert name in dir(package)
    with pytest.raises(AttributeError, match="nonesuch"):
        _ = package.nonesuch


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, unhang.__version__),
        (["--library"], 0, unhang.get_library()),
        (["--help"], 0, "usage"),
        ([], 2, "a command is missing"),
        (["rnu", "train.py"], 2, "'rnu'"),
    ],
)
def test_the_command(arguments, status, text):
    result = run([sys.executable, "-m", "unhang", *arguments])
    assert result.returncode == status
    assert text in (result.stderr if status else result.stdout)
