"""Runs each TEST in cases/ in a process of its own, under the sanitizers."""

import pytest

from native_support import cases_in, run_case


@pytest.mark.parametrize("name", cases_in("c"))
def test_case(name):
    result = run_case("c", name)
    assert result.returncode == 0, result.stderr


def test_the_sanitizers_see_a_leak():
    with pytest.raises(AssertionError, match="LeakSanitizer"):
        run_case("c", "leak_on_purpose")
