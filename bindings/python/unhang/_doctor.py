"""What Python adds to `unhang doctor`: its own version, torch, and the table of patches.

torch can hang or crash as it loads, so it is asked in a child process with a time limit.
"""

from __future__ import annotations

import importlib.util
import platform
import subprocess
import sys

from unhang._patches import table

_TIME_LIMIT = 60

_ASK_TORCH = """
import torch, torch.distributed as dist
names = ("gloo", "nccl", "mpi") if dist.is_available() else ()
backends = [name for name in names if getattr(dist, f"is_{name}_available")()]
built = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
lost = ""
if "gloo" in backends and not hasattr(torch._C._distributed_c10d, "_dump_fr_trace_json"):
    lost = "; Gloo has no flight recorder, so a mismatch in DDP or an async call is not named"
print(f"{torch.__version__}, {built}, backends: {' '.join(backends) or 'none'}{lost}")
"""


def findings() -> str:
    has_torch = importlib.util.find_spec("torch") is not None
    found = {
        "python": f"{platform.python_version()} ({sys.executable})",
        "torch": _ask(sys.executable, "-c", _ASK_TORCH) if has_torch else "not installed",
    }
    lines = "".join(f"{name:<10} {text}\n" for name, text in found.items())
    return lines + "".join(map(_describe_patch, table.rows()))


def _describe_patch(patch: table.Patch) -> str:
    bounds = (("from", patch.since), ("before", patch.until))
    releases = "".join(f" {word} {'.'.join(map(str, bound))}" for word, bound in bounds if bound)
    return (
        f"{'changes':<10} {patch.target.replace(':', '.')}{releases}"
        f" (tested with {patch.package} {table.TESTED[patch.package]})\n"
        f"{'':<12} {patch.reason}\n"
        f"{'':<12} without it, {patch.lost}\n"
    )


def _ask(*command: str) -> str:
    """The first line of a program's answer that has a number in it, or why there is none."""
    try:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        return f"no answer within {_TIME_LIMIT} s"
    except OSError as why:
        return f"cannot be run: {why}"
    if answer.returncode != 0:
        last_words = answer.stderr.strip().rpartition("\n")[2]
        return f"failed with status {answer.returncode}: {last_words}"
    numbered = (line for line in answer.stdout.splitlines() if any(map(str.isdigit, line)))
    return " ".join(next(numbered, "no version given").split())
