"""Calling nodes' functions, on traced arrays or on constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._graph.nodes import Graph
from .._graph.traced import Traced
from .._graph.views import Buffer, View
from ..dispatch.program.operands import c_strides
from ._model import FAULTS, Model, Node
from ._values import Deferred, converted, plain


def stand_in(graph: Graph, shape: Sequence[int], dtype: np.dtype) -> Traced:
    """An input, for a trace that never runs."""
    return Traced(graph, View(Buffer(argument=0), dtype.name, tuple(shape), c_strides(tuple(shape), dtype.itemsize)))


def evaluate(model: Model, node: Node, values: dict[str, Any]) -> None:
    """Add the node's outputs to `values`."""
    try:
        results = node.run(*[values[name] if name else None for name in node.inputs])
        for name, result in zip(node.outputs, results if type(results) is tuple else (results,), strict=False):
            if name and name not in values:
                if not isinstance(result, Deferred):
                    result = plain(converted(result, model.types.get(name, result.dtype)))
                values[name] = result
    except FAULTS as error:
        raise node.failure(error) from error


def evaluate_if_taken(model: Model, node: Node, values: dict[str, Any]) -> None:
    """In a branch that is not taken, the outputs are None."""
    for name, truth in node.guards:
        if values[name].size != 1:
            raise ValueError(f"the condition {name!r} has shape {values[name].shape}; it must have one element")
        if values[name].item() != truth:
            values.update(dict.fromkeys(node.outputs))
            return
    evaluate(model, node, values)


def trace(model: Model, nodes: Sequence[Node], given: dict[str, Any], outputs: Sequence[str]) -> list[Any]:
    """The outputs. Those of `given` that are plain arrays are constants of this trace."""
    values = model.constants | given
    graph = next((x._graph for x in given.values() if isinstance(x, Traced)), None) or Graph(None)
    with np.errstate(all="ignore"):
        for node in nodes:
            graph.origin = node
            evaluate_if_taken(model, node, values)
        return [plain(values[name]) for name in outputs]
