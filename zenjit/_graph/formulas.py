"""Recording elementwise operations, reductions and copies. Each is a formula of one term, until a pass merges them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._call import Operator
from ..dispatch.planners import formulas
from ..dispatch.program.operands import broadcast_shapes
from ..kernels.formulas.expression import Formula, Term
from .nodes import Graph
from .traced import Traced, add_node, destination, graph_of, view_in
from .views import View, fresh

FORMULA = Operator("formula", "x", formulas.evaluate, takes_results=True)


def _memory_order(views: Sequence[View], ndim: int) -> list[int]:
    """NumPy's rule for a result: its axes lie as its operands' do, and where those disagree, in C's order."""
    order: list[int] = []
    for axis in reversed(range(ndim)):  # `order` starts with the innermost
        place = len(order)
        for n in reversed(range(len(order))):
            steps = [(abs(v.strides[order[n]]), abs(v.strides[axis])) for v in views]
            votes = [inner > own for inner, own in steps if inner and own]
            if votes and not all(votes):
                break
            place = n if votes else place
        order.insert(place, axis)
    return order[::-1]


def _one_term(
    graph: Graph, op: str, dtype: str, views: Sequence[View], result: View, reduced: tuple[int, ...] = ()
) -> Traced:
    terms = (*(Term("input", view.dtype) for view in views), Term(op, dtype, tuple(range(len(views)))))
    static = Formula(terms, (len(views),)), views[0].shape, reduced
    return add_node(graph, FORMULA, static, views, [result])[0]


def elementwise(graph: Graph, op: str, dtype: str, *operands: Any) -> Traced:
    """The operands have the types that the operation takes; see `Term`."""
    views = [view_in(graph, operand) for operand in operands]
    try:
        shape = broadcast_shapes(*(view.shape for view in views))
    except ValueError:
        shapes = " ".join(str(view.shape) for view in views)
        raise ValueError(f"operands could not be broadcast together with shapes {shapes}") from None
    views = [view.broadcast_to(shape, "") for view in views]
    return _one_term(graph, op, dtype, views, fresh(shape, dtype, _memory_order(views, len(shape))))


def reduction(op: str, dtype: str, x: Traced, axes: tuple[int, ...]) -> Traced:
    """The reduced axes stay, with size 1."""
    view = view_in(x._graph, x)
    shape = [1 if axis in axes else size for axis, size in enumerate(view.shape)]
    order = _memory_order([view.broadcast_to(view.shape, "")], view.ndim)
    return _one_term(x._graph, op, dtype, [view], fresh(shape, dtype, order), tuple(sorted(axes)))


def converted(x: Traced, dtype: str) -> Traced:
    return x if x._view.dtype == dtype else elementwise(x._graph, "cast", dtype, x)


def add_copy(graph: Graph, source: View, into: View) -> None:
    """They have one type and shape, and do not overlap."""
    add_node(graph, FORMULA, (Formula((Term("input", into.dtype),), (0,)), into.shape, ()), [source], [into])


def copied(x: Traced, order: Sequence[int] | None = None) -> Traced:
    """With its axes in this order, by default C's."""
    source = view_in(x._graph, x)
    result = fresh(source.shape, source.dtype, order)
    add_copy(x._graph, source, result)
    return Traced(x._graph, result)


def assign(out: Traced, value: Any) -> None:
    """`out[...] = value`, for an array of any type."""
    into, graph = destination(out), graph_of(out)
    value = converted(Traced(graph, view_in(graph, value)), into.dtype)
    source = value._view
    if source.same_elements(into):
        return
    if source.overlaps(into):
        source = copied(value)._view
    extra = source.ndim - into.ndim
    if extra > 0 and set(source.shape[:extra]) == {1}:
        source = replace(source, shape=source.shape[extra:], strides=source.strides[extra:])
    add_copy(graph, source.broadcast_to(into.shape, "the value"), into)
