"""The package's imports only ever point down, those inside functions too."""

import ast
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "bindings/python/unhang"
# Lowest first. "" is every private module at the top that is not named here.
LAYERS = [
    *["", "_flow", "_progress", "_guard", "_patches"],
    *["__init__", "cuda", "compat", "torch", "lightning", "transformers"],
    *["_run", "_doctor", "__main__"],
]


def imports_of(package):
    """Each module's name, without the package's, and those that it imports when it runs."""
    files = {
        ".".join(path.relative_to(package).with_suffix("").parts): path
        for path in package.rglob("*.py*")
        if path.suffix != ".pyc" and path.name != "py.typed"
    }

    def module(parts):
        names = (".".join(parts), ".".join([*parts, "__init__"]))
        return next((name for name in names if name in files), None)

    def found_in(node, folder):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root, *parts = alias.name.split(".")
                if root == "unhang":
                    yield module(parts)
        elif isinstance(node, ast.ImportFrom):
            parts = node.module.split(".") if node.module else []
            if node.level:
                parts = ["unhang", *folder[: len(folder) - node.level + 1], *parts]
            if parts[0] == "unhang":
                for alias in node.names:
                    yield module([*parts[1:], alias.name]) or module(parts[1:])
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
            yield from found_in(child, folder)

    return {
        name: set(found_in(ast.parse(path.read_text()), name.split(".")[:-1]))
        for name, path in files.items()
    }


def layer(name):
    if name in ("_patches.table", "_patches.apply", "_patches.imports"):
        return 0
    top, _, rest = name.partition(".")
    return LAYERS.index(top if rest or top in LAYERS or not top.startswith("_") else "")


def pointing_up(imports):
    return [(a, b) for a, found in imports.items() for b in found if layer(b) > layer(a)]


def test_no_import_points_up_or_closes_a_circle():
    imports = imports_of(PACKAGE)
    assert "_guard.options" in imports["_guard.guard"]
    assert pointing_up(imports) == []
    graphlib.TopologicalSorter(imports).prepare()


def test_the_check_sees_an_import_inside_a_function(tmp_path):
    for folder, source in [("_flow", "def f(): from .._guard import a"), ("_guard", "")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.py").write_text(source or "import unhang._flow.a")
    imports = imports_of(tmp_path)
    assert pointing_up(imports) == [("_flow.a", "_guard.a")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()
