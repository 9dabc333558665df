"""Starts real ranks (rank.c) by hand, and talks to them."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import time
from pathlib import Path

from support import EMULATOR, ROOT, clean_env, kill_tree, run_ok, wait_until

OK, CANCELLED, TIMEOUT, FAILED, INVALID, UNAVAILABLE, FORKED, STOP = 0, 2, 3, 4, 5, 6, 8, 10
EXIT_FAILED, EXIT_FOLLOWED, EXIT_STALLED = 1, 75, 124
COLLECTIVE, BACKGROUND, SURVIVES_ERRORS = 1, 2, 4
PATIENCE = 30
# No busy machine then cuts short a rank's last words, or the wait for all to print them.
UNHURRIED = {"UNHANG_LAST_WORDS": PATIENCE, "UNHANG_NOTICE": PATIENCE}


def build_rank(folder):
    """Compiles rank.c against a fresh build of the library."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
    target /= os.environ.get("CARGO_BUILD_TARGET", "")
    run_ok(["cargo", "build", "--locked"], cwd=ROOT, timeout=600)
    library = folder / "libunhang.so.0"
    library.write_bytes((target / "debug" / "libunhang.so").read_bytes())
    program = folder / "rank"
    flags = ["-Wall", "-Wextra", "-Werror", "-pthread", f"-Wl,-rpath,{folder}"]
    run_ok(
        [
            os.environ.get("CC", "cc"),
            *flags,
            "-I",
            ROOT / "include",
            Path(__file__).with_name("rank.c"),
            library,
            "-o",
            program,
        ]
    )
    return program


class Rank:
    def __init__(self, command, env, log, stderr=None):
        self.log = log
        self.heard = []
        self._unread = b""
        self._next = 0
        with log.open("wb") as errors:
            self.process = subprocess.Popen(
                command, env=env, cwd=log.parent, bufsize=0,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr or errors,
            )  # fmt: skip

    def send(self, *commands):
        self.process.stdin.write("".join(f"{command}\n" for command in commands).encode())

    def _read(self, timeout):
        """Takes in more lines. False means that the output has ended."""
        waiting = select.poll()
        waiting.register(self.process.stdout)
        ready = waiting.poll(timeout * 1000)
        assert ready, f"the rank is silent after {self.heard}\n{self.errors}"
        data = self.process.stdout.read(65536)
        *lines, self._unread = (self._unread + data).split(b"\n")
        self.heard += [
            (word, int(number)) for word, number in (line.decode().split() for line in lines)
        ]
        return bool(data)

    def expect(self, word):
        """The number in the next line that starts with `word`."""
        while True:
            while self._next == len(self.heard):
                assert self._read(PATIENCE), f"the rank ended before {word!r}\n{self.errors}"
            said, number = self.heard[self._next]
            self._next += 1
            if said == word:
                return number

    def do(self, command):
        self.send(command)
        return self.expect(command.split()[0])

    def wait(self, timeout=PATIENCE):
        while self._read(timeout):
            pass
        return self.process.wait(timeout)

    def signal(self, number):
        self.process.send_signal(number)

    def stop(self):
        self.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def catches(self, number):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return bool(int(status.split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1)

    @property
    def is_alive(self):
        return self.process.poll() is None

    @property
    def errors(self):
        return self.log.read_text(errors="replace")

    @property
    def last_cause(self):
        """The line that says why it stops, or the last correction of that."""
        return [line for line in self.errors.splitlines() if " stops" in line][-1]

    @property
    def hooks(self):
        return [word for word, _ in self.heard if word in ("clean", "abort", "save")]

    def close(self):
        kill_tree(self.process)
        self.process.stdin.close()
        self.process.stdout.close()


class Cluster:
    """The ranks of one test. They meet in a directory, and none outlives it."""

    def __init__(self, program, folder):
        self.program = program
        self.folder = folder
        self.rendezvous = folder / "rendezvous"
        self.started = []

    def start(self, rank=0, size=1, prefix=(), stderr=None, **env):
        env = {"RANK": rank, "WORLD_SIZE": size, "UNHANG_RENDEZVOUS": self.rendezvous} | env
        log = self.folder / f"{len(self.started)}-rank{rank}.log"
        self.started.append(Rank([*prefix, *EMULATOR, self.program], clean_env(**env), log, stderr))
        return self.started[-1]

    def job(self, size=4, each=lambda rank: {}, **env):
        """Ranks that have entered their guards and joined the lifeline."""
        ranks = [self.start(rank, size, **(env | each(rank))) for rank in range(size)]
        enter(ranks)
        return ranks

    def card_file(self, rank):
        (path,) = self.rendezvous.glob(f"*-{rank}.card")
        return path

    def card(self, rank):
        return json.loads(self.card_file(rank).read_text().split(" ", 1)[1])

    def close(self):
        for rank in self.started:
            rank.close()


class Mortals(Cluster):
    """Ranks that write a report, and take their time over a death."""

    def start(self, rank=0, size=1, **options):
        usual = {"UNHANG_REPORT": "report.json", "UNHANG_GRACE": 0} | UNHURRIED
        usual["UNHANG_NAME_SENDERS"] = 1
        return super().start(rank, size, **(usual | options))

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())


def tell(ranks, *commands):
    for rank in ranks:
        rank.send(*commands)


def all_do(ranks, command):
    tell(ranks, command)
    return [rank.expect(command.split()[0]) for rank in ranks]


def enter(ranks):
    assert set(all_do(ranks, "enter")) == {OK}
    assert set(all_do(ranks, f"lifeline {PATIENCE * 1000}")) == {OK}, ranks[0].errors


def settle(ranks):
    """Waits for a moment at which all of their threads sleep, so that none is opening a file."""

    def look():
        files = [it for rank in ranks for it in Path(f"/proc/{rank.process.pid}/task").iterdir()]
        pattern = r"State:\s+(\S).*\nvoluntary_ctxt_switches:\s+(\d+)"
        return [re.search(pattern, (it / "status").read_text(), re.S).groups() for it in files]

    def is_still():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return (first := look()) == look() and all(state == "S" for state, _ in first)

    wait_until(is_still, "the set-up to end")


def statuses(ranks):
    return [rank.wait() for rank in ranks]


def without(ranks, *numbers):
    return [rank for number, rank in enumerate(ranks) if number not in numbers]


def wait_for_words(ranks, words):
    wait_until(lambda: all(words in rank.errors for rank in ranks), f"the words {words!r}")


def wait_for_hold(ranks):
    """Until each knows of a section, which shows in that it holds SIGTERM."""
    wait_until(lambda: all(rank.catches(signal.SIGTERM) for rank in ranks), "the hold")


def assert_ends_well(ranks, *, quietly=True):
    tell(ranks, "finish", "free", "exit 0")
    for rank in ranks:
        assert rank.wait() == 0, rank.errors
        assert rank.hooks[-1] == "clean"
        assert rank.errors == "" or not quietly, rank.errors


def assert_all_follow(ranks, cause):
    for rank in ranks:
        assert rank.wait() == EXIT_FOLLOWED, rank.errors
        assert rank.errors.count(cause) == 1, rank.errors
        assert "clean" not in rank.hooks


def assert_stay_alive(ranks, seconds):
    """That nothing happens can only be shown by waiting."""
    time.sleep(seconds)
    assert [rank.errors for rank in ranks if not rank.is_alive] == []
