"""Every `python` block of the manual runs, page by page, and every link leads somewhere."""

import inspect
import re

import pytest

import zenjit as zj
from docs import generate
from tests.support import ROOT
from tests.support.cases import CASES
from tests.support.cases.source import Source
from zenjit.kernels.simd import TIERS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    script = tmp_path / "example.py"  # a file, so that examples can be inspected as users' code can
    script.write_text(code)
    links = re.findall(r"\]\((?!http)([^)#\s]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []
    if "import torch" in code:
        pytest.importorskip("torch")
    exec(compile(code, str(script), "exec"), {"__name__": "example"})


def public_names():
    for name in [*zj.__all__, "onnx", "distributed"]:
        item = getattr(zj, name)
        yield from (f"{name}.{inner}" for inner in item.__all__) if inspect.ismodule(item) else [name]


def test_the_reference_has_every_public_name_and_its_signature():
    page = ROOT / "docs" / "api.md"
    assert page.read_text() == generate.rewritten(page), "run `make docs`; a released signature may only grow"
    assert [name for name in public_names() if not re.search(rf"(`|zj\.){name}\b", page.read_text())] == []


def test_the_support_table_has_every_operator_and_tier():
    table = (ROOT / "docs" / "support.md").read_text().partition("<!--")[2]
    operators = {case(Source.seeded(0)).operator.__name__ for case in CASES.values()}
    assert [name for name in [*operators, *TIERS] if not re.search(rf"[`.]{name}`", table)] == []
