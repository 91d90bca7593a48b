"""Naming a program's steps after the model's operators, with no run and no compilation."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._graph import passes
from .._graph.constants import Constants
from .._graph.formulas import copied
from .._graph.nodes import Graph, Node
from .._graph.pauses import PAUSE
from .._graph.traced import Traced
from .._graph.views import Buffer
from ._model import Model
from ._running import cuts_of
from ._tracing import stand_in, trace

_STAND_INS = (8, 224, 1)  # for the sizes that a model leaves open: a batch or a length, an image's side, or else one
_NAMES = {
    "attention": "FusedAttention",
    "layer_norm": "LayerNormalization",
    "rms_norm": "RMSNormalization",
    "dequantize": "DequantizeLinear",
    "integer.add": "IntegerAdd",
    "integer.layer_norm": "IntegerLayerNorm",
    "integer.softmax": "IntegerSoftmax",
}


def _inputs(model: Model, graph: Graph, size: int) -> dict[str, Traced]:
    shapes = {
        name: [n if isinstance(n, int) else size for n in model.shapes.get(name, [size])] for name in model.inputs
    }
    keys = {name: stand_in(graph, [1], np.dtype(np.uint64)) for name in model.generators}
    return keys | {name: stand_in(graph, shape, model.types[name]) for name, shape in shapes.items()}


def _name(step: Node, traced: dict[Buffer, list[Node]], kept: set[Buffer]) -> str:
    """By the nodes, as they were traced, between the buffers that it writes and those that other steps write."""
    if step.operator is PAUSE:
        return step.origin.name
    if step.operator.name in _NAMES:
        return _NAMES[step.operator.name]
    waiting = [view.buffer for view in step.results]
    seen, nodes = set(waiting), list[Node]()
    while waiting:
        for node in traced.get(waiting.pop(), ()):
            if node.position <= step.position or node.origin is step.origin or len(node.writes[0].buffer.writers) < 2:
                nodes.append(node)
                found = {view.buffer for view in node.reads} - kept - seen
                seen |= found
                waiting += found
    origins: list[Any] = [node.origin for node in sorted(nodes, key=lambda node: node.position)] or [step.origin]
    return "+".join(
        origin.op.rpartition(".")[2] if hasattr(origin, "op") else "Identity" for origin in dict.fromkeys(origins)
    )


def _names(model: Model, size: int) -> list[str]:
    graph = Graph(Constants())
    for x in trace(model, model.nodes, _inputs(model, graph, size), model.outputs):
        if isinstance(x, Traced):
            graph.origin = "a result"
            (x if x._view.buffer.is_temporary else copied(x))._view.buffer.is_result = True
    traced: dict[Buffer, list[Node]] = {}
    for node in graph:
        for view in node.writes:
            traced.setdefault(view.buffer, []).append(node)
    passes.optimize(graph)
    kept = {view.buffer for step in graph for view in step.writes}
    return [_name(step, traced, kept) for step in graph]


def step_names(model: Model) -> list[str]:
    """Where only a run can tell the shapes, the model's own operators."""
    for size in () if cuts_of(model, model.outputs)[0] else _STAND_INS:
        try:
            return _names(model, size)
        except ValueError:
            continue
    return [node.op for node in model.nodes]
