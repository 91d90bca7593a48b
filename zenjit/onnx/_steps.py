"""Naming a program's steps after the model's operators, with no run and no compilation."""

from __future__ import annotations

from typing import Any

from .._graph import passes
from .._graph.constants import Constants
from .._graph.formulas import copied
from .._graph.nodes import Graph, Node
from .._graph.traced import Traced
from .._graph.views import Buffer, View
from ..dispatch.program.operands import c_strides
from ._model import Model
from ._tracing import stages, trace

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


def _inputs(model: Model, graph: Graph, size: int) -> list[Traced]:
    inputs = []
    for i, name in enumerate(model.inputs):
        shape, dtype = (
            tuple(n if isinstance(n, int) else size for n in model.shapes.get(name, [size])),
            model.types[name],
        )
        inputs.append(Traced(graph, View(Buffer(argument=i), dtype.name, shape, c_strides(shape, dtype.itemsize))))
    return inputs


def _name(step: Node, traced: dict[Buffer, list[Node]], kept: set[Buffer]) -> str:
    """By the nodes, as they were traced, between the buffers that it writes and those that other steps write."""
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
    for x in trace(model, model.outputs, {}, _inputs(model, graph, size)):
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
    for size in () if stages(model, model.outputs) else _STAND_INS:
        try:
            return _names(model, size)
        except ValueError:
            continue
    return [node.op for node in model.nodes]
