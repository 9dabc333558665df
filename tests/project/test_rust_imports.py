"""No modules of the crate import each other in a circle, at any level of its tree."""

import graphlib
import re

import pytest

from support import ROOT


def expand(tree):
    """The paths that the body of a `use` stands for."""
    while inner := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = [inner[1] + part.strip() for part in inner[2].split(",") if part.strip()]
        tree = tree[: inner.start()] + ",".join(paths) + tree[inner.end() :]
    return [path.strip() for path in tree.split(",")]


def mentions(source):
    """Each path that the code names, with the name that it is imported as. Tests do not count."""
    code = re.sub(r'"(?:\\.|[^"\\])*"|\'\\?.\'|//[^\n]*', "", source, flags=re.S)
    code = re.split(r"^#\[cfg\((?:all\()?test\b.*\nmod \w+ \{", code, flags=re.M)[0]
    uses = re.findall(r"\buse ([^;<]+);", code)
    inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", re.sub(r"\buse [^;<]+;", "", code))
    for path in [path for use in uses for path in expand(use)] + inline:
        path, _, alias = path.partition(" as ")
        parts = [part for part in path.split("::") if part != "self"]
        yield alias or parts[-1], parts


def circles(sources):
    """`sources` maps each module's path to its text. A folder's own file is one of its members."""
    imports = {module: list(mentions(source)) for module, source in sources.items()}

    def home(module, parts):
        """The module that defines what `parts` names, or None for another crate."""
        at = module
        for index, part in enumerate(parts):
            if part in ("crate", "super"):
                at = () if part == "crate" else at[:-1]
            elif (*at, part) in sources:
                at = (*at, part)
            elif index == 0:
                return None
            else:
                passed_on = dict(imports[at]).get(part) if at != module else None
                return (passed_on and home(at, passed_on)) or at
        return at

    folders = {}
    for module in sources:
        for target in {home(module, parts) for _, parts in imports[module]} - {None, module}:
            ends = (*module, "mod"), (*target, "mod")
            depth = next(n for n, (a, b) in enumerate(zip(*ends, strict=False)) if a != b)
            graph = folders.setdefault(module[:depth], {})
            graph.setdefault(ends[0][depth], set()).add(ends[1][depth])
    found = {}
    for folder, graph in folders.items():
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as circle:
            found["/".join(("src", *folder))] = circle.args[1][::-1]
    return found


def test_the_crate_has_no_import_circle():
    sources = {}
    for file in (ROOT / "src").rglob("*.rs"):
        path = file.relative_to(ROOT / "src").with_suffix("").parts
        sources[path[:-1] if path[-1] in ("mod", "lib") else path] = file.read_text()
    assert circles(sources) == {}


@pytest.mark.parametrize(
    ("back", "folder"),
    [
        ("use crate::{Status, queue::{self as q}};", "src"),
        ("fn wait() { crate::Queue::new() }", "src"),
        ("use super::Event;", "src/sync"),
        ("use super::OWN;", "src/sync"),
        ("// use crate::queue;\nuse std::queue;", None),
    ],
)
def test_a_circle_is_found_however_it_is_spelt(back, folder):
    sources = {
        (): "pub use queue::Queue;",
        ("queue",): "use crate::sync::Event;",
        ("sync",): "pub use event::Event; const OWN: u8 = 0;",
        ("sync", "event"): "use super::hooks;",
        ("sync", "hooks"): back,
    }
    assert list(circles(sources)) == ([folder] if folder else [])
