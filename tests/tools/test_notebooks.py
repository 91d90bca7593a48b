"""The notebooks as they are stored. `notebooks/run.py` executes them."""

import json
import re

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_is_stored_from_one_clean_run_with_its_plots(path):
    cells = [cell for cell in json.loads(path.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert all(output["output_type"] != "error" for output in outputs)
    assert any("image/png" in output.get("data", ()) for output in outputs)
    texts = [output.get("text") or output["data"]["text/plain"] for output in outputs]
    assert not re.findall(r"/(?:home|root|tmp|Users)/\S*", json.dumps(texts))
    assert path.stat().st_size < 300_000
