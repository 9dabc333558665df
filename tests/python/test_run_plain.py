"""`unhang run` on scripts with no torch: whatever they can see is as under plain Python."""

import py_compile
import sys
import zipapp

import pytest

from python_job import FOLLOWED, UNHANG_RUN, Job, run_alone
from support import run

LOOK_ROUND = """
import atexit, pickle, sys, threading, time
import __main__, sibling
class Config:
    pass
def look():
    names = {name: repr(value).split(" at 0x")[0] for name, value in globals().items()}
    print(sorted(names.items()), sys.argv, sys.path, vars(__main__) is globals())
    print(pickle.loads(pickle.dumps(Config())).__class__ is Config, "torch" in sys.modules)
atexit.register(look)
if "return" not in sys.argv:
    sys.exit(5 if "fail" in sys.argv else 0)
"""


@pytest.mark.parametrize(
    "words",
    [
        ["app/__main__.py", "-m", "--help", "two words", "", "--"],
        ["./link.py", "fail"],
        ["./link.py", "return"],
        ["app/compiled.pyc"],
        ["-m", "app", "-x"],
        ["-mapp.module"],
        ["app", "a"],
        ["app.pyz"],
    ],
)
def test_main_argv_path_and_status_are_pythons(tmp_path, words):
    (tmp_path / "app").mkdir()
    for name in ("app/__main__.py", "app/module.py"):
        (tmp_path / name).write_text(LOOK_ROUND)
    for name in ("app/sibling.py", "sibling.py"):
        (tmp_path / name).touch()
    (tmp_path / "link.py").symlink_to("app/module.py")
    py_compile.compile(tmp_path / "app/module.py", tmp_path / "app/compiled.pyc")
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")

    plain, guarded = (run([*how, *words], cwd=tmp_path) for how in ([sys.executable], UNHANG_RUN))
    assert plain.stdout.endswith("True\nTrue False\n"), plain.stderr
    assert (guarded.returncode, guarded.stdout) == (plain.returncode, plain.stdout)
    assert (guarded.stderr == "") == (plain.returncode == 0)


@pytest.mark.parametrize("source", ["def f():\n  raise OSError('x')\nf()", "def broken(:"])
def test_the_traceback_is_pythons(tmp_path, source):
    plain, guarded = (run_alone(tmp_path, source, command=how) for how in ((), UNHANG_RUN))
    assert guarded.status == plain.status == 1
    first_line, _, traceback = guarded.err.partition("\n")
    assert first_line.startswith("unhang: rank 0 ")
    assert traceback == plain.err


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ([], "a script is missing"),
        (["-m"], "-m needs the name of a module"),
        (["--nproc", "2"], "unknown option '--nproc'"),
        (["trian.py"], "trian.py': No such file or directory. Give the path"),
    ],
)
def test_a_bad_command_line_says_what_to_do(tmp_path, words, says):
    ended = run([*UNHANG_RUN, *words], cwd=tmp_path)
    assert ended.returncode == 2
    assert says in ended.stderr
    assert "Traceback" not in ended.stderr


def test_a_bad_variable_is_named_before_the_script_starts(tmp_path):
    ended = run_alone(tmp_path, "print('ran')", command=UNHANG_RUN, UNHANG_GRACE="soon")
    assert ended[:2] == (2, "")
    assert "UNHANG_GRACE" in ended.err


def test_a_rank_with_no_group_is_not_warned(tmp_path):
    assert run_alone(tmp_path, "", command=UNHANG_RUN, RANK=1, WORLD_SIZE=2) == (0, "", "")


def test_the_guard_ends_after_threads_and_atexit_handlers(tmp_path):
    source = """
        import atexit, unhang
        look = lambda: print(unhang.current_guard() is not None)
        atexit.register(look)
        threading.Thread(target=lambda: (threading.main_thread().join(), look())).start()
    """
    assert run_alone(tmp_path, source, command=UNHANG_RUN) == (0, "True\nTrue\n", "")


@pytest.mark.parametrize(
    ("leaving", "status"),
    [("os._exit(0)", 0), ("os.execvp('true', ['true'])", 0), ("os._exit(4)", FOLLOWED)],
)
def test_a_rank_that_leaves_abruptly_but_well_is_not_lost(tmp_path, leaving, status):
    source = f"""
        import unhang
        unhang.current_guard().wait_for_ranks(60)
        meet("ready")
        if RANK == 1:
            {leaving}
        while not unhang._native.guard_rank_finished(1):
            time.sleep(0.005)
    """
    with Job(tmp_path, source) as job:
        job.start_ranks(2, *UNHANG_RUN, UNHANG_RENDEZVOUS=tmp_path / "cards", UNHANG_GRACE=0)
        assert job.wait()[0].status == status


def test_ranks_in_subprocesses_are_guarded_or_warned_of(tmp_path):
    source = """
        import multiprocessing, subprocess, unhang
        def look():
            print(unhang.current_guard() is not None, flush=True)
        if "child" in sys.argv:
            look()
        elif __name__ == "__main__":
            subprocess.run([sys.executable, "-u", __file__, "child"])
            subprocess.run(["true"])
            assert open("0.err").read() == ""
            subprocess.run(["true"], env={"RANK": "1", "PATH": os.environ["PATH"]})
            for method in ("fork", "spawn", "forkserver"):
                worker = multiprocessing.get_context(method).Process(target=look)
                worker.start(), worker.join()
                assert worker.exitcode == 0
    """
    ended = run_alone(tmp_path, source, command=UNHANG_RUN, PYTHONWARNINGS="ignore")
    assert ended[:2] == (0, "True\nFalse\nFalse\nFalse\n")
    assert ended.err.startswith("unhang: cannot guard the ranks that this script starts")


def test_what_is_wrapped_works_as_before(tmp_path):
    source = """
        import pickle, subprocess
        assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        assert sys.excepthook is sys.__excepthook__
        sys.argv.clear()
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        subprocess.run(["echo", "relative"])
        subprocess.run([sys.executable, "-m", "token"], check=True)
    """
    assert run_alone(tmp_path, source, command=UNHANG_RUN) == (0, "relative\n", "")


def test_a_rank_that_runs_its_script_as_a_helper_keeps_its_place(tmp_path):
    source = """
        import subprocess, unhang
        if "helper" in sys.argv:
            sys.exit(3 if unhang.current_guard() is None else 4)
        unhang.current_guard().wait_for_ranks(60)
        print(subprocess.run([sys.executable, __file__, "helper"]).returncode)
        meet("done")
    """
    with Job(tmp_path, source) as job:
        job.start_ranks(2, *UNHANG_RUN, UNHANG_RENDEZVOUS=tmp_path / "cards")
        assert job.wait() == [(0, "3\n", "")] * 2
