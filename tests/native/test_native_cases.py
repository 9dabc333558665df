"""Runs each TEST in c/ and cpp/ in a process of its own, under the sanitizers."""

import pytest
from native_support import cases_in, run_case


@pytest.mark.parametrize(
    ("language", "name"),
    [(language, name) for language in ("c", "cpp") for name in cases_in(language)],
)
def test_case(language, name):
    result = run_case(language, name)
    assert result.returncode == 0, result.stderr


def test_a_late_failure_is_not_lost():
    result = run_case("cpp", "a_failure_that_comes_too_late_is_printed_and_not_thrown")
    assert result.stderr.splitlines() == [
        f"unhang: a producer failed after its stream had ended: {text}"
        for text in ("ShardError: corrupt shard", "no such file")
    ]


def test_the_sanitizers_see_a_leak():
    with pytest.raises(AssertionError, match="LeakSanitizer"):
        run_case("c", "leak_on_purpose")
