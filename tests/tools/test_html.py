"""What notebooks show for zenjit's objects."""

from xml.etree import ElementTree

import numpy as np
import pytest

import zenjit as zj
from tests.support import normal
from zenjit.dispatch.machine import isa, system
from zenjit.kernels.quant.codes import LIMITS

MARKUP = '<script>alert("&")</script>'


def shown(thing):
    """The fields and the listings. Parsing as XML also checks that the markup is well formed."""
    root = ElementTree.fromstring(thing._repr_html_().replace("<details open>", "<details>"))
    assert {node.tag for node in root.iter()} <= {
        "div",
        "strong",
        "table",
        "tr",
        "th",
        "td",
        "details",
        "summary",
        "pre",
    }
    pairs = (*root.iter("tr"), *root.iter("details"))
    return {"title": root[0].text} | {name.text: value.text for name, value in pairs}


def test_quantized_array():
    codes = (np.arange(64 * 128).reshape(64, 128) % 16).astype("uint4")
    fields = shown(zj.QuantizedArray(codes, np.float16([[0.5, 2]] * 64), 3, 64))
    assert (fields["shape"], fields["dtype"], fields["block_size"]) == ("(64, 128)", "uint4", "(1, 64)")
    assert fields["scale"] == "float16[64, 2], from 0.5 to 2" and "offset" not in fields
    assert shown(zj.QuantizedArray(codes, 1.0))["memory"] == "4.0 KiB, 4.00 bits per element"


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("shape", [(), (3,), (21,), (5, 11), (3, 9, 5), (0, 4)])
def test_the_first_codes_of_any_quantized_array(rng, dtype, shape):
    whole = zj.QuantizedArray(rng.integers(0, 5, shape).astype(np.float32).astype(dtype), 0.5)
    for q in (whole, whole.T):
        corner = np.atleast_2d(q.codes[0] if q.ndim == 3 else q.codes)[:4, :8].astype(float)
        assert [float(code) for code in shown(q).get("first codes", "").split()] == corner.ravel().tolist()


def test_packed_weight(rng):
    fields = shown(zj.prepack(normal(rng, (32, 64)), "matmul"))
    assert (fields["packed for"], fields["shape"], fields["dtype"]) == ("matmul", "(32, 64)", "float32")
    assert fields["memory"] == "8.0 KiB, 32.00 bits per element"


def test_cpu_info_escapes_the_name(monkeypatch):
    monkeypatch.setattr(system, "cpu_name", lambda: MARKUP)
    fields = shown(zj.cpu_info())
    assert fields["CPU"].startswith(MARKUP) and fields["ISA in use"] == zj.get_options()["isa"]


def test_explain_shows_the_inner_loop(rng):
    plan = zj.explain(zj.linear, normal(rng, (64, 32)), zj.prepack(normal(rng, (64, 32))))
    fields = shown(plan)
    assert (fields["title"], fields["why"]) == ("linear", plan.why)
    assert fields["inner loop"] == plan.inner_loop.expandtabs()
    assert "fma" not in isa.best().features or fields["inner loop"].count("vfmadd") >= 8


def test_explain_escapes_the_name_of_a_custom_step():
    def step(v):
        return v + v

    step.__name__ = MARKUP
    assert MARKUP in shown(zj.explain(zj.apply, np.ones(3, np.float32), zj.post.custom(step)))["kernel"]
