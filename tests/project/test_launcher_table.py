"""Each row of the table of launchers is a test, which has `# row:` and its last cell above it."""

import ast
import re

from support import ROOT
from unhang._patches.table import TESTED

MARK = "# row: "
SECTION = (
    (ROOT / "docs/launchers.md")
    .read_text()
    .partition("## How you start your job\n")[2]
    .partition("\n## ")[0]
)


def marked_rows(source):
    """Only the marks that stand straight above a test, or above its decorators."""
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            above = min(each.lineno for each in [node, *node.decorator_list]) - 2
            while lines[above].startswith(MARK):
                yield lines[above].removeprefix(MARK)
                above -= 1


def test_each_row_has_a_test_and_each_mark_a_row():
    _, *rows = re.findall(r"^\| .* \| (.*) \|$", SECTION, re.MULTILINE)
    sources = [path.read_text() for path in ROOT.glob("tests/**/test_*.py")]
    marked = {row for source in sources if MARK in source for row in marked_rows(source)}
    assert rows
    assert sorted(rows) == sorted(marked)


def test_a_mark_counts_only_above_a_test():
    source = f"{MARK}a\ndef helper(): pass\n{MARK}b\n{MARK}c\n@slow\ndef test_it(): pass\n{MARK}d"
    assert sorted(marked_rows(source)) == ["b", "c"]


def test_the_table_states_the_releases_that_the_doctor_does():
    stated = dict(re.findall(r"(\w+)\s(\d+\.\d+)", SECTION))
    shared = stated.keys() & TESTED.keys()
    assert {"torch", "transformers", "lightning", "ray", "jax", "mpi4py"} <= shared
    for package in shared:
        assert stated[package] in re.findall(r"\d+\.\d+", TESTED[package])
