"""zenjit in a real Jupyter kernel, and out of one."""

import pytest

from tests.support import ROOT, run_python

CELLS = {
    "import": """
import time, numpy as np, zenjit as zj
from zenjit._tools.notebook import progress
from zenjit.dispatch.runtime import code_cache, pool
x = np.ones(3, np.float32)
progress.QUIET_SECONDS = 1e6
zj.apply(x, "relu");
""",
    "define": "@zj.post.custom\ndef step(v):\n    return v + 1\nprint(zj.apply(x, step)[0])",
    "redefine": "@zj.post.custom\ndef step(v):\n    return v + 2\nprint(zj.apply(x, step)[0])",
    "mistake": "@zj.post.custom\ndef step(v):\n    return max(v, 0)",
    "many short calls": """
progress.QUIET_SECONDS = 0.3
end = time.time() + 1
while time.time() < end:
    zj.apply(x, "relu")
""",
    "a long call": """
launch = pool.launch
pool.launch = lambda *arguments: time.sleep(1.5) or launch(*arguments)
zj.apply(x, "relu")
pool.launch = launch
""",
    "tune": "zj.tune(lambda pause: time.sleep(pause), space={'pause': [0.05, 0.06]})",
    "a long compile": """
from zenjit.kernels.lang import backend
optimized = backend._optimized
backend._optimized = lambda *arguments: (time.sleep(1.5), optimized(*arguments))[1]
zj.apply(x, zj.post.custom(lambda v: v + time.time()));  # no cache has this one
""",
}


@pytest.fixture(scope="module")
def cells():
    """Each cell's final outputs, and every message that it displayed on the way."""
    pytest.importorskip("ipykernel")
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    displayed = [[] for _ in CELLS]

    class Client(nbclient.NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"].endswith("display_data"):
                displayed[index].append(message["content"]["data"]["text/plain"])
            return super().process_message(message, cell, index)

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in CELLS.values()])
    Client(notebook, timeout=120, allow_errors=True).execute(cwd=ROOT)
    return {name: (cell.outputs, shown) for name, cell, shown in zip(CELLS, notebook.cells, displayed, strict=True)}


def test_a_redefined_step_gives_the_new_code(cells):
    assert [cells[name][0][0].text for name in ("define", "redefine")] == ["2.0\n", "3.0\n"]


def test_a_mistake_names_the_cell(cells):
    assert cells["mistake"][0][0].evalue.endswith("\n  Cell In[4], line 3\n    return max(v, 0)")


def test_short_waits_show_nothing(cells):
    assert cells["import"] == cells["many short calls"] == ([], [])


@pytest.mark.parametrize(
    ("name", "text"), [("a long call", "running"), ("a long compile", "compiling kernel 1 (epilogue)")]
)
def test_a_long_wait_shows_a_line_and_takes_it_away(cells, name, text):
    (output,), shown = cells[name]
    assert any(line.startswith(f"zenjit apply: {text}, ") for line in shown), shown
    assert not any(output.data.values())


def test_nothing_happens_outside_jupyter():
    done = run_python("""
        import sys, threading
        from zenjit.dispatch.runtime import code_cache
        assert "IPython" not in sys.modules and threading.active_count() == 1 and not code_cache.compile_listeners
    """)
    assert done.stdout == done.stderr == ""


def test_tune_shows_one_bar_and_then_its_table(cells):
    outputs, shown = cells["tune"]
    assert shown[0] == "zenjit tune: checking 1 of 2" and shown[-1] == ""
    assert all(text.startswith(("zenjit tune: checking", "zenjit tune: timing")) for text in shown[:-1])
    assert any("timing" in text for text in shown) and "<table>" in outputs[-1].data["text/html"]
