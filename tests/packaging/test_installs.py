"""unhang installs from a wheel, an sdist and a git URL, and runs outside the checkout."""

import sys

import pytest
from installing import BUILD_TIMEOUT, OUTSIDE, install, use_a_wheel, use_from_python

from support import ROOT, run_ok

pytestmark = pytest.mark.timeout(BUILD_TIMEOUT)

# These test the packaging. scripts/dist.sh tests optimised builds.
UNOPTIMISED = "--config-settings=cmake.build-type=Debug"


def build(kind, folder, *options):
    command = [sys.executable, "-m", "build", kind, "--outdir", folder / "dist", *options, ROOT]
    run_ok(command, env=OUTSIDE, timeout=BUILD_TIMEOUT)
    (built,) = (folder / "dist").iterdir()
    return built


def test_a_wheel_serves_python_and_cmake(tmp_path):
    wheel = build("--wheel", tmp_path, "--config-setting=cmake.build-type=Debug")
    assert "-cp310-abi3-" in wheel.name
    use_a_wheel(wheel, tmp_path)


def test_an_sdist_installs(tmp_path):
    sdist = build("--sdist", tmp_path)
    use_from_python(install(sdist, tmp_path, "--no-cache-dir", UNOPTIMISED), tmp_path)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_installs(tmp_path):
    commit = run_ok(["git", "-C", ROOT, "rev-parse", "HEAD"]).stdout.strip()
    url = f"git+{ROOT.as_uri()}@{commit}"
    use_from_python(install(url, tmp_path, "--no-cache-dir", UNOPTIMISED), tmp_path)
