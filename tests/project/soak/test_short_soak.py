import sys
from pathlib import Path

import pytest

from support import run_ok


@pytest.mark.timeout(300)
def test_a_short_soak_finds_nothing():
    result = run_ok(
        [sys.executable, Path(__file__).with_name("soak.py"), "--count", 20], timeout=280
    )
    assert result.stdout.count(": 0 went wrong") == 5
