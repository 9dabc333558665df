"""What scripts do with tqdm beyond a plain loop. None of it crashes, and none is ignored."""

import asyncio
import copy
import importlib
import io
import pickle
import re
import time

import pytest
from flow_support import nothing_is_left  # noqa: F401

import unhang
from support import wait_until
from unhang.compat import tqdm, trange


@pytest.fixture
def log():
    return io.StringIO()


class Screen(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def last_line(log):
    return log.getvalue().splitlines()[-1]


@pytest.mark.parametrize("name", ["auto", "autonotebook", "notebook", "asyncio"])
def test_each_way_to_import_it(name):
    module = importlib.import_module(f"unhang.compat.{name}")
    assert module.tqdm is tqdm.tqdm is tqdm.auto.tqdm is tqdm
    assert module.trange is tqdm.trange is tqdm.auto.trange is trange


def test_the_formats():
    assert [*map(tqdm.format_interval, (0, 59.9, 3725, -61))] == [
        *["00:00", "00:59", "1:02:05", "-01:01"]
    ]
    assert [*map(tqdm.format_sizeof, (7, 12345, 999_600))] == ["7.00", "12.3k", "1.00M"]
    assert tqdm.format_sizeof(3 << 20, "B", 1024) == "3.00MB"
    assert [*map(tqdm.format_num, (42, 2e9, 0.123456))] == ["42", "2e+9", "0.123"]
    meter = tqdm.format_meter
    assert meter(3, 12, 6, prefix="eval", postfix="f1=1") == (
        "eval:  25%|██▌       | 3/12 [00:06<00:18,  2.00s/it, f1=1]"
    )
    assert meter(2048, None, 2, unit="B", unit_scale=True) == "2.05kB [00:02, 1.02kB/s]"
    assert meter(1, 2, 0, ncols=12, ascii=True, bar_format="{bar}|{n}") == "#####     |1"
    assert meter(1, 2, 0, ncols=5, bar_format="\x1b[1m訓練{desc}", prefix="xy") == (
        "\x1b[1m訓練x\x1b[0m"
    )


def test_the_formats_agree_with_tqdms():
    real = pytest.importorskip("tqdm", reason="the comparison needs tqdm").tqdm
    looks = [
        *[{}, {"ncols": 0}, {"ncols": 30}, {"ncols": 70, "ascii": True, "prefix": "a"}],
        *[{"unit_scale": True, "unit_divisor": 1024}, {"unit_scale": 4, "postfix": "x"}],
        {"bar_format": "{percentage:.1f} {bar:4a} {rate_inv_fmt} {remaining}", "rate": 3},
    ]
    for figures in [(0, 5, 0), (7, 9, 70), (123456, 10**7, 4000), (10, None, 1), (12, 10, 3)]:
        for look in looks:
            assert tqdm.format_meter(*figures, **look) == real.format_meter(*figures, **look)


def test_its_attributes_and_its_text(log):
    with tqdm(total=8, desc="load", file=log, ncols=50, smoothing=0) as bar:
        bar.update(2)
        assert (bar.fp, bar.ncols, bar.smoothing, bar.last_print_n, bar.pos) == (log, 50, 0, 2, 0)
        assert bar.start_t <= bar.last_print_t <= time.time() < bar.start_t + 100
        assert str(bar).startswith("load:  25%|") and len(str(bar)) == 50
        assert str(bar).split("[")[0] == bar.format_meter(**bar.format_dict).split("[")[0]
        with tqdm(file=log) as inner, tqdm(disable=True):
            assert sorted(tqdm._instances) == [bar, inner]
        bar.n = bar.last_print_n = 8
    assert not tqdm._instances
    assert "8/8" in last_line(log)


@pytest.mark.parametrize(
    ("name", "value", "line"),
    [
        ("bar_format", "{n} of {total}", r"2000 of 4000"),
        ("ncols", 20, r".{20}"),
        ("unit", "tok", r".*tok/s\]"),
        ("unit_scale", True, r".* 2.00k/4.00k .*"),
        ("start_t", time.time() - 36000, r".* \[1\d:\d\d:\d\d<.*"),
    ],
)
def test_a_look_that_is_set_later_is_drawn(log, name, value, line):
    with tqdm(total=4000, file=log) as bar:
        setattr(bar, name, value)
        bar.update(2000)
    assert re.fullmatch(line, last_line(log))


@pytest.mark.parametrize("kind", ["object", "descriptor"])
def test_a_bar_format_follows_the_updates(tmp_path, kind):
    with open(tmp_path / "log", "w") as file:
        log = io.StringIO() if kind == "object" else file
        text = log.getvalue if kind == "object" else (tmp_path / "log").read_text
        figures = {"loss": 0.5}
        layout = "step {n} {postfix[0][loss]}"
        with tqdm(file=log, bar_format=layout, postfix=[figures], log_interval=0.01) as bar:
            wait_until(lambda: bar.update() or len(set(text().splitlines())) > 2, "three lines")
            figures["loss"] = 0.25
        assert all(re.fullmatch(r"step \d+ 0\.2?5", line) for line in text().splitlines())
        assert text().endswith(f"step {bar.n} 0.25\n")


def test_a_bar_format_that_does_not_fit_only_warns(log):
    with pytest.warns(UserWarning, match="bar_format '{nothing}' does not fit"):
        assert list(trange(2, file=log, bar_format="{nothing}")) == [0, 1]
    assert "2/2" in last_line(log)


def test_a_subclass_adds_fields_and_sees_each_item(log):
    class Tokens(tqdm):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.tokens = 0

        def update(self, n=1):
            self.tokens += 512 * n
            return super().update(n)

        @property
        def format_dict(self):
            return super().format_dict | {"tokens": self.tokens}

    assert list(Tokens("abc", file=log, bar_format="{n}: {tokens}")) == ["a", "b", "c"]
    assert log.getvalue() == "3: 1536\n"


def test_unpause_leaves_out_the_time_since_the_last_update(log):
    with tqdm(total=2, file=log) as bar:
        bar.update()
        bar.start_t = before = bar.start_t - 660
        wait_until(lambda: time.time() - bar.last_print_t > 0.1, "a pause")
        bar.unpause()
        assert 0.05 < bar.start_t - before < 60
    assert re.search(r"1/2 \[1\d:\d\d<", last_line(log))


@pytest.mark.parametrize("make", [tqdm, unhang.progress])
def test_disable_can_be_set_later(make, log):
    with make(total=3, file=log) as bar:
        bar.disable = True
        bar.update()
        assert bar.disable
    assert log.getvalue() == ""
    for at_first in (False, True):
        with make(total=3, file=log, disable=at_first) as bar:
            bar.disable = True
            bar.update(2)
            bar.set_description(f"was {at_first}")
            bar.disable = False
            assert not bar.disable
        assert last_line(log).startswith(f"was {at_first}: 66% 2/3")
    with make(file=log, rank=1, disable=True) as bar:
        bar.disable = False
        bar.disable = False
        assert bar.disable


def test_on_a_terminal_disable_wipes_the_bar_and_a_format_is_drawn_at_once(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen = Screen()
    with tqdm(total=3, file=screen, bar_format="mine {n}") as bar:
        assert "mine 0" in screen.getvalue() and "%" not in screen.getvalue()
        drawn = screen.tell()
        bar.disable = True
        bar.update()
    after = screen.getvalue()[drawn:]
    assert "\x1b[" in after and "mine" not in after


@pytest.mark.parametrize("leave", [False, True])
def test_leave_can_be_set_later(log, leave):
    with tqdm(total=3, file=log, leave=not leave) as bar:
        bar.update(3)
        bar.leave = leave
    assert ("3/3" in log.getvalue()) == leave


class Epochs(tqdm):
    def __init__(self, run, file):
        super().__init__([1, 2, 3], desc=run, file=file)
        self.run = run


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda bar: pickle.loads(pickle.dumps(bar))])
def test_a_copy_has_the_figures_and_counts_in_silence(clone, log, capfd):
    with Epochs("first", log) as bar:
        bar.update(1.5)
        bar.set_postfix(loss=2)
        with clone(bar) as twin:
            assert (type(twin), twin.run, twin.desc, twin.total) == (Epochs, "first", "first", 3)
            assert (twin.n, twin.postfix, twin.start_t) == (1.5, "loss=2", bar.start_t)
            assert (list(twin), twin.n, bar.n) == ([1, 2, 3], 4.5, 1.5)
    assert (len(log.getvalue().splitlines()), capfd.readouterr().err) == (1, "")


def test_wrapattr_counts_what_is_read_and_written(log):
    source, target = io.BytesIO(bytes(3072)), io.BytesIO()
    with tqdm.wrapattr(source, "read", total=3072, file=log) as reader:
        with tqdm.wrapattr(target, "write", bytes=False, file=log) as writer:
            while chunk := reader.read(1000):
                assert writer.write(chunk) == len(chunk)
            assert reader.tell() == 3072
    written, read = log.getvalue().splitlines()
    assert written.startswith("3072it") and "100% 3.00k/3.00k" in read
    assert target.getvalue() == bytes(3072)
    with pytest.raises(KeyError, match="'read' or 'write'"):
        with tqdm.wrapattr(source, "seek", disable=True):
            pass


def test_async_for_and_awaitables(log):
    async def shards():
        for number in range(3):
            yield await asyncio.sleep(0, number)
        raise OSError("cut")

    async def main():
        seen = [item async for item in unhang.progress("ab", desc="plain", file=log)]
        with pytest.raises(OSError, match="cut"):
            async for item in tqdm(shards(), desc="async", file=log):
                seen.append(item)
        naps = lambda: [asyncio.sleep(0, number) for number in (7, 8)]
        seen += await tqdm.gather(*naps(), desc="gather", file=log)
        return seen + sorted([await each for each in tqdm.as_completed(naps(), file=log)])

    assert asyncio.run(main()) == ["a", "b", 0, 1, 2, 7, 8, 7, 8]
    assert [line.split(" [")[0] for line in log.getvalue().splitlines()] == [
        *["plain: 100% 2/2", "async: 3it", "gather: 100% 2/2", "100% 2/2"]
    ]


def test_tqdms_variables(log, monkeypatch):
    monkeypatch.setenv("TQDM_BAR_FORMAT", "at {n}")
    monkeypatch.setenv("TQDM_MININTERVAL", "soon")
    with pytest.warns(UserWarning, match="TQDM_MININTERVAL is 'soon'"):
        list(trange(2, file=log, position=-1))
    assert log.getvalue() == "at 2\n"


def test_tqdms_own_helpers_take_it(log):
    concurrent = pytest.importorskip("tqdm.contrib.concurrent", reason="these are tqdm's")
    assert concurrent.thread_map(abs, [-1, -2], tqdm_class=tqdm, file=log) == [1, 2]
    assert "2/2" in last_line(log)
