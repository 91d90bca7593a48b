"""Every `python` block of the manual runs, page by page, and every link leads somewhere."""

import re

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    script = tmp_path / "example.py"  # a file, so that examples can be inspected as users' code can
    script.write_text(code)
    exec(compile(code, str(script), "exec"), {"__name__": "example"})
    links = re.findall(r"\]\((?!http)([^)#\s]+)", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert [link for link in links if not (page.parent / link).exists()] == []
