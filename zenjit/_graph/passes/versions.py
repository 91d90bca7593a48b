"""Giving each value of an array that is overwritten whole a buffer of its own, so that `x -= m` fuses like `x - m`."""

from __future__ import annotations

from dataclasses import replace

from ..nodes import Graph
from ..views import Buffer, View


def separate(graph: Graph) -> None:
    """From the end, so that the last value keeps the buffer, which may be a result."""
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
