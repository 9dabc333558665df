"""The table of what unhang changes in other packages, against stand-ins for those packages."""

import sys

import pytest

from python_job import UNHANG_RUN, run_alone
from support import run_ok
from unhang._patches import table

SAVE = "def save(obj, f): return 'saved'"
THREAD = "torch/distributed/checkpoint/_async_thread_executor.py"


def run_beside(folder, version, files, source):
    for name, text in {"torch/__init__.py": f"__version__ = {version!r}", **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return run_alone(folder, source, command=UNHANG_RUN, PYTHONWARNINGS="error")


@pytest.mark.parametrize(
    ("module", "problem"),
    [
        (SAVE, None),
        ("", "is missing"),
        (None, "is missing"),
        ("def save(path, obj): return 'saved'", "has other parameters (path, obj)"),
    ],
    ids=["fits", "no function", "no module", "changed"],
)
def test_a_target_that_is_missing_or_changed_costs_one_warning(tmp_path, module, problem):
    source = """
        import torch
        if os.path.exists("torch/serialization.py"):
            from torch import serialization
            save = getattr(serialization, "save", None)
            print(save and save(1, "x"), hasattr(save, "__wrapped__"))
    """
    files = {} if module is None else {"torch/serialization.py": module}
    ended = run_beside(tmp_path, "3.1.0+cpu", files, source)
    assert ended.status == 0
    if module:
        assert ended.out == f"saved {problem is None}\n"
    warning = (
        f"unhang: torch.serialization.save {problem} in torch 3.1.0+cpu, so a failure on another "
        f"rank can cut this save short. unhang is tested with torch {table.TESTED['torch']}.\n"
    )
    assert ended.err == (warning if problem else "")


@pytest.mark.parametrize(("version", "warns"), [("2.6.0", False), ("2.10.0", True)])
def test_a_release_that_is_known_to_lack_a_target_is_not_warned_of(tmp_path, version, warns):
    files = {"torch/serialization.py": SAVE, THREAD: ""}
    source = "import torch.distributed.checkpoint._async_thread_executor"
    ended = run_beside(tmp_path, version, files, source)
    assert ended.status == 0
    assert ended.err.count("_async_thread_executor.ThreadPoolExecutor is missing") == warns


def test_pythons_own_targets_are_as_the_table_says(tmp_path):
    source = """
        import importlib
        from unhang._patches import apply, table
        for patch in table.rows():
            if patch.package == "python" and apply.is_expected(patch):
                importlib.import_module(patch.module)
                print(patch.target, apply.problem_with(patch))
    """
    ended = run_alone(tmp_path, source, command=UNHANG_RUN)
    assert (ended.status, ended.err) == (0, "")
    assert "subprocess:Popen.__init__ None" in ended.out
    assert all(line.endswith(" None") for line in ended.out.splitlines()), ended.out


def test_the_doctor_prints_the_table(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    report = run_ok([sys.executable, "-m", "unhang", "doctor"], cwd=tmp_path).stdout
    for patch in table.rows():
        entry = report.partition(f"changes    {patch.target.replace(':', '.')} ")[2].split("\n")
        assert table.TESTED[patch.package] in entry[0]
        assert patch.reason in entry[1]
        assert patch.lost in entry[2]
