"""Asks jobs with `unhang status`, and reads its answers."""

import json
import re
import socket
import time
from pathlib import Path

from support import ROOT, run, run_ok

# On the socket: the magic word, then "this process" or "its job", and "stacks".
REQUEST, JOB_REQUEST = b"unhang\x01\x01", b"unhang\x00\x01"


def build_command(library):
    """Compiles the native program beside the library."""
    program, source = library.with_name("unhang"), ROOT / "bindings/command/main.c"
    flags = ["-Wall", "-Wextra", "-Werror", "-I", ROOT / "include", "-Wl,-rpath,$ORIGIN"]
    run_ok(["cc", *flags, source, library, "-o", program])
    return program


class Asker:
    def __init__(self, *command):
        self.command = [*command, "status"]

    def run(self, *arguments):
        return run([*self.command, *arguments])

    def text(self, pid, *arguments):
        return run_ok([*self.command, "--pid", pid, *arguments]).stdout

    def json(self, pid, *arguments):
        return json.loads(self.text(pid, "--json", *arguments))

    def until(self, pid, condition, *arguments, patience=40):
        """The first answer that meets `condition`, as ranks take a moment to reach their places."""
        end = time.monotonic() + patience
        while True:
            result = self.run("--pid", pid, "--json", *arguments)
            if result.returncode == 0 and condition(answer := json.loads(result.stdout)):
                return answer
            assert time.monotonic() < end, self.text(pid, "--full", *arguments)

    def text_with(self, pid, pattern, *arguments, patience=40):
        """The first text that has `pattern`, as a rank leaves out what it cannot read in time."""
        end = time.monotonic() + patience
        while not re.search(pattern, text := self.text(pid, *arguments)):
            assert time.monotonic() < end, text
        return text


def ranks_in(answer, function, line=None):
    """The ranks that have a thread in this function."""
    is_it = lambda frame: function in frame["function"] and line in (None, frame["line"])
    groups = [group for group in answer["groups"] if any(map(is_it, group["stack"]))]
    return sorted({rank for group in groups for rank in group["ranks"]})


def line_of(path, mark):
    (line,) = (at for at, text in enumerate(path.read_text().splitlines(), 1) if mark in text)
    return line


def socket_name(pid):
    table = Path("/proc/net/unix").read_text(errors="replace")
    return "\0" + re.search(rf"@(unhang/1/\d+/{pid}/\S+)", table)[1]


def connect(pid):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(30)
    client.connect(socket_name(pid))
    return client


def read_to_end(client):
    with client, client.makefile("rb") as stream:
        try:
            return stream.read()
        except ConnectionResetError:
            return b""
