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
        assert os.execve in os.supports_fd
        class Holder:
            leave = os._exit
        assert Holder().leave is os._exit
        for bad in (
            lambda: os._exit(),
            lambda: os._exit(0.0),
            lambda: os.execv(None, ["a"]),
            lambda: os.execv("/bin/true", []),
            lambda: subprocess.Popen(),
            lambda: subprocess.Popen(["true"], env=5),
        ):
            try:
                bad()
            except Exception as error:
                print(repr(error))
        assert "unhang" not in sys.modules or sys.modules["unhang"].current_guard()

        subprocess.run(["true"], env=os.environb, check=True)
        subprocess.run([b"true"], env={}, check=True)
        subprocess.run(args=iter(["true"]), check=True)
        for question in ("./mpirun --version", "./torchrun --help", "ls ./mpirun"):
            subprocess.run(question.split(), check=True)
            subprocess.run(question, shell=True, check=True)
        command = [sys.executable, "-m", "keyword"]
        assert subprocess.run(command, env={**os.environ, "RANK": "0"}).args is command

        sys.argv.clear()
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        subprocess.run(["echo", "relative"])
        subprocess.run([sys.executable, "-m", "token"], check=True)
    """
    for launcher in ("mpirun", "torchrun"):
        (tmp_path / launcher).symlink_to("/bin/echo")
    plain, guarded = (run_alone(tmp_path, source, command=how) for how in ((), UNHANG_RUN))
    assert (plain.status, plain.err) == (0, "")
    assert guarded == plain


@pytest.mark.parametrize(
    "command", ["['./mpirun', '-n', '2', 'python', 'a.py']", "'./mpirun -n 2 a.py', shell=True"]
)
def test_a_launcher_with_something_to_launch_is_warned_of(tmp_path, command):
    (tmp_path / "mpirun").symlink_to("/bin/true")
    ended = run_alone(tmp_path, f"import subprocess; subprocess.run({command})", command=UNHANG_RUN)
    assert ended.err.startswith("unhang: cannot guard the ranks that this script starts")


@pytest.mark.parametrize("flag", ["--local-rank=1", "--local_rank=1"])
@pytest.mark.parametrize("words", [["app.py"], ["-m", "app"], ["--", "app.py"]])
def test_a_local_rank_before_run_goes_to_the_script(tmp_path, flag, words):
    (tmp_path / "app.py").write_text("import sys; print(*sys.argv[1:])")
    ended = run([*UNHANG_RUN[:-1], flag, "run", *words, "--lr"], cwd=tmp_path)
    assert (ended.returncode, ended.stdout) == (0, f"{flag} --lr\n")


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
