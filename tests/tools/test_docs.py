"""Every example of the manual prints what it shows, and every link leads somewhere.

A page's blocks run in order, and share their names. `pycon` blocks are doctests, `python` blocks must print nothing,
and `py` blocks are not run.
"""

import doctest
import re

import pytest

from tests.support import ROOT
from tests.support.cases import CASES
from tests.support.cases.source import Source
from zenjit.kernels.simd import TIERS

PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def examples(name):
    return list(re.finditer(r"^```(python|pycon)\n(.*?)^```", PAGES[name].read_text(), re.MULTILINE | re.DOTALL))


def needs_torch(block):
    return re.search(r"import torch|\btorch\.", block[2])


def run(name, blocks):
    names, runner = {"__name__": "example"}, doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for block in blocks:
        line = block.string.count("\n", 0, block.start(2))
        if block[1] == "python":
            names["_code"] = compile("\n" * line + block[2], PAGES[name], "exec")
        source = block[2] if block[1] == "pycon" else ">>> exec(_code)"
        test = doctest.DocTestParser().get_doctest(source, {}, name, str(PAGES[name]), line)
        test.globs, report = names, []  # not a copy: a function must see what later blocks define
        result = runner.run(test, out=report.append, clear_globs=False)
        assert result.attempted and not result.failed, "".join(report)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [name for name in PAGES if not all(map(needs_torch, examples(name)))])
def test_examples(name):
    run(name, [block for block in examples(name) if not needs_torch(block)])


@pytest.mark.parametrize("name", [name for name in PAGES if any(map(needs_torch, examples(name)))])
def test_examples_with_pytorch(name):
    pytest.importorskip("torch")
    if any("import hls4ml" in block[2] for block in examples(name)):
        pytest.importorskip("hls4ml")
    run(name, examples(name))


@pytest.mark.parametrize("example", ["pycon\n>>> 1 + 1\n3", "pycon\n1 + 1", "python\nprint(2)", "python\nassert 0"])
def test_an_example_that_does_not_show_its_output_fails(example, tmp_path, monkeypatch):
    monkeypatch.setitem(PAGES, "wrong.md", tmp_path / "wrong.md")
    PAGES["wrong.md"].write_text(f"```{example}\n```\n")
    with pytest.raises(AssertionError):
        run("wrong.md", examples("wrong.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings, and those written out."""
    headings = (re.sub(r"\]\(.*?\)", "", heading) for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE))
    made = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
    return made | set(re.findall(r'<a (?:id|name)="(.*?)"', prose(page)))


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = PAGES[name].parent / (path or name)
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!http)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(PAGES[name])))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_readme_links_every_page():
    assert [name for name in PAGES if f"(docs/{name})" not in prose(PAGES["README.md"])] == ["README.md"]


def test_the_support_table_has_every_operator_and_tier():
    table = (ROOT / "docs" / "support.md").read_text().partition("<!--")[2]
    operators = {case(Source.seeded(0)).operator.__name__ for case in CASES.values()}
    assert [name for name in [*operators, *TIERS] if not re.search(rf"[`.]{name}`", table)] == []
