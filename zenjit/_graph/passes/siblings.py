"""Merging the products of one input with constant weights, such as those for queries, keys and values."""

from __future__ import annotations

from typing import Any

from ..._ops.products import _LINEAR
from ...dispatch.program.operands import replace
from ..nodes import Graph, Node, is_written, producer
from ..views import View, fresh
from .products import can_join, joined_biases, manner, matrix, weight_inputs
from .rewriting import readers_moved, swap


def _is_movable(node: Node) -> bool:
    """Whether its readers could take its result from among wider rows."""
    (result,) = node.results
    if not result.buffer.is_temporary or producer(result) is not node:
        return False
    wider = fresh((*result.shape[:-1], result.shape[-1] + 1), result.dtype).sliced(-1, 0, result.shape[-1])
    return readers_moved(result, wider) is not None


def _merge(graph: Graph, nodes: list[Node]) -> None:
    first, widths = nodes[0], [node.results[0].shape[-1] for node in nodes]
    result, start = fresh((*first.results[0].shape[:-1], sum(widths)), first.results[0].dtype), 0
    description, weight = weight_inputs(graph, first, [matrix(node) for node in nodes])  # type: ignore[misc]
    inputs = [joined_biases(graph, nodes), first.inputs[1], *weight]
    static = first.static_with(right=description, dtype=result.dtype)
    for node, width in zip(nodes, widths, strict=True):
        part: Any = result.sliced(-1, start, start + width)
        swap(graph, readers_moved(node.results[0], part) or {})
        graph.remove(node)
        start += width
    graph.add(replace(first, operator=_LINEAR, static=static, inputs=inputs, results=[result]))


def merge(graph: Graph) -> None:
    for node in graph:
        x: View | None = node.inputs[1] if can_join(node) else None
        if not x or len(x.buffer.readers) < 2 or not _is_movable(node):
            continue
        own = manner(node)
        later = (other for other in x.buffer.readers if other.position > node.position and can_join(other))
        others = [o for o in later if manner(o) == own and not is_written(x, node, o) and _is_movable(o)]
        if others:
            _merge(graph, [node, *sorted(others, key=lambda other: other.position)])
