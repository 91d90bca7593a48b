"""Dropping the nodes whose results nobody sees."""

from __future__ import annotations

from ..formulas import FORMULA
from ..nodes import Graph, Node


def is_dead(node: Node) -> bool:
    for view in node.writes:
        if not view.buffer.is_temporary or any(node.position < reader.position for reader in view.buffer.readers):
            return False
    return node.operator is FORMULA or not node.plan().errors  # a check of indices counts as a result


def remove(graph: Graph) -> None:
    for node in reversed(list(graph)):
        if is_dead(node):
            graph.remove(node)
