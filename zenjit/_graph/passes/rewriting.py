"""Replacing a node by a call of public operators."""

from __future__ import annotations

from collections.abc import Callable

from ...dispatch.machine import settings
from ..formulas import add_copy
from ..nodes import Graph, Node
from ..traced import Traced
from . import copies, dead


def rewrite(graph: Graph, node: Node, compute: Callable[[], Traced]) -> None:
    """Have `compute` record, just before the node and under its options, another way to its one result.

    What it reads must have the same values there as where the old nodes read it; see `nodes.is_written`.
    """
    (result,) = node.results
    with graph.inserting(node), settings.using(node.settings):
        value = compute()._view
        graph.remove(node)
        add_copy(graph, value, result)
    copies.elide_one(graph, max(result.buffer.writers.keys() & value.buffer.readers.keys(), key=lambda n: n.position))
    remove_unused(graph, node)


def remove_unused(graph: Graph, removed: Node) -> None:
    """Drop the nodes that only this one needed."""
    for view in removed.reads:
        for writer in list(view.buffer.writers):
            if writer in graph and dead.is_dead(writer):
                graph.remove(writer)
                remove_unused(graph, writer)
