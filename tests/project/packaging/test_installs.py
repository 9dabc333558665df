"""unhang installs from a wheel, an sdist and a git URL, and runs outside the checkout."""

import sys

import pytest
from installing import BUILD_TIMEOUT, OUTSIDE, for_a_build, use_a_wheel, use_sources

from support import ROOT, run_ok

pytestmark = pytest.mark.timeout(BUILD_TIMEOUT)


def build(kind, folder, env):
    command = [sys.executable, "-m", "build", kind, "--outdir", folder / "dist", ROOT]
    run_ok(command, env=env, timeout=BUILD_TIMEOUT)
    (built,) = (folder / "dist").iterdir()
    return built


def test_a_wheel_serves_python_and_cmake(tmp_path):
    wheel = build("--wheel", tmp_path, for_a_build())
    assert "-cp310-abi3-" in wheel.name
    use_a_wheel(wheel, tmp_path)


@pytest.mark.tooling
def test_an_sdist_installs(tmp_path):
    use_sources(build("--sdist", tmp_path, OUTSIDE), tmp_path)


@pytest.mark.tooling
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_git_url_installs(tmp_path):
    commit = run_ok(["git", "-C", ROOT, "rev-parse", "HEAD"]).stdout.strip()
    use_sources(f"git+{ROOT.as_uri()}@{commit}", tmp_path)
