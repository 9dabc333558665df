"""The interfaces match their records, and the check lets additions through and nothing else."""

import shutil
import sys

import pytest

from support import ROOT, run, run_ok

SCRIPT = ROOT / "scripts/interfaces.py"


def test_nothing_recorded_was_removed_or_changed():
    report = run_ok([sys.executable, SCRIPT], timeout=110).stdout
    assert report.count("facts hold") == 2
    if "was not checked" in report:
        pytest.skip(f"the rest holds, but:\n{report}")


SAMPLES = {
    "api.h": """
#include <stddef.h>
#include <stdint.h>
#define UNHANG_LIMIT 16
typedef void (*unhang_fn)(void *context);
typedef struct unhang_options { size_t size; int32_t low; int32_t high; } unhang_options;
typedef struct unhang_pair { int32_t first; } unhang_pair;
int32_t unhang_open(const unhang_options *options, int64_t timeout_ms);
""",
    "api.c": "void unhang_open(void) {}",
    "soname": "libunhang.so.0",
    "sample/__init__.py": """
class Queue(Exception):
    def __init__(self, size=16):
        self.name = ""
    def get(self, block, timeout=None, *, quiet=False): pass
    def __iter__(self): pass
def submit(function, /, *args, **kwargs): pass
""",
    "sample/torch.py": "def guard(): pass",
    "sample/text.py": "def write(end=chr(10), separator=': ('): pass",
}


def check(folder, only, *flags, edits=()):
    """Builds the sample with each (old, new) of `edits` made, and runs the script on it."""
    assert all(any(old in text for text in SAMPLES.values()) for old, _ in edits)
    (folder / "sample").mkdir(exist_ok=True)
    for name, text in SAMPLES.items():
        for old, new in edits:
            text = text.replace(old, new)
        (folder / name).write_text(text)
    if only == "abi":
        soname = f"-Wl,-soname,{(folder / 'soname').read_text()}"
        run_ok(["cc", "-shared", "-fPIC", soname, "api.c", "-o", "api.so"], cwd=folder)
    places = ["--records", "records", "--header", "api.h", "--library", "api.so"]
    command = [sys.executable, "-B", SCRIPT, "--only", only, "--package", "sample", *places, *flags]
    return run(command, cwd=folder, env={"PYTHONPATH": folder})


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    assert "is missing" in check(folder, "python").stderr
    for only in ("abi", "python"):
        assert check(folder, only, "--record").returncode == 0
    return folder / "records"


@pytest.fixture
def folder(original, tmp_path):
    shutil.copytree(original, tmp_path / "records")
    return tmp_path


ADDITIONS = {
    "abi": [
        ("int32_t high;", "int32_t high; const char *name;"),
        ("#define UNHANG_LIMIT 16", "#define UNHANG_LIMIT (8 + 8)\n#define UNHANG_NEW 1"),
        ("int64_t timeout_ms);", "int64_t renamed); void unhang_new(void);"),
        ("(void) {}", "(void) {} void unhang_new(void) {}"),
    ],
    "python": [
        ("block, timeout=None, *, quiet=False", "block=True, timeout=None, quiet=False, new=1"),
        ("function, /, *args,", "renamed, /, *args, new=1,"),
        ("def guard(): pass", "def guard(**options): pass\ndef new(needed): pass"),
    ],
}


@pytest.mark.parametrize("only", ADDITIONS)
def test_additions_pass_and_are_held_once_recorded(folder, only):
    result = check(folder, only, edits=ADDITIONS[only])
    assert result.returncode == 0, result.stderr
    assert " 0 are new" not in result.stdout
    assert check(folder, only, "--record", edits=ADDITIONS[only]).returncode == 0
    assert "was removed" in check(folder, only).stderr


@pytest.mark.parametrize(
    ("only", "old", "new", "complaint"),
    [
        ("abi", "unhang_open", "unhang_start", "function unhang_open was removed"),
        ("abi", "int64_t timeout", "int32_t timeout", "function unhang_open was changed"),
        ("abi", "(void *context)", "(void *context, int n)", "type unhang_fn was changed"),
        ("abi", "LIMIT 16", "LIMIT 17", "constant UNHANG_LIMIT was changed"),
        ("abi", "low; int32_t high", "high; int32_t low", "unhang_options.low was changed"),
        ("abi", "int32_t low", "uint32_t low", "unhang_options.low was changed"),
        ("abi", "high;", "high; int32_t odd;", "implicit padding at its end"),
        ("abi", "high;", "high; char odd; void *next;", "implicit padding before next"),
        ("abi", "first;", "first; int32_t second;", "struct unhang_pair was changed"),
        ("abi", "so.0", "so.1", "soname was changed"),
        ("abi", "void unhang_open(void) {}", "", "declared but not exported"),
        ("abi", "(void) {}", "(void) {} int stray;", "stray is exported but not declared"),
        ("python", "def guard", "def _guard", "sample.torch.guard was removed"),
        ("python", "def __iter__", "def items", "Queue.__iter__ was removed"),
        ("python", "self.name", "self._name", "Queue.name was removed"),
        ("python", "(Exception)", "", "is a Exception> was removed"),
        ("python", "size=16", "size=32", "sample.Queue was changed"),
        ("python", "size=16", "size", "sample.Queue was changed"),
        ("python", "size=16", "*, size=16", "sample.Queue was changed"),
        ("python", "block,", "wait,", "Queue.get was changed"),
        ("python", "block,", "block, new=1,", "Queue.get was changed"),
        ("python", "quiet=False", "quiet=False, needed", "Queue.get was changed"),
        ("python", "/, *args", "/, new=1, *args", "sample.submit was changed"),
        ("python", ", **kwargs", "", "sample.submit was changed"),
    ],
)
def test_a_break_fails_and_is_named(folder, only, old, new, complaint):
    result = check(folder, only, edits=[(old, new)])
    assert result.returncode == 1
    assert complaint in result.stderr


def test_recording_hides_no_break_unless_told_to(folder):
    edits = [("size=16", "size=32")]
    assert check(folder, "python", "--record", edits=edits).returncode == 1
    assert check(folder, "python").returncode == 0
    assert check(folder, "python", "--record", "--allow-breaks", edits=edits).returncode == 0
    assert check(folder, "python").returncode == 1


def test_a_module_whose_dependency_is_missing_is_reported_and_cannot_be_recorded(folder):
    edits = [("def guard(): pass", "import not_installed")]
    assert "sample.torch was not checked" in check(folder, "python", edits=edits).stdout
    assert "cannot be recorded" in check(folder, "python", "--record", edits=edits).stderr
