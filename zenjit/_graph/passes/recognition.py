"""Giving written-out operators to the kernels that are tuned for them."""

from __future__ import annotations

from collections.abc import Callable

from ...kernels.simd import FLOATS
from ..nodes import Graph, Node
from . import activations, rotations, rows
from .matching import Value, operation, result_of

# By the operation that a pattern ends with. A rule says whether it has replaced the node.
_RULES: dict[str, list[Callable[[Graph, Node, Value], bool]]] = {
    "add": [rows.ending, rotations.rotated],
    "apply": [activations.applied],
    "cast": [rows.ending],
    "copy": [rotations.joined],
    "divide": [activations.written_out, rows.written_softmax, rows.written_norm],
    "maximum": [activations.written_out],
    "multiply": [rows.ending, activations.written_out, rows.written_softmax, rows.written_norm],
    "power": [activations.written_out],
    "reciprocal": [activations.written_out],
    "subtract": [rows.written_softmax],
}


def recognize(graph: Graph) -> None:
    for node in graph:
        rules = _RULES.get(operation(node))
        if rules and node.results[0].dtype in FLOATS and node.results[0].size:
            value = result_of(node)
            any(rule(graph, node, value) for rule in rules)
