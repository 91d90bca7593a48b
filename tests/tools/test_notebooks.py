"""The notebooks as they are stored. `notebooks/run.py` executes them."""

import json
import re

import numpy as np
import pytest

from bench.families.own_kernels import kernel_cells, notebook
from tests.support import ROOT, f64, guarded, normal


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


def test_the_five_kernels_are_short():
    lengths = [len(cell.splitlines()) for cell in kernel_cells()]
    assert all(length <= most for length, most in zip(lengths, (25, 25, 60, 60, 25), strict=True)), lengths


def test_the_taught_gemm_takes_ragged_edges(rng):
    a, b, c = normal(rng, (7, 41)), normal(rng, (41, 37)), np.ones((7, 37), np.float32)
    notebook().gemm[2](guarded(a), guarded(b), c, MR=3, NR=8, KC=16, NC=32)
    np.testing.assert_allclose(c, f64(a) @ b, atol=1e-5)
