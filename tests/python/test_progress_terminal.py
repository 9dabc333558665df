"""Bars on a real pseudo-terminal."""

import pytest
from terminal import on_terminal


def test_bars_stack_under_messages_and_only_the_outer_one_stays():
    source = """
        with progress(total=2, desc="epochs") as outer:
            with progress(total=10, desc="steps", leave=None) as inner:
                inner.update(5)
                inner.set_postfix(loss=0.123456)
                progress.write("saved")
                input()
            input()
            outer.update(2)
        print("done")
    """
    with on_terminal(source) as screen:
        rows = screen.expect("saved$", "epochs:   0%", r"steps:  50%\|█+.* 5/10 .*loss=0.123\]$")
        assert [len(row) for row in rows[1:]] == [79, 79]
        screen.proceed()
        screen.expect("saved$", "epochs:   0%")
        screen.proceed()
        screen.finish()
        screen.expect("saved$", r"epochs: 100%\|█+\| 2/2 ", "done$")


def test_the_end_of_a_burst_is_drawn_and_then_the_bar_sleeps_until_the_next_update():
    source = """
        import glob, time
        def wakeups():
            tasks = [open(path).read() for path in glob.glob("/proc/self/task/*/status")]
            (painter,) = [task for task in tasks if "unhang-progress" in task]
            return [line for line in painter.splitlines() if "ctxt_switches" in line]
        bar = progress(mininterval=0.01)
        for _ in range(300_000):
            bar.update()
        input()
        before = None
        while before != (before := wakeups()):
            time.sleep(0.2)
        bar.update()
        input()
    """
    with on_terminal(source) as screen:
        for count in (300_000, 300_001):
            screen.expect(f"{count}it ")
            screen.proceed()
        screen.finish()
        assert screen.raw.count(b"it [") < 3000


def test_text_that_others_print_is_never_wiped():
    source = """
        import sys
        first, second = progress(total=1, desc="a"), progress(total=1, desc="b")
        input()
        print("\\nTraceback\\nMemoryError", file=sys.stderr)
        second.update()
        input()
    """
    with on_terminal(source, columns=60) as screen:
        screen.expect("a: ", "b: ")
        screen.proceed()
        screen.expect("a: ", "Traceback", "MemoryError", "a: ", "b: 100%")
        screen.proceed()
        screen.finish()


def test_a_label_is_shown_and_not_obeyed_and_rows_fit_a_small_screen():
    source = r"""
        bars = [progress(total=9, desc=f"{n}\x1b[2J\n\0" + "x" * 200) for n in range(9)]
        bars[0].update()
        input()
    """
    with on_terminal(source, columns=50, lines=4) as screen:
        rows = screen.expect(r"0\\u\{1b\}\[2J\\n\\x00x+ 11%", "1", "2")
        assert all(len(row) < 50 for row in rows)
        screen.proceed()
        screen.finish()


def test_c_code_in_the_process_prints_above_pythons_bars():
    source = r"""
        import ctypes
        bar = progress(desc="steps")
        ctypes.CDLL("libunhang.so.0").unhang_progress_print(b"one\n\x1b[2J\xff")
        input()
    """
    with on_terminal(source) as screen:
        screen.expect("one$", r"\\u\{1b\}\[2J\ufffd$", "steps: 0it")
        screen.proceed()
        screen.finish()


def test_position_delay_and_clear():
    source = """
        late = progress(desc="late", delay=3600)
        low, top = progress(desc="low", position=2), progress(desc="top", position=0)
        input()
        low.clear()
        input()
        low.update()
        input()
    """
    with on_terminal(source) as screen:
        for rows in (["top", "$", "low: 0it"], ["top"], ["top", "$", "low: 1it"]):
            screen.expect(*rows)
            screen.proceed()
        screen.finish()
        assert b"late" not in screen.raw


def test_ranks_that_all_draw_keep_to_their_own_rows():
    variables = {"RANK": 2, "LOCAL_RANK": 2, "WORLD_SIZE": 4, "UNHANG_PROGRESS": "all"}
    with on_terminal("bar = progress(desc='load'); input()", **variables) as screen:
        screen.expect("$", "$", r"\[rank 2\] load: 0it")
        assert screen.raw.startswith(b"\r\r")
        assert screen.raw.count(b"\x1b[K") == 1
        screen.proceed()
        screen.finish()


@pytest.mark.parametrize(
    ("variables", "row"), [({"LC_ALL": "C"}, r"100%\|#+\| 3/3"), ({"TERM": "dumb"}, "100% 3/3")]
)
def test_a_limited_terminal_gets_what_it_can_show(variables, row):
    with on_terminal("list(progress(range(3)))", **variables) as screen:
        screen.finish()
        screen.expect(row)
        assert screen.raw.isascii()


def test_a_terminal_that_nobody_reads_does_not_stop_the_trainer():
    source = """
        for epoch in range(2000):
            for _ in progress(range(3), desc="x" * 100):
                pass
    """
    with on_terminal(source, columns=200) as screen:
        assert screen.process.wait(30) == 0
