"""Removing copies, by having the node before each write where the copy would. This is what chooses layouts."""

from __future__ import annotations

from ...dispatch.program.operands import replace
from ..formulas import FORMULA
from ..nodes import Graph, Node, is_read, is_written, producer
from ..views import View, rebased


def is_copy(node: Node) -> bool:
    return node.operator is FORMULA and node["formula"].is_copy


def can_write(node: Node) -> bool:
    """Whether its operator can write its results where the node says, given its inputs."""
    clashes = [
        (i, view, result)
        for i, view in enumerate(node.inputs)
        for result in node.results
        if view and view.overlaps(result)
    ]
    if not all(view.same_elements(result) for _, view, result in clashes):
        return False
    if node.operator is FORMULA:
        return not clashes or not node["reduced"]
    if node.operator.takes_results or len(node.results) > 1:
        return not clashes and all(result.is_contiguous() for result in node.results)
    if node.results[0].is_contiguous() and not clashes:
        return True
    try:
        plan = node.plan()
    except ValueError:  # such as `post.quantize`, which takes no `out`
        return False
    return (plan.writes_out or not plan.out) and all(i in plan.in_place for i, _, _ in clashes)


def elide_one(graph: Graph, copy: Node) -> bool:
    (source,), (into,) = copy.reads, copy.results
    maker = producer(source)
    if not maker or not source.buffer.is_temporary or not source.is_whole or len(source.buffer.readers) > 1:
        return False
    if is_read(into, maker, copy) or is_written(into, maker, copy) or not into.has_distinct_elements():
        return False
    if any(into.overlaps(written) for written in maker.writes):
        return False

    def moved(view: View) -> View | None:
        return rebased(view, source, into) if view.buffer is source.buffer else view

    results = [view for view in map(moved, maker.results) if view]
    if len(results) < len(maker.results) or not can_write(direct := replace(maker, results=results)):
        return False
    graph.remove(copy)
    graph.remove(maker)
    graph.add(direct)
    return True


def elide(graph: Graph) -> None:
    for node in graph:
        if is_copy(node):
            elide_one(graph, node)
