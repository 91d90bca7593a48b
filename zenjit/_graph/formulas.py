"""Recording elementwise operations, reductions and copies. Each is a formula of one term, until a pass merges them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from .._call import Operator
from ..dispatch.planners import formulas
from ..dispatch.program.operands import broadcast_shapes
from ..kernels.formulas.expression import Formula, Term
from .errors import Untraceable
from .nodes import Graph
from .traced import Traced, add_node, destination, graph_of, view_in
from .views import View, fresh

FORMULA = Operator("formula", "x", formulas.evaluate, takes_results=True)
_MAX_LAYOUTS = 1024  # a model's layers repeat a few dozen


def memory_order(strides: Sequence[Sequence[int]]) -> list[int]:
    """NumPy's rule for a result: its axes lie as its operands' do, and where those disagree, in C's order."""
    order: list[int] = []
    for axis in reversed(range(len(strides[0]))):  # `order` starts with the innermost
        place = len(order)
        for n in reversed(range(len(order))):
            votes = [abs(steps[order[n]]) > abs(steps[axis]) for steps in strides if steps[order[n]] and steps[axis]]
            if votes and not all(votes):
                break
            place = n if votes else place
        order.insert(place, axis)
    return order[::-1]


@lru_cache(maxsize=_MAX_LAYOUTS)
def _broadcast(*layouts: tuple[Any, Any]) -> tuple[tuple[int, ...], list[tuple[int, ...]], tuple[int, ...]]:
    """From operands' shapes and strides: their common shape, their strides in it, and a result's order."""
    try:
        shape = broadcast_shapes(*(shape for shape, _ in layouts))
    except ValueError:
        shapes = " ".join(str(shape) for shape, _ in layouts)
        raise ValueError(f"operands could not be broadcast together with shapes {shapes}") from None
    strides = [View(None, "", *layout).broadcast_to(shape, "").strides for layout in layouts]
    return shape, strides, tuple(memory_order(strides))


@cache
def type_name(dtype: Any) -> str:
    """Of a type that programs can hold."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        raise Untraceable("complex numbers", "Keep the real and the imaginary parts in two arrays.")
    if dtype.kind in "OSUTMm" or dtype.name.startswith("void") or dtype.char == "g" or not dtype.isnative:
        raise Untraceable(f"the type {dtype}", "Use booleans, integers or floats of up to 64 bits, with native bytes.")
    return dtype.name


@cache
def _formula(op: str, dtype: str, *types: str) -> Formula:
    inputs = (Term("input", type_name(name)) for name in types)
    return Formula((*inputs, Term(op, type_name(dtype), tuple(range(len(types))))), (len(types),))


def elementwise(graph: Graph, op: str, dtype: str, *operands: Any, order: Sequence[int] | None = None) -> Traced:
    """The operands have the types that the operation takes; see `Term`."""
    views = [view_in(graph, operand) for operand in operands]
    shape, strides, usual = _broadcast(*[(view.shape, view.strides) for view in views])
    views = [
        view if view.strides == steps and view.shape == shape else view.strided(shape, steps)
        for view, steps in zip(views, strides, strict=True)
    ]
    static = _formula(op, dtype, *[view.dtype for view in views]), shape, ()
    return add_node(graph, FORMULA, static, views, [fresh(shape, dtype, order or usual)])[0]


def reduction(op: str, dtype: str, x: Traced, axes: tuple[int, ...], order: Sequence[int] | None = None) -> Traced:
    """The reduced axes stay, with size 1."""
    view = view_in(x._graph, x)
    shape = [1 if axis in axes else size for axis, size in enumerate(view.shape)]
    result = fresh(shape, dtype, order or _broadcast((view.shape, view.strides))[2])
    static = _formula(op, dtype, view.dtype), view.shape, tuple(sorted(axes))
    return add_node(x._graph, FORMULA, static, [view], [result])[0]


def converted(x: Traced, dtype: str) -> Traced:
    return x if x._view.dtype == dtype else elementwise(x._graph, "cast", dtype, x)


def add_copy(graph: Graph, source: View, into: View) -> None:
    """They have one type and shape, and do not overlap."""
    formula = Formula((Term("input", type_name(into.dtype)),), (0,))
    add_node(graph, FORMULA, (formula, into.shape, ()), [source], [into])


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
