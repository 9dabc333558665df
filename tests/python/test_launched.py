"""`unhang.install`, `unhang.guarded` and UNHANG_AUTO, on ranks that a launcher starts.

The engine is a stand-in for `jax.distributed`, with files for its store.
"""

import re
import sys

import pytest

import unhang
from python_job import FOLLOWED, UNHANG_RUN, Job, run_alone
from support import run_python

ENGINE = """\
import os
class Client:
    def key_value_set(self, key, value, allow_overwrite):
        with open(f"card.new{os.getpid()}", "w") as file:
            file.write(value)
        os.rename(file.name, key.replace("/", "."))
    def key_value_try_get(self, key):
        if not os.path.exists(name := key.replace("/", ".")):
            raise RuntimeError("NOT_FOUND")
        with open(name) as file:
            return file.read()
class State:
    client = None
    def initialize(self, rank):
        self.process_id, self.num_processes, self.client = rank, 2, Client()
    def shutdown(self):
        self.client = None
global_state = State()
"""

TRAIN = """
    from jax._src.distributed import global_state
    def train(rank):
        if global_state.client is None:
            global_state.initialize(rank)
        mark(f"guarded{rank}", sys.modules["unhang"].current_guard() is not None)
        wait_for("guarded0", "guarded1")
        if os.environ.get("FAILS"):
            wait_for("never" if rank == 0 else "guarded0")
            raise ValueError("bad batch")
"""

DAEMONS = """
    import multiprocessing
    if __name__ == "__main__":
        context = multiprocessing.get_context(os.environ["METHOD"])
        workers = [context.Process(target=train, args=[rank], daemon=True) for rank in range(2)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        print(*(worker.exitcode for worker in workers))
"""

DECORATED = """
    import unhang
    train = unhang.guarded(train)
"""
INSTALLED = """
    import unhang
    unhang.install()
    unhang.install()
"""
PATIENT = {"UNHANG_JOIN": 60, "UNHANG_NOTICE": 60, "UNHANG_GRACE": 0.05}
STOPS = r"rank 0 stops: rank 1 on \S+ failed.*ValueError: bad batch"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "jax/_src").mkdir(parents=True)
    for name, text in {"__init__": "", "_src/__init__": "", "_src/distributed": ENGINE}.items():
        (tmp_path / f"jax/{name}.py").write_text(text)
    return tmp_path


def were_guarded(folder):
    return [(folder / f"guarded{rank}").read_text() == "True" for rank in range(2)]


@pytest.mark.parametrize("value", [None, "", "0"])
def test_installing_the_package_changes_no_program(value):
    source = "import os, sys; print(os._exit, 'unhang' in sys.modules)"
    ended = run_python(source, env={} if value is None else {"UNHANG_AUTO": value})
    assert (ended.stdout, ended.stderr) == (f"<built-in function _exit> {value == '0'}\n", "")


def test_the_variable_gives_no_guard_to_a_program_with_no_engine(tmp_path):
    source = "import unhang; print(unhang.current_guard()); raise OSError('x')"
    plain, auto = (run_alone(tmp_path, source, **env) for env in ({}, {"UNHANG_AUTO": " Yes "}))
    assert auto == plain
    assert auto[:2] == (1, "None\n")


def test_a_bad_value_is_named_and_the_program_runs():
    ended = run_python("print(1)", env={"UNHANG_AUTO": "maybe"})
    assert (ended.returncode, ended.stdout) == (0, "1\n")
    assert ended.stderr.endswith("UNHANG_AUTO is 'maybe'; give 1 or 0\n")


# row: `unhang.install()` at the top of the script
@pytest.mark.parametrize("fails", ["", "1"], ids=["healthy", "failing"])
@pytest.mark.parametrize(
    ("top", "env"),
    [
        (INSTALLED, {}),
        ("global_state.initialize(RANK)\nimport unhang; unhang.install()\n", {}),
        ("", {"UNHANG_AUTO": 1}),
    ],
    ids=["call", "late call", "variable"],
)
def test_a_script_is_guarded_by_one_call_or_one_variable(folder, top, env, fails):
    with Job(folder, TRAIN, top, "train(RANK)") as job:
        ended = job.start_ranks(2, FAILS=fails, **PATIENT, **env).wait()
    assert were_guarded(folder) == [True, True]
    if fails:
        assert [rank.status for rank in ended] == [FOLLOWED, 1]
        assert re.search(STOPS, ended[0].err)
        assert ended[1].err.count("Traceback") == 1
    else:
        assert ended == [(0, "", "")] * 2


def test_an_exit_status_is_a_failure_there_too(folder):
    source = "train(RANK); sys.exit(3) if RANK else wait_for('never')"
    with Job(folder, TRAIN, INSTALLED, source) as job:
        ended = job.start_ranks(2, **PATIENT).wait()
    assert [rank.status for rank in ended] == [FOLLOWED, 3]
    assert "exit(3)" in ended[0].err


# row: `UNHANG_AUTO=1 python train.py`
@pytest.mark.parametrize("fails", ["", "1"], ids=["healthy", "failing"])
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("top", "env"),
    [(INSTALLED, {}), (DECORATED, {}), ("", {"UNHANG_AUTO": 1})],
    ids=["call", "decorator", "variable"],
)
def test_daemons_are_guarded(folder, top, env, method, fails):
    ended = run_alone(folder, TRAIN, top, DAEMONS, METHOD=method, FAILS=fails, **PATIENT, **env)
    assert were_guarded(folder) == [True, True]
    if fails:
        assert ended[:2] == (0, f"{FOLLOWED} 1\n")
        assert re.search(STOPS, ended.err)
    else:
        assert ended == (0, "0 0\n", "")


def test_without_being_asked_unhang_run_only_warns_of_daemons(folder):
    ended = run_alone(folder, TRAIN, DAEMONS, command=UNHANG_RUN, METHOD="fork")
    assert ended[:2] == (0, "0 0\n")
    assert were_guarded(folder) == [False, False]
    assert "Put @unhang.guarded on its function, or set UNHANG_AUTO=1" in ended.err


def test_a_call_that_cannot_see_the_workers_error_says_what_to_use(tmp_path):
    source = """
        import multiprocessing
        def worker():
            import unhang
            unhang.install()
            print(unhang.current_guard())
        multiprocessing.get_context("fork").Process(target=worker).start()
    """
    ended = run_alone(tmp_path, source)
    assert ended[:2] == (0, "None\n")
    assert "Put @unhang.guarded on its function" in ended.err


def test_a_pools_guards_end_with_their_tasks(folder):
    source = """
        import multiprocessing.pool, unhang
        def has_guard(_):
            return unhang.current_guard() is not None
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(train, range(2), 1)
            print(any(pool.map(has_guard, range(8), 1)))
        with multiprocessing.pool.ThreadPool(2) as pool:
            print(pool.map(abs, [-1]))
    """
    assert run_alone(folder, TRAIN, source, UNHANG_AUTO=1, **PATIENT) == (0, "False\n[1]\n", "")
    assert were_guarded(folder) == [True, True]


def test_the_variable_leaves_a_pools_errors_to_the_pool(tmp_path):
    source = """
        import multiprocessing, unhang
        for initializer in (None, unhang.guard):
            with multiprocessing.get_context("fork").Pool(1, initializer) as pool:
                for function in ("no function", int):
                    try:
                        pool.apply(function, [None])
                    except TypeError:
                        print(pool.apply(unhang.step))
                pool.close(), pool.join()
    """
    assert run_alone(tmp_path, source, UNHANG_AUTO=1) == (0, "True\n" * 4, "")


def test_a_worker_outlives_the_failure_of_its_function(tmp_path):
    source = """
        import unhang
        @unhang.guarded
        def worker(divisor, *, function=None):
            "Divides."
            assert unhang.current_guard() is not None
            return 1 / divisor
        try:
            worker(0)
        except ZeroDivisionError:
            time.sleep(1.5)
        print(worker(2, function=1), worker.__doc__, unhang.current_guard())
    """
    ended = run_alone(tmp_path, source, UNHANG_DEADLINE=1)
    assert ended[:2] == (0, "0.5 Divides. None\n")
    assert ended.err.count("Traceback") == 1


def test_a_function_that_was_imported_by_name_before_the_call_is_wrapped_too(tmp_path):
    (tmp_path / "safetensors").mkdir()
    (tmp_path / "safetensors/__init__.py").touch()
    for name in ("numpy", "torch"):
        (tmp_path / f"safetensors/{name}.py").write_text("def save_file(): pass")
    source = """
        from safetensors.numpy import save_file
        import unhang
        unhang.install()
        print(hasattr(save_file, "__wrapped__"))
    """
    assert run_alone(tmp_path, source) == (0, "True\n", "")
    assert run_alone(tmp_path, source, UNHANG_DISABLE=1) == (0, "False\n", "")


async def coroutine():
    pass


@pytest.mark.parametrize("bad", [coroutine, lambda: (yield), dict, sys.path])
def test_only_a_function_that_does_its_work_can_be_guarded(bad):
    with pytest.raises(TypeError, match="guarded takes a function"):
        unhang.guarded(bad)
