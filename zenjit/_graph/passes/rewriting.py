"""Replacing a node by a call of public operators."""

from __future__ import annotations

from collections.abc import Callable

from ...dispatch.machine import settings
from ...dispatch.program.operands import replace
from ..formulas import add_copy
from ..nodes import Graph, Node
from ..traced import Traced
from ..views import View, rebased
from . import copies, dead


def rewrite(graph: Graph, node: Node, compute: Callable[[], Traced], into: View | None = None) -> None:
    """Have `compute` record, just before the node and under its options, another way to its one result.

    What it reads must have the same values there as where the old nodes read it; see `nodes.is_written`.
    """
    result = into or node.results[0]
    with graph.inserting(node), settings.using(node.settings):
        value = compute()._view
        graph.remove(node)
        add_copy(graph, value, result)
    copies.elide_one(graph, next(reversed(result.buffer.writers)))
    remove_unused(graph, node)


def remove_unused(graph: Graph, removed: Node) -> None:
    """Drop the nodes that only this one needed."""
    for view in removed.reads:
        for writer in list(view.buffer.writers) if view.buffer.is_temporary else ():
            if writer in graph and dead.is_dead(writer):
                graph.remove(writer)
                remove_unused(graph, writer)


def readers_moved(old: View, new: View) -> dict[Node, Node] | None:
    """Each reader of `old`, which is a whole buffer, and the same reading `new`; None if strides cannot do that."""
    moved = {}
    for node in old.buffer.readers:
        inputs = [rebased(view, old, new) if view and view.buffer is old.buffer else view for view in node.inputs]
        if inputs.count(None) != node.inputs.count(None):
            return None
        moved[node] = replace(node, inputs=inputs)
    return moved


def swap(graph: Graph, nodes: dict[Node, Node]) -> None:
    """Each node becomes its new form, and stays the same object, so that a loop over the graph still comes to it."""
    for node, new in nodes.items():
        graph.remove(node)
        vars(node).update(vars(new))
        graph.add(node)
