"""Runs a program on a real pseudo-terminal, and works out what a person would see there."""

import contextlib
import os
import re
import select
import struct
import subprocess
import sys
import textwrap
from fcntl import ioctl
from termios import TIOCSWINSZ

from support import clean_env, kill_tree


def render(text):
    """The rows that `text` leaves on a screen. An escape code that is not expected is an error."""
    rows, y, x = [[]], 0, 0
    for count, code, char in re.findall(r"\x1b\[(\d*)([A-Za-z])|(.)", text, re.DOTALL):
        if code == "A":
            y -= int(count)
            assert y >= 0, "the cursor went above the first row"
        elif code == "C":
            x += int(count)
        elif code == "K":
            del rows[y][x:]
        elif char == "\r":
            x = 0
        elif char == "\n":
            y, x = y + 1, 0
            rows += [[]] * (y == len(rows))
        else:
            assert char and char.isprintable(), f"unexpected control code {code or char!r}"
            rows[y] += " " * (x + 1 - len(rows[y]))
            rows[y][x] = char
            x += 1
    return "\n".join("".join(row).rstrip() for row in rows).rstrip().splitlines()


class Terminal:
    """The program can call input() to wait until the test has looked and called proceed()."""

    def __init__(self, master, process):
        self.master, self.process, self.raw = master, process, b""

    def rows(self):
        return render(re.sub(rb"\x1b[\[\d]*$", b"", self.raw).decode(errors="ignore"))

    def read(self):
        assert select.select([self.master], [], [], 30)[0], f"nothing more came: {self.rows()}"
        try:
            self.raw += os.read(self.master, 65536)
        except OSError:
            return False
        return True

    def expect(self, *patterns):
        """Waits until the screen has exactly these rows."""
        while len(rows := self.rows()) != len(patterns) or not all(map(re.match, patterns, rows)):
            assert self.read(), f"the program ended with {rows}"
        return rows

    def proceed(self):
        self.process.stdin.write(b"\n")

    def finish(self):
        while self.read():
            pass
        assert self.process.wait(30) == 0, self.rows()
        return self.rows()


@contextlib.contextmanager
def on_terminal(source, *, columns=80, lines=24, **variables):
    master, slave = os.openpty()
    ioctl(slave, TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
    command = [sys.executable, "-c", "from unhang import progress\n" + textwrap.dedent(source)]
    env = clean_env(**{"TERM": "xterm", "LC_ALL": "C.UTF-8", **variables})
    streams = {"stdin": subprocess.PIPE, "stdout": slave, "stderr": slave}
    with subprocess.Popen(command, env=env, bufsize=0, **streams) as process:
        os.close(slave)
        try:
            yield Terminal(master, process)
        finally:
            kill_tree(process)
            os.close(master)
