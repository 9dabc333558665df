"""Python's stacks on every version, read while nobody can take the GIL."""

import hashlib
import json
import time

import pytest
from inspecting import (
    ALL,
    NONE,
    VERSIONS,
    built,
    call_of,
    functions,
    line_of,
    places,
    python,
    scenario,
)

from support import wait_until

SOURCE = "python_scenarios.py"
SECRET = b"open-sesame"


@pytest.fixture(params=VERSIONS)
def version(request):
    if not python(request.param).exists():
        pytest.skip(f"Python {request.param} is missing: run scripts/environment.sh pythons")
    return request.param


def extension():
    return built("extension.so", "extension.c", "-shared", "-fPIC", "-g")


def is_in_regex(snapshot):
    return ("hold_the_gil", line_of(SOURCE, "regex")) in places(snapshot["main"])


def rows(thread):
    frames = [it for it in thread["stack"]["frames"] if it["language"] == "python"]
    return [[it["file"], it["function"], it["line"]] for it in frames]


def test_stacks_equal_tracebacks_while_a_regex_holds_the_gil(version, tmp_path):
    with scenario(python(version), "stacks", cwd=tmp_path) as subject:
        wait_until((tmp_path / "expected.json").exists, "the threads to be parked")
        subject.once(is_in_regex, native=NONE)
        seen = subject.snapshot(NONE)
        assert SECRET not in subject.text
    expected = json.loads((tmp_path / "expected.json").read_text())

    assert (seen["python"], seen["gaps"]) == (version.rstrip("t"), [])
    holders = [it["name"] for it in seen["threads"] if it["holds_gil"]]
    assert holders == ([] if version.endswith("t") else ["MainThread"])
    assert [it["name"] for it in seen["threads"] if it["is_caller"]] == ["asker"]
    assert seen["main"]["state"] == "running" and seen["main"]["cpu_ns"] > 0
    assert is_in_regex(seen)

    absurd, deep = expected.pop("absurd")["frames"], expected.pop("deep")["frames"]
    for name, thread in expected.items():
        assert rows(seen[name]) == thread["frames"]
        assert seen[name]["id"] == thread["id"]
        assert (seen[name]["state"], call_of(seen[name])) == ("sleeping", "read")
        assert seen[name]["stack"]["cut"] is None
    assert rows(seen["deep"]) == deep[:32] + deep[-96:]
    assert seen["deep"]["stack"]["cut"] == {"at": 32, "frames": len(deep) - 128}
    assert not seen["deep"]["stack"]["lacks_outer_frames"]
    assert rows(seen["absurd"]) == absurd[-128:]
    assert seen["absurd"]["stack"]["lacks_outer_frames"]
    assert functions(seen["coroutine"], is_library=False) == ["coroutine"] * 4 + ["park"]


@pytest.mark.parametrize("version", ["3.14"], indirect=True)
def test_a_signal_gives_the_native_frames_of_the_gils_holder(version, tmp_path):
    with scenario(python(version), "hold_the_gil", cwd=tmp_path) as subject:
        subject.once(is_in_regex, native=NONE)
        seen = subject.once(lambda it: "sre_" in " ".join(functions(it["main"])), native=ALL)
    assert is_in_regex(seen)
    assert not any("PyEval" in it for it in functions(seen["main"]))


def test_a_running_thread_shows_only_stacks_that_it_has_had(version, tmp_path):
    start = ["<module>", "spinning", "spin"]
    real = [start + rest for rest in ([], ["leaf"], ["spinner"], ["spinner", "leaf"])]
    with scenario(python(version), "spinning", cwd=tmp_path) as subject:
        subject.once(lambda it: "spin" in functions(it["main"]), native=NONE)
        stacks = [subject.snapshot(NONE)["main"] for _ in range(40)]
    whole = [functions(it) for it in stacks if not it["stack"]["is_torn"]]
    assert whole
    assert [it for it in whole if it not in real] == []


def test_during_shutdown(version, tmp_path):
    with scenario(python(version), "at_shutdown", cwd=tmp_path) as subject:
        seen = subject.once(
            lambda it: "__del__" in functions(it["main"]) and call_of(it["main"]) == "read",
            native=NONE,
        )
    assert places(seen["main"], language="python") == [("__del__", line_of(SOURCE, "shutdown"))]


def test_in_a_forked_child(version, tmp_path):
    with scenario(python(version), "forked", cwd=tmp_path) as subject:
        seen = subject.once(lambda it: call_of(it["main"]) == "read", native=NONE)
        assert seen["pid"] != subject.process.pid
    assert functions(seen["main"]) == ["<module>", "forked", "park"]


def test_native_frames_follow_those_of_python(version, tmp_path):
    with scenario(python(version), "in_extension", extension(), cwd=tmp_path) as subject:
        calls = lambda it: (call_of(it["main"]), call_of(it["opener"]))
        subject.once(lambda it: calls(it) == ("read", "openat"), native=NONE)
        seen = subject.snapshot()
    assert places(seen["main"], is_library=False)[1:] == [
        ("in_extension", line_of(SOURCE, "extension")),
        ("outer", line_of("extension.c", "outer")),
        ("inner", line_of("extension.c", "inner")),
    ]
    assert "read" in functions(seen["main"])[-1] or "syscall" in functions(seen["main"])[-1]
    assert not any("PyEval" in it for it in functions(seen["main"]))
    assert seen["opener"]["sleeps_in"]["file"] == str(tmp_path / "shard")
    assert not any(it["holds_gil"] for it in seen["threads"])


@pytest.mark.parametrize("version", ["3.13"], indirect=True)
@pytest.mark.parametrize(
    ("word", "value", "reason"),
    [
        (0, 0, "not laid out"),
        (2, 1, "free-threaded"),
        (30, 24, "not laid out"),
        (39, 64, "not laid out"),
    ],
    ids=["cookie", "free-threaded", "code", "first line"],
)
def test_another_layout_gives_no_python_frames(version, word, value, reason, tmp_path):
    with scenario(python(version), "other_layout", str(word), str(value), cwd=tmp_path) as subject:
        subject.once(lambda it: call_of(it["main"]) == "read", native=NONE)
        seen = subject.snapshot()
    assert any(reason in gap.get("python_frames", "") for gap in seen["gaps"])
    assert functions(seen["main"], language="python") == []
    assert any("PyEval" in it for it in functions(seen["main"]))


@pytest.mark.parametrize("version", ["3.12"], indirect=True)
def test_thousands_of_threads_are_cut(version, tmp_path):
    with scenario(python(version), "crowd", cwd=tmp_path) as subject:
        subject.once(is_in_regex, native=NONE)
        seen = subject.snapshot(NONE)
    assert len(seen["threads"]) == 512
    assert seen["threads_cut"] >= 2002 - 512
    assert seen["asker"]


def test_asking_all_the_time_changes_nothing(version, tmp_path):
    with scenario(python(version), "churn", extension(), cwd=tmp_path) as subject:
        count, names, due = 0, set(), time.monotonic()
        # The program exits under the last questions. Most go without symbols, to keep the pace.
        while snapshot := subject.snapshot(native=int(count % 50 == 49), timeout_ms=300):
            assert SECRET not in subject.text
            names.update(*(functions(it) for it in snapshot["threads"]))
            count, due = count + 1, due + 0.01
            if count >= 100 and {"churn", "spin", "sleep_in_full"} <= names:
                (tmp_path / "enough").touch()
            else:
                time.sleep(max(0, due - time.monotonic()))
        assert subject.process.wait(30) == 0
    digest = hashlib.sha256(json.dumps(list(range(500))).encode()).hexdigest()
    assert json.loads((tmp_path / "result.json").read_text()) == {"early": 0, "digests": [digest]}
