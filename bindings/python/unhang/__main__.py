"""The `unhang` command. Each subcommand parses its own arguments."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from collections.abc import Callable

import unhang
from unhang import _native

USAGE = """\
usage: unhang run SCRIPT [ARGS...]   run a script or a program under the guard
       unhang status [OPTIONS]       show where every rank of a running job is
       unhang doctor                 show what unhang finds on this machine
       unhang --cmake-dir | --include-dir | --library | --version

`unhang COMMAND --help` says more."""

_ANSWERS: dict[str, Callable[[], str]] = {
    "--cmake-dir": unhang.get_cmake_dir,
    "--include-dir": unhang.get_include,
    "--library": unhang.get_library,
    "--version": lambda: f"unhang {unhang.__version__}",
    "--help": lambda: USAGE,
    "-h": lambda: USAGE,
}


def _run_if_native(words: list[str]) -> int:
    """Becomes the program that `words` name, or says why it cannot. Negative for a script."""
    # Python ignores these two, and the program would inherit that.
    earlier = {it: signal.signal(it, signal.SIG_DFL) for it in (signal.SIGPIPE, signal.SIGXFSZ)}
    status = _native.command(tuple(map(os.fsencode, ["run", "--unless-python", *words])), b"")
    for number, handler in earlier.items():
        signal.signal(number, handler)
    return status


def main(argv: list[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    # torch.distributed.launch and DeepSpeed put this straight after the module's name.
    if command.startswith(("--local-rank=", "--local_rank=")) and rest:
        command, rest = rest[0], [command, *rest[1:]] if rest[0] == "run" else rest[1:]
    if command == "run":
        status = _run_if_native(rest) if argv is None else -1
        return status if status >= 0 else int(importlib.import_module("unhang._run").main(rest))
    if command in ("status", "doctor"):
        is_checkup = command == "doctor" and not rest
        findings = importlib.import_module("unhang._doctor").findings() if is_checkup else ""
        words = tuple(map(os.fsencode, [command, *rest]))
        # Python's handler would wait for the end of `--seconds`.
        if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        return _native.command(words, findings.encode(errors="backslashreplace"))
    if command in _ANSWERS and not rest:
        print(_ANSWERS[command]())
        return 0
    unknown = rest[0] if command in _ANSWERS else command
    problem = f"unknown argument {unknown!r}" if unknown else "a command is missing"
    print(f"unhang: {problem}\n{USAGE}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
