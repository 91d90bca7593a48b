"""What is done to a graph between tracing and planning. No pass changes what the code means."""

from __future__ import annotations

from ..nodes import Graph
from . import copies, dead, fusion

PASSES = [dead.remove, copies.elide, fusion.fuse, copies.elide]


def optimize(graph: Graph) -> None:
    graph.mirrors.clear()
    for step in PASSES:
        step(graph)
