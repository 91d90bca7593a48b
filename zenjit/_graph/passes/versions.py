"""Giving each value a buffer of its own, and only one, so that `x -= m` fuses like `x - m`."""

from __future__ import annotations

from ...dispatch.program.operands import replace
from ..nodes import Graph, producer
from ..views import Buffer, View
from .copies import is_copy
from .rewriting import readers_moved, swap


def separate(graph: Graph) -> None:
    """Split an array's life wherever it is overwritten whole. From the end, so that a result keeps its buffer."""
    earlier: dict[Buffer, Buffer] = {}

    def renamed(view: View) -> View:
        return replace(view, slot=earlier[view.buffer]) if view.buffer in earlier else view

    for node in reversed(list(graph)):
        results = [renamed(view) for view in node.results]
        for view in node.results:
            buffer = view.buffer
            if len(buffer.writers) > 1 and buffer.argument is None and len(results) == 1 and view.is_whole:
                earlier[buffer] = Buffer(buffer.nbytes)
        if earlier and any(view.buffer in earlier for view in (*node.reads, *node.results)):
            graph.remove(node)
            graph.add(replace(node, inputs=[view and renamed(view) for view in node.inputs], results=results))


def _is_as_good(source: View, copy: View) -> bool:
    """Whether the source has the contiguous rows that the copy has, and repeats none."""
    axis = next((axis for axis in reversed(copy.order) if copy.shape[axis] > 1), None)
    return (axis is None or source.strides[axis] == source.itemsize) and source.has_distinct_elements()


def forward(graph: Graph) -> None:
    """Have the readers of a copy read its source."""
    for node in graph:
        if not is_copy(node):
            continue
        (source,), (into,) = node.reads, node.results
        if not into.buffer.is_temporary or producer(into) is not node or not _is_as_good(source, into):
            continue
        last = max((reader.position for reader in into.buffer.readers), default=node.position)
        if any(node.position < writer.position <= last for writer in source.buffer.writers):
            continue
        if moved := readers_moved(into, source):
            graph.remove(node)
            swap(graph, moved)
