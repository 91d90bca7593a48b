"""What is done to a graph between tracing and planning. No pass changes what the code means."""

from __future__ import annotations

from ..nodes import Graph
from . import (
    attention,
    copies,
    dead,
    epilogues,
    fusion,
    gating,
    inputs,
    integers,
    packing,
    padding,
    recognition,
    rows,
    siblings,
    stores,
    versions,
)

PASSES = [
    versions.separate,
    dead.remove,
    versions.forward,
    # These read formulas of one term each, and need values to lie where the tracer put them.
    recognition.recognize,
    packing.turn,
    padding.absorb,
    integers.keep,
    attention.fuse,
    epilogues.fuse_biases,
    gating.fuse,
    epilogues.fuse,
    siblings.merge,
    rows.add_and_norm,
    copies.elide,
    fusion.fuse,
    copies.elide,
    dead.remove,
    packing.pack,
    stores.fuse,
    inputs.share,
]


def optimize(graph: Graph) -> None:
    graph.mirrors.clear()
    for step in PASSES:
        step(graph)
