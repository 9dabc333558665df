"""The package on a Python with no GIL. `make test-other-pythons` runs all the other tests there."""

import shutil
import sys
from pathlib import Path

import pytest

import unhang
from support import FREE_THREADED, ROOT, run_ok

STRESS = Path(__file__).with_name("free_threaded_stress.py")
ASK = (
    "import sysconfig as s; print(s.get_path('include'), s.get_config_var('EXT_SUFFIX'), sep='\\n')"
)


def built_for(python, folder):
    """Copies the installed package into `folder`, with an extension for that interpreter."""
    package = folder / "unhang"
    shutil.copytree(Path(unhang.__file__).parent, package, ignore=shutil.ignore_patterns("*.so*"))
    library = Path(unhang.get_library())
    headers, suffix = run_ok([python, "-c", ASK]).stdout.splitlines()
    run_ok(
        [
            *["cc", "-shared", "-fPIC", "-pthread", "-pipe", "-Wall", "-Werror"],
            *["-I", ROOT / "include", "-isystem", headers],
            *sorted((ROOT / "bindings/python/ext").glob("*.c")),
            *[library, "-ldl", f"-Wl,-rpath,{library.parent}", "-o", package / f"_native{suffix}"],
        ],
        timeout=200,
    )
    return folder


@pytest.mark.timeout(400)
def test_threads_that_run_at_once_share_every_kind_of_object(tmp_path):
    python, env = (ROOT / "build/env/pythons/3.14t").resolve(), {}
    if FREE_THREADED:
        python = sys.executable
    elif not python.exists():
        pytest.skip("Python 3.14t is missing: run scripts/environment.sh pythons")
    else:
        env["PYTHONPATH"] = built_for(python, tmp_path)
    ended = run_ok([python, "-Wignore::DeprecationWarning", STRESS], env=env, timeout=180)
    assert (ended.stdout, ended.stderr) == ("GIL: False\n", "")
