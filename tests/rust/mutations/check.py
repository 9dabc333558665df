"""Runs the loom models, then shows that each one fails when the code is broken on purpose.

NAME.patch in this folder breaks the code that the model `loom_NAME` checks. The patches are applied
to a copy, one at a time. With --intact, only the models run.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
COPY = ROOT / "build/loom"


def copy_crate():
    shutil.rmtree(COPY / "src", ignore_errors=True)
    # With fresh timestamps, as cargo goes by them.
    for folder in ("src", "benches", "include", "bindings/mpi", "bindings/cpp"):
        shutil.copytree(ROOT / folder, COPY / folder, copy_function=shutil.copy, dirs_exist_ok=True)
    for name in ("Cargo.toml", "Cargo.lock", "build.rs"):
        shutil.copy(ROOT / name, COPY)


def cargo_test(*arguments):
    env = os.environ | {"RUSTFLAGS": "--cfg loom", "CARGO_TARGET_DIR": str(COPY / "target")}
    command = ["cargo", "test", "--locked", "--lib", *arguments]
    return subprocess.run(command, cwd=COPY, env=env, capture_output=True, text=True, timeout=600)


def apply(patch, *options):
    # Outside any repository, git apply is a plain patch tool.
    env = os.environ | {"GIT_CEILING_DIRECTORIES": str(COPY.parent)}
    subprocess.run(["git", "apply", *options, patch], cwd=COPY, env=env, check=True)


def main():
    copy_crate()
    intact = cargo_test("loom_")
    if intact.returncode != 0:
        sys.exit(intact.stdout + intact.stderr)
    models = sorted(re.findall(r"::loom_(\w+) \.\.\. ok", intact.stdout))
    patched = sorted(patch.stem for patch in HERE.glob("*.patch"))
    if not models or models != patched:
        sys.exit(f"each model needs a patch, and each patch a model: {set(models) ^ set(patched)}")
    if "--intact" in sys.argv:
        return print(f"{len(models)} loom models pass")
    for name in models:
        apply(HERE / f"{name}.patch")
        broken = cargo_test(f"loom_{name}")
        if "running 1 test" not in broken.stdout or broken.returncode == 0:
            sys.exit(f"{broken.stdout}{broken.stderr}\nloom_{name} did not catch its mutation")
        apply(HERE / f"{name}.patch", "--reverse")
        print(f"loom_{name}: passes, and fails when the code is broken", flush=True)


if __name__ == "__main__":
    main()
