"""An exit that waits for a job says which and where, and Ctrl-C ends the wait."""

import contextlib
import re
import signal
import subprocess
import sys

from support import clean_env, kill_tree, wait_until

SCRIPT = """
import atexit, os, signal, sys, threading, time, unhang
signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner may have it ignored.
def write_shard():
    os.read(0, 1)
    print("saved")
def save():
    write_shard()
pool = unhang.Pool(2, "saves")
"""
CASES = {
    "script": "pool.submit(save); pool.submit(time.sleep, 600); pool.submit(print); sys.exit(3)",
    "atexit": "atexit.register(pool.submit, save)",
    "behind a map": (
        "started = threading.Barrier(3)\n"
        "def decode(item): started.wait(); os.read(0, 1)\n"
        "items = pool.map(decode, range(2)); started.wait(); pool.submit(print)"
    ),
    "own handler": (
        "signal.signal(signal.SIGINT, lambda *_: os.write(2, b'noted\\n')); pool.submit(save)"
    ),
    "stop signal": "unhang.guard(stop_signals=['INT']); pool.submit(save)",
    "async save": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from unhang._patches import async_saves\n"
        "async_saves._tracking(ThreadPoolExecutor)().submit(lambda no_dist: save(), no_dist=True)\n"
        "async_saves.wait_for_async_saves()"
    ),
    "slow": "signal.signal(signal.SIGINT, lambda *_: None); pool.submit(save)",
}
STACK = r'\n  File "<string>", line 8, in save\n  File "<string>", line 5, in write_shard\n'


class Exiting:
    def __init__(self, stack, folder, name):
        self.log = folder / name
        with self.log.open("w") as log:
            self.process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-c", SCRIPT + CASES[name]],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=clean_env(),
                )
            )
        stack.callback(kill_tree, self.process)

    def says(self, words):
        wait_until(lambda: words in self.log.read_text(), f"{words!r} from {self.log.name}", 60)
        return self.log.read_text()

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def gives_up(self):
        self.interrupt()
        status = self.process.wait(60)
        assert self.log.read_text().count("\nKeyboardInterrupt") == 1
        assert self.log.read_text().count("the exit has waited") == 1
        return status


def test_the_job_is_named_with_its_stack_and_ctrl_c_ends_the_wait(tmp_path):
    with contextlib.ExitStack() as stack:
        # Side by side, as each is silent for four seconds.
        cases = {name: Exiting(stack, tmp_path, name) for name in CASES}
        said = {name: case.says("Ctrl-C gives up.") for name, case in cases.items()}

        heading = 'unhang: the exit has waited 4 s for {} of pool "saves". Ctrl-C gives up.\n'
        assert said["script"].startswith(heading.format("3 jobs"))
        assert re.search(r"Thread 'saves_\d' is in \w*(sleep|select)\w*\(\):", said["script"])
        for name in ("script", "atexit", "own handler", "stop signal"):
            assert re.search(
                rf"'saves_\d' runs save, and is in read\(\) of \S+:{STACK}", said[name]
            )
        assert said["atexit"].startswith(heading.format("a job"))
        assert said["atexit"].count("Thread ") == 1  # The idle worker is left out.
        assert re.search(r"Thread 'saves_\d', 'saves_\d' runs decode", said["behind a map"])

        assert cases["script"].gives_up() == 3
        assert cases["atexit"].gives_up() == cases["behind a map"].gives_up() == 0
        for name in ("own handler", "stop signal", "slow"):
            cases[name].interrupt()
            cases[name].says("Another Ctrl-C gives up.")
        assert "noted\n" in cases["own handler"].log.read_text()
        assert cases["own handler"].gives_up() == cases["stop signal"].gives_up() == 0
        assert re.match(rf"unhang: .* 4 s for an async_save.*{STACK}", said["async save"], re.S)
        for name in ("slow", "async save"):
            assert cases[name].process.communicate(b"x", timeout=60)[0] == b"saved\n"
            assert cases[name].process.returncode == 0
