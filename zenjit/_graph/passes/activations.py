"""Written-out activations, as one term each."""

from __future__ import annotations

import math

from ...kernels.post_ops import ACTIVATIONS
from ..formulas import converted, elementwise
from ..nodes import Graph, Node
from ..traced import Traced
from .matching import Pattern, Value, inverse, match, negated, over, square, times
from .rewriting import rewrite

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715


def _halved(wave: Pattern) -> Pattern:
    """x * (1 + wave) / 2, in each order."""
    factor = ("add", wave, 1.0)
    return [
        *times(("multiply", factor, "x"), 0.5),
        ("multiply", factor, times("x", 0.5)),
        ("multiply", [*times(factor, 0.5), ("add", times(wave, 0.5), 0.5)], "x"),
    ]


def _cubic(slope: float) -> Pattern:
    """slope * (x + _CUBIC * x**3)."""
    quadratic = [*times(square("x"), _CUBIC), ("multiply", times("x", _CUBIC), "x")]
    cubic = [*times([("power", "x", 3.0), ("multiply", square("x"), "x")], _CUBIC), ("multiply", quadratic, "x")]
    factor = ("add", quadratic, 1.0)
    return [
        *times([("add", cubic, "x"), ("multiply", factor, "x")], slope),
        ("multiply", factor, times("x", slope)),
    ]


_LOGISTIC = ("add", ("exp", negated("x")), 1.0)
_PATTERNS = {
    "sigmoid": inverse(_LOGISTIC),
    "silu": [("multiply", ("sigmoid", "x"), "x"), *over("x", _LOGISTIC)],
    "gelu": _halved(("erf", times("x", math.sqrt(0.5)))),
    "gelu_tanh": [*_halved(("tanh", _cubic(_SLOPE))), ("multiply", ("sigmoid", _cubic(2 * _SLOPE)), "x")],
}


def _as_terms(graph: Graph, node: Node, x: Traced, names: list[str]) -> None:
    def compute() -> Traced:
        value = converted(x, node.results[0].dtype)
        for name in names:
            value = elementwise(graph, name, node.results[0].dtype, value)
        return value

    rewrite(graph, node, compute)


def rectified(graph: Graph, node: Node, value: Value) -> bool:
    return written_out(graph, node, value, {"relu": ("maximum", "x", 0.0)})


def written_out(graph: Graph, node: Node, value: Value, patterns: dict[str, Pattern] = _PATTERNS) -> bool:
    for name, pattern in patterns.items():
        if (found := match(pattern, value)) and found["x"].view.itemsize <= value.view.itemsize:
            _as_terms(graph, node, Traced(graph, found["x"].view), [name])
            return True
    return False


def applied(graph: Graph, node: Node, value: Value) -> bool:
    """`zj.apply` of activations, which as terms can join formulas and other patterns."""
    names, dtype = [step.formula for step in node["steps"]], value.view.dtype
    # A chain rounds a 16-bit result only once.
    fits = len(names) == 1 or (names and value.view.itemsize > 2)
    if not fits or node.reads[0].dtype != dtype or not all(name in ACTIVATIONS for name in names):
        return False
    _as_terms(graph, node, Traced(graph, node.reads[0]), names)
    return True
