"""Every code sample in the docs is a program that runs, or an excerpt of a tested file."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

import unhang
from support import ROOT, run_ok

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?:<!-- from: (\S+) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMPILERS = {"c": ["cc", "-std=c99"], "cpp": ["c++", "-std=c++17"]}


def samples():
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if block[1] or block[2] in ("python", *COMPILERS):
                yield pytest.param(
                    *block.groups(), id=f"{page.name}:{text.count(chr(10), 0, block.start()) + 1}"
                )


def lines(text):
    return "\n".join(line.strip() for line in text.strip().splitlines())


@pytest.mark.parametrize(("origin", "language", "code"), list(samples()))
def test_sample(origin, language, code, tmp_path):
    if origin:
        assert lines(code) in lines((ROOT / origin).read_text())
        return
    source = tmp_path / f"sample.{'py' if language == 'python' else language}"
    source.write_text(textwrap.dedent(code))
    if language == "python":
        run_ok([sys.executable, source], cwd=tmp_path)
    else:
        library = Path(unhang.get_library())
        flags = [
            "-Wall",
            "-Werror",
            "-pthread",
            "-I",
            unhang.get_include(),
            f"-Wl,-rpath,{library.parent}",
        ]
        run_ok([*COMPILERS[language], *flags, source, library, "-o", "sample"], cwd=tmp_path)
        run_ok([tmp_path / "sample"], cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
