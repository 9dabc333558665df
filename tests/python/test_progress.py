"""Bars in logs and Python objects, their arguments, and what they must never do to a job."""

import gc
import gzip
import inspect
import io
import os
import pickle
import re
import threading
import time

import pytest
from flow_support import nothing_is_left  # noqa: F401
from terminal import render

import unhang
from support import run_python, wait_until
from unhang import progress
from unhang.compat import tqdm, trange


@pytest.fixture
def log():
    return io.StringIO()


def stderr_of(source, **variables):
    result = run_python("from unhang import progress\n" + inspect.cleandoc(source), env=variables)
    assert result.returncode == 0, result.stderr
    return result.stderr


def test_a_log_gets_one_whole_line_for_a_million_updates(tmp_path):
    with open(tmp_path / "log", "w") as file:
        file.write("before\n")
        assert sum(progress(range(1_000_000), desc="sum", file=file)) == 499_999_500_000
        file.write("after\n")
    line = rb"sum: 100% 1000000/1000000 \[[\d:]+<00:00, [\d.]+it/s\]"
    assert re.fullmatch(rb"before\n" + line + rb"\nafter\n", (tmp_path / "log").read_bytes())


def test_a_log_gets_lines_at_the_pace_of_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("UNHANG_PROGRESS_LOG_INTERVAL", " 0.02 ")
    path = tmp_path / "log"
    with open(path, "w") as file, progress(total=9, file=file, leave=False) as bar:
        for count in (1, 2):
            bar.update()
            wait_until(lambda text=f" {count}/9 ": text in path.read_text(), "a line")
    assert [line.split()[1] for line in path.read_text().splitlines()] == ["1/9", "2/9", "2/9"]


def test_short_inner_bars_leave_no_line_and_no_descriptor(tmp_path):
    with open(tmp_path / "log", "w") as file:
        descriptors = os.listdir("/proc/self/fd")
        for _ in range(200):
            list(progress(range(3), file=file, leave=False))
        assert len(os.listdir("/proc/self/fd")) == len(descriptors)
    assert (tmp_path / "log").read_text() == ""


def test_a_compressed_file_is_written_through_its_object(tmp_path):
    with gzip.open(tmp_path / "log.gz", "wt") as file:
        list(progress("abc", file=file))
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()).startswith(b"100% 3/3")


def test_an_object_that_is_a_terminal_is_redrawn_on_the_callers_thread(monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            writers.add(threading.get_ident())
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    screen, writers = Screen(), set()
    with progress(desc="a", file=screen) as a, progress(desc="b", file=screen, ncols=900):
        wait_until(
            lambda: a.update() or (a.n > 9 and f"a: {a.n}it" in screen.getvalue()), "a redraw"
        )
        progress.write("hello", file=screen)
        assert [row[:2] for row in render(screen.getvalue())] == ["he", "a:", "b:"]
    assert writers == {threading.get_ident()}


def test_a_notebook_sees_the_bar_move(tmp_path):
    pytest.importorskip("ipykernel", reason="the notebook test needs ipykernel")

    source = r"""
        from ipykernel.inprocess.manager import InProcessKernelManager
        import sys
        manager = InProcessKernelManager()
        manager.start_kernel()
        client = manager.client()
        client.start_channels()
        client.execute("from unhang import progress\n"
                       "for _ in progress(range(2), desc='a'):\n"
                       "    list(progress(range(2), desc='b', leave=False))")
        messages = client.iopub_channel.get_msgs()
        texts = [m["content"]["text"] for m in messages if m["msg_type"] == "stream"]
        sys.__stdout__.buffer.write("".join(texts).encode().hex().encode())
    """
    result = run_python(source, env={"IPYTHONDIR": tmp_path})
    text = bytes.fromhex(result.stdout).decode()
    assert re.search(r"\ra: +50%.* \| b: ", text), result.stderr
    assert "\x1b" not in text
    (row,) = render(text)
    assert re.match(r"a: 100%\|█+\| 2/2", row)


@pytest.mark.parametrize("how", ["initial", "n"])
def test_the_rate_after_a_resume_counts_only_new_work(log, how):
    with progress(total=10**9, initial=10**8 if how == "initial" else 0, file=log) as bar:
        bar.n = 10**8
        time.sleep(0.02)
        bar.update(2)
        assert bar.format_dict["rate"] <= 100
    rate, unit = re.search(r"100000002/.*, ([\d.]+)(it/s|s/it)", log.getvalue()).groups()
    assert unit == "s/it" or float(rate) <= 100


def test_a_loop_closes_its_bar_however_it_ends(log):
    def failing():
        yield 1
        raise KeyError("shard")

    bar = progress(range(9), desc="left", file=log)
    assert [(entry.kind, entry.name) for entry in unhang.census()] == [("progress", "left")]
    for item in bar:
        if item == 4:
            break
    assert unhang.census() == []
    with pytest.raises(KeyError, match="shard"):
        list(progress(failing(), file=log))
    cycle = progress(range(9), desc="cycle", file=log)
    cycle.loop = iter(cycle)
    next(cycle.loop)
    del cycle
    gc.collect()
    starts = [line.split(" [")[0] for line in log.getvalue().splitlines()]
    assert starts == ["left: 44% 4/9", "1it", "cycle: 0% 0/9"]


def test_no_update_is_lost_between_threads_and_closing_twice_writes_once(log):
    bar, counted = progress(file=log), threading.Barrier(4)

    def count():
        for _ in range(20_000):
            bar.update()
        counted.wait()
        bar.close()

    threads = [threading.Thread(target=count) for _ in range(3)]
    for thread in threads:
        thread.start()
    count()
    for thread in threads:
        thread.join()
    assert re.fullmatch(r"80000it .*\n", log.getvalue())


def test_a_closed_bar_takes_no_text_from_an_open_one(log):
    closed, bar = progress(file=log, leave=False), progress(file=log, log_interval=0)
    closed.close()
    wait_until(lambda: bar._refresh() or closed.refresh() or log.getvalue(), "the open bar's line")
    bar.close()


def test_tqdms_methods(log):
    bar = trange(1, 5, file=log, unit="B", unit_scale=True, unit_divisor=1024, postfix={"a": 1})
    assert (len(bar), bool(bar), 3 in bar, bar.postfix, bar.disable) == (
        4,
        True,
        True,
        "a=1",
        False,
    )
    bar.update(n=3)
    bar.update(-1)
    for _ in range(10):
        bar.update(0.1)
    assert bar.n == pytest.approx(3)
    bar.reset(total=4096)
    bar.update(2048)
    bar.set_description("copy")
    bar.set_postfix({"z": "text"}, lr=1e-5, step=12345678)
    bar.close()
    bar.update()
    bar.set_description("too late")
    tail = "z=text, lr=1e-05, step=12345678"
    assert re.fullmatch(rf"copy: 50% 2.00k/4.00k \[.*B.*, {tail}\]\n", log.getvalue())
    assert list(reversed(tqdm("abc", disable=True))) == ["c", "b", "a"]
    assert list(tqdm(iter("ab"), total=float("inf"), disable=None, file=log)) == ["a", "b"]
    assert log.getvalue().count("\n") == 1


def test_every_argument_of_tqdms_is_taken_in_its_place():
    real = pytest.importorskip("tqdm", reason="the comparison needs tqdm")
    theirs = [name for name in inspect.signature(real.tqdm.__init__).parameters if name != "kwargs"]
    assert list(inspect.signature(tqdm.__init__).parameters)[: len(theirs)] == theirs


def test_the_lock_can_be_set_held_and_sent_to_a_worker(monkeypatch, log):
    with tqdm.get_lock(), pickle.loads(pickle.dumps(tqdm.get_lock())):
        list(trange(2, file=log))
    monkeypatch.setattr(tqdm, "_lock", tqdm.get_lock())
    tqdm.set_lock(lock := threading.RLock())
    assert tqdm.get_lock() is lock
    monkeypatch.setenv("TQDM_DISABLE", "1")
    list(trange(2, file=log))
    assert log.getvalue().count("\n") == 1


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, {"iterable": 5}),
        (TypeError, {"total": "9"}),
        (TypeError, {"file": "log.txt"}),
        (TypeError, {"file": io.BytesIO()}),
        (TypeError, {"rank": "0"}),
        (ValueError, {"rank": -1}),
        (ValueError, {"show": "first"}),
        (ValueError, {"initial": float("nan")}),
        (ValueError, {"position": -1}),
        (ValueError, {"mininterval": -1}),
    ],
)
def test_a_bad_argument_is_named(error, arguments):
    with pytest.raises(error, match=f"^{next(iter(arguments))} (is|must be) "):
        progress(**arguments)


def test_misuse_raises_and_never_crashes(log):
    with progress(file=log) as bar:
        for call in (lambda: bar.update("1"), lambda: bar.update(1, 2), lambda: bar.update(m=1)):
            with pytest.raises(TypeError):
                call()
        with pytest.raises(ValueError):
            bar.update(2**70)
        with pytest.raises(TypeError):
            iter(bar)
        with pytest.raises(RuntimeError):
            bar.__init__()
        assert bar.n == 0
        log.close()
    blank = progress.__new__(progress)
    blank.update()
    with pytest.raises(ValueError):
        blank.refresh()


@pytest.mark.parametrize(
    ("show", "expected"),
    [
        ("", ["1it"]),
        ("Node ", ["[rank 0] 1it", "[rank 2] 1it"]),
        ("all", [f"[rank {rank}] 1it" for rank in range(4)]),
        ("none", []),
    ],
)
def test_which_ranks_draw(monkeypatch, log, show, expected):
    for rank in range(4):
        variables = {"RANK": rank, "LOCAL_RANK": rank % 2, "WORLD_SIZE": 4, "UNHANG_PROGRESS": show}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        assert list(tqdm(iter("x"), file=log)) == ["x"]
    assert [line.partition(" [0")[0] for line in log.getvalue().splitlines()] == expected
    with progress(file=log, show="rank0", rank=0) as bar:
        assert not bar.disable


def test_a_wrong_variable_warns_once_and_the_bar_goes_on():
    variables = {"RANK": "x", "UNHANG_PROGRESS": "y", "UNHANG_PROGRESS_LOG_INTERVAL": "-1"}
    lines = stderr_of("for _ in 'ab': list(progress('c'))", **variables).splitlines()
    assert sorted(line.split()[1] for line in lines) == sorted([*variables, "1/1", "1/1"])


SEMAPHORES = """
    import multiprocessing, os, signal
    multiprocessing.set_start_method("spawn")
    from {} import tqdm
    bars = [tqdm(total=1, disable=True), tqdm(total=1)]
    print(sum("/dev/shm/" in line for line in open("/proc/self/maps")), flush=True)
    os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_terminated_rank_has_made_no_semaphore_and_drawn_nothing():
    result = run_python(SEMAPHORES.format("unhang.compat"), env={"RANK": 1, "WORLD_SIZE": 2})
    assert (result.stdout, result.stderr) == ("0\n", "")


def test_the_stock_bar_does_leak_one():
    pytest.importorskip("tqdm", reason="the comparison needs tqdm")
    result = run_python(SEMAPHORES.format("tqdm"))
    assert result.stdout == "1\n"
    assert "leaked semaphore" in result.stderr


@pytest.mark.parametrize(
    "break_stderr",
    [
        "os.close(2)",
        "sys.stderr.close()",
        "sys.stderr = None",
        "os.dup2(writer, 2); os.close(reader)",
        "os.dup2(writer, 2); os.write(2, bytes(fcntl.fcntl(2, fcntl.F_GETPIPE_SZ)))",
        "os.dup2(os.open('/dev/full', os.O_WRONLY), 2)",
    ],
)
def test_a_closed_or_full_stderr_never_stops_the_trainer(break_stderr):
    source = f"""
        import fcntl, os, signal, sys, time, unhang
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        reader, writer = os.pipe()
        {break_stderr}
        print(sum(sum(unhang.progress(range(3))) for _ in range(300)))
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.01)
    """
    result = run_python(source, timeout=30)
    assert (result.returncode, result.stdout) == (0, "900\n")


def test_a_forked_child_gets_an_error_from_the_parents_bar_and_can_make_its_own():
    source = """
        import os, sys, threading, unhang, warnings
        from unhang.compat import tqdm
        warnings.simplefilter("ignore")
        bar, drop_in, done = progress(desc="parent"), tqdm(desc="drop-in"), threading.Event()
        def keep_the_locks_busy():
            while not done.is_set():
                progress(leave=False).close()
        busy = threading.Thread(target=keep_the_locks_busy)
        busy.start()
        for _ in range(10):
            if (child := os.fork()) == 0:
                drop_in.update()
                drop_in.set_postfix(a=1)
                try:
                    bar.update()
                except unhang.Forked:
                    list(progress("a", desc="child"))
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        done.set()
    """
    starts = sorted(line.split(" [")[0] for line in stderr_of(source).splitlines())
    assert starts == ["child: 100% 1/1"] * 10 + ["drop-in: 0it", "parent: 0it"]


def test_exit_keeps_its_status_while_daemon_threads_draw():
    source = """
        import io, sys, threading, unhang
        def draw(file):
            while True:
                list(unhang.progress("abc", file=file, leave=file is not None))
                started.release()
        started = threading.Semaphore(0)
        for file in (None, io.StringIO()):
            threading.Thread(target=draw, args=[file], daemon=True).start()
        bar = unhang.progress(desc="open at exit")
        for _ in range(50):
            started.acquire()
        sys.exit(7)
    """
    result = run_python(source)
    assert result.returncode == 7
    assert re.fullmatch(r"open at exit: 0it .*\n", result.stderr)


@pytest.mark.parametrize("file", ["open(os.devnull, 'w')", "Terminal()"])
def test_time_does_not_grow_with_the_square_of_the_open_bars(file):
    # This takes seconds. A visit to every bar at each call would take many minutes.
    source = f"""
        import io, os
        from unhang import progress
        class Terminal:
            isatty = lambda self: True
            write = len
        file = {file}
        bars = [progress(total=2, file=file) for _ in range(50_000)]
        for bar in bars:
            bar.update()
            bar.set_description("moved")
        for _ in range(1000):
            progress.write("saved", file=io.StringIO())
        for bar in bars[:1000] if isinstance(file, Terminal) else bars:
            bar.close()
        os._exit(0)
    """
    assert run_python(source, timeout=100).returncode == 0


def test_a_descriptor_that_the_program_has_closed_is_left_alone(tmp_path):
    source = f"""
        import os
        old = progress(total=2, desc="old")
        numbers = [int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2]
        os.closerange(3, max(numbers) + 1)
        mine = os.open({str(tmp_path / "mine")!r}, os.O_WRONLY | os.O_CREAT)
        for number in numbers:
            os.dup2(mine, number)
        old.close()
        for number in numbers:
            os.write(number, b".")
        assert os.fstat(mine).st_size == len(numbers)
        progress(total=2, desc="new").close()
    """
    assert stderr_of(source).startswith("new:")
