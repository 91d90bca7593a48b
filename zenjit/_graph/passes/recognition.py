"""Giving written-out operators to the kernels that are tuned for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...kernels.simd import FLOATS
from ..nodes import Graph, Node
from . import activations, rotations, rows
from .matching import Value, comes_from, operation, result_of

# By the operation that a pattern ends with. A rule says whether it has replaced the node.
_RULES: dict[str, list[Callable[[Graph, Node, Value], bool]]] = {
    "add": [rows.ending, rotations.rotated],
    "apply": [activations.applied],
    "cast": [rows.ending],
    "copy": [rotations.joined],
    "divide": [activations.written_out, rows.written_softmax, rows.written_norm],
    "maximum": [activations.rectified],
    "multiply": [rows.ending, activations.written_out, rows.written_softmax, rows.written_norm],
    "power": [activations.written_out],
    "reciprocal": [activations.written_out],
    "subtract": [rows.written_softmax],
}
# An operation that a rule's patterns all have, and how many nodes back it may be, with room for casts.
_NEEDS: dict[Any, tuple[tuple[str, ...], int]] = {
    activations.written_out: (("exp", "sigmoid", "erf", "tanh"), 4),
    rows.written_norm: (("sqrt", "power"), 4),
    rows.written_softmax: (("exp", "log"), 3),
}


def recognize(graph: Graph) -> None:
    for node in graph:
        rules = _RULES.get(operation(node))
        if rules and node.results[0].dtype in FLOATS and node.results[0].size:
            value = result_of(node)
            any(rule(graph, node, value) for rule in rules if rule not in _NEEDS or comes_from(node, *_NEEDS[rule]))
