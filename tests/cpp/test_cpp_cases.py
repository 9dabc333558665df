"""Runs each TEST in cases/ in a process of its own, under the sanitizers."""

import pytest

from native_support import cases_in, run_case


@pytest.mark.parametrize("name", cases_in("cpp"))
def test_case(name):
    result = run_case("cpp", name)
    assert result.returncode == 0, result.stderr


def test_a_late_failure_is_not_lost():
    result = run_case("cpp", "a_failure_that_comes_too_late_is_printed_and_not_thrown")
    assert result.stderr.splitlines() == [
        f"unhang: a producer failed after its stream had ended: {text}"
        for text in ("ShardError: corrupt shard", "no such file")
    ] + ['unhang: queue "queue" failed, and nobody collected the error: in time']


def test_an_exception_from_a_sources_interrupt_is_printed():
    result = run_case("cpp", "an_interrupt_may_throw")
    assert result.stderr == "unhang: a source's interrupt failed: ShardError: corrupt shard\n"
