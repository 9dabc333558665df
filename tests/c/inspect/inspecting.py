"""Runs a program that has asker.c loaded, and asks it for snapshots of itself."""

import contextlib
import functools
import json
import re
import subprocess
from pathlib import Path

from native_support import BUILD, CC, link_flags
from support import ROOT, clean_env, kill_tree, run_ok, wait_until

HERE = Path(__file__).parent
NONE, SLEEPING, ALL = range(3)
VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]


def python(version):
    return (ROOT / "build" / "env" / "pythons" / version).resolve()


@functools.cache
def built(name, source, *flags, compiler=CC):
    (BUILD / "inspect").mkdir(parents=True, exist_ok=True)
    run_ok([compiler, HERE / source, *flags, "-o", BUILD / "inspect" / name])
    return BUILD / "inspect" / name


def asker():
    return built("asker.so", "asker.c", "-shared", "-fPIC", "-pthread", "-g", *link_flags())


def line_of(source, mark):
    """The line of a test's source that ends in a comment with this mark."""
    lines = (HERE / source).read_text().splitlines()
    [found] = [at for at, line in enumerate(lines, 1) if re.search(rf"(#|//) {mark}$", line)]
    return found


def places(thread, **wanted):
    frames = thread["stack"]["frames"]
    return [(it["function"], it["line"]) for it in frames if wanted.items() <= it.items()]


def functions(thread, **wanted):
    return [function for function, _ in places(thread, **wanted)]


def call_of(thread):
    return (thread["sleeps_in"] or {}).get("name")


class Subject:
    def __init__(self, process):
        self.process = process
        self.text = self.last = None

    def snapshot(self, native=SLEEPING, timeout_ms=60_000):
        """None once the program has ended. Threads are also given by name, the first as "main"."""
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.raw.write(f"{native} {timeout_ms}\n".encode())
        self.text = self.process.stdout.readline()
        if not self.text.endswith(b"\n"):
            return None
        self.last = json.loads(self.text)
        threads = self.last["threads"]
        return self.last | {"main" if it["is_main"] else it["name"]: it for it in threads}

    def once(self, condition, **options):
        """The first snapshot for which the condition holds, with the threads that it names."""

        def look():
            snapshot = self.snapshot(**options)
            assert snapshot, f"it ended with {self.process.wait()}"
            with contextlib.suppress(KeyError):
                return condition(snapshot) and snapshot

        try:
            return wait_until(look, "the program to get there", timeout=60)
        except AssertionError:
            print(json.dumps(self.last, ensure_ascii=False)[:20_000])
            raise


@contextlib.contextmanager
def running(*command, cwd, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=clean_env(**env), **pipes) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield Subject(process)
        finally:
            kill_tree(process)


def program(path, *arguments, cwd):
    return running(path, *arguments, cwd=cwd, LD_PRELOAD=asker())


def scenario(interpreter, name, *arguments, cwd):
    """A function of python_scenarios.py, which loads the library by ctypes."""
    return running(interpreter, HERE / "python_scenarios.py", asker(), name, *arguments, cwd=cwd)
