"""Finding expressions in a graph, through views, copies and casts.

A pattern is one of these:

    "x"                    anything, and the same wherever the name recurs
    0.5                    a constant that is this number in its type
    ("add", "x", 1.0)      an operation on patterns; all reductions of a match must have the same axes
    [first, second]        any of these
    a function             of the value and the names found so far, which says whether the value will do
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ...dispatch.program.operands import replace
from ...kernels.simd import FLOATS
from ...kernels.simd.lazy import lazy
from ..formulas import FORMULA
from ..nodes import Graph, Node, is_written
from ..traced import Traced
from ..views import Buffer, View, rebased
from .products import unbroadcast, values_of

Pattern = Any
Found = dict[str, Any]

_MOVES = ("copy", "cast")
_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
_MAX_WRITERS = 4  # as for a concatenation of a few parts; searching a buffer with many would take quadratic time
_MAX_DEPTH = 6  # of a comparison; also bounds a run of copies
_compared: WeakKeyDictionary[Buffer, dict[Any, bool]] = WeakKeyDictionary()  # every layer asks about the same tables


def operation(node: Node) -> str:
    """The name of a formula's one term, "copy", or an operator's name. For a longer formula, "formula"."""
    if node.operator is not FORMULA:
        return node.operator.name
    terms = node.static[0].terms
    return "copy" if len(terms) == 1 else terms[-1].op if len(terms) == len(node.inputs) + 1 else "formula"


def _writer(view: View, reader: Node) -> Node | None:
    """The last node before the reader that writes any of the view."""
    writers, last = view.buffer.writers, None
    for node in writers if len(writers) <= _MAX_WRITERS else ():
        is_later = node.position < reader.position and (not last or last.position < node.position)
        if is_later and (len(writers) == 1 or any(map(view.overlaps, node.writes))):
            last = node
    if not last or last.operator.updates or len(last.results) != 1:
        return None
    return last if last.results[0].dtype == view.dtype else None


class Value:
    """A view as some node reads it, and how it was computed.

    Its operands have its shape, whatever views lie between, and still hold their values when `root` runs.
    """

    def __init__(self, view: View, reader: Node, root: Node, node: Node | None = None) -> None:
        self.view, self.reader, self.root = view, reader, root
        self.axes: tuple[int, ...] = ()  # of a reduction, once its operands are known
        self.node = node or _writer(view, reader)
        self.op = operation(self.node) if self.node else ""

    @lazy
    def operands(self) -> list[Value]:
        """Empty unless it is a formula's, and they can be had."""
        node = self.node
        if not node or node.operator is not FORMULA or not self.view.size:
            return []
        result = node.results[0]
        if node["reduced"]:
            views: Any = [self._folded(node.reads[0], result, node["reduced"])]
        elif self.view.same_elements(result):
            views = node.inputs
        else:
            views = [rebased(self.view, result, view) for view in node.reads]
        if not all(views) or any(is_written(view, node, self.root) for view in views):
            return []
        return [Value(view, node, self.root) for view in views]

    def _folded(self, whole: View, result: View, reduced: tuple[int, ...]) -> View | None:
        """A reduction's operand. The axes along which this value repeats must be the reduced ones."""
        view = self.view
        self.axes = tuple(axis for axis, size in enumerate(view.shape) if size > 1 and not view.strides[axis])
        runs = [(whole.shape[axis], whole.strides[axis]) for axis in reduced if whole.shape[axis] > 1]
        first = rebased(view, result, replace(whole, shape=result.shape))
        if not first or not runs or [view.shape[axis] for axis in self.axes] != [size for size, _ in runs]:
            return None
        strides = dict(zip(self.axes, (stride for _, stride in runs), strict=True))
        return replace(first, strides=tuple(strides.get(axis, own) for axis, own in enumerate(first.strides)))

    def _before(self, narrowest: int) -> Value:
        """Before copies, and casts among floats that widen or that give this many bytes."""
        value = self
        for _ in range(_MAX_DEPTH):
            if value.op not in _MOVES or value.view.dtype not in FLOATS or not value.operands:
                break
            source, size = value.operands[0].view, value.view.itemsize
            if source.dtype not in FLOATS or not (value.op == "copy" or size > source.itemsize or size >= narrowest):
                break
            value = value.operands[0]
        return value

    @property
    def origin(self) -> Value:
        """The earliest value that is exactly equal."""
        return self._before(16) if self.op in _MOVES else self

    @property
    def core(self) -> Value:
        """Also before roundings that are no coarser than the root's."""
        return self._before(self.root.results[0].itemsize) if self.op in _MOVES else self

    @lazy
    def number(self) -> float | None:
        """If it is one constant throughout."""
        view = self.origin.view
        if not view.buffer.constant or unbroadcast(view).size != 1:
            return None
        return float(values_of(replace(view, shape=(), strides=())))

    def is_near(self, magic: float) -> bool:
        """A short number must be exact. A long one may be off in the last place, as typed or computed ones are."""
        return self.number is not None and abs(self.number - magic) <= _tolerance(magic, self.view.dtype)

    def equals(self, other: Value, depth: int = _MAX_DEPTH) -> bool:
        """False unless they surely have the same elements."""
        a, b = self.origin, other.origin
        if a.view.dtype != b.view.dtype:
            return False
        if a.view.same_elements(b.view):
            return True
        if a.view.buffer.constant and b.view.buffer.constant:
            return _same_constants(a.view, b.view)
        if a.op == "gather" and a.node is b.node:
            return _same_picks(a.node, a.view, b.view)
        if not depth or a.op != b.op or a.op == "formula" or not a.operands or len(a.operands) != len(b.operands):
            return False
        return a.axes == b.axes and all(x.equals(y, depth - 1) for x, y in zip(a.operands, b.operands, strict=True))

    def array(self, graph: Graph) -> Traced:
        """For an operator to read: before copies and widening, unless they are what made its rows contiguous."""
        view = self.origin.view
        return Traced(graph, view if view.is_contiguous(-1) or not self.view.is_contiguous(-1) else self.view)


def _same_constants(a: View, b: View) -> bool:
    known, key = _compared.setdefault(a.buffer, {}), (a.offset, a.layout, b.buffer.constant.key, b.offset, b.layout)
    if key not in known:
        shape = tuple(n if s or t else 1 for n, s, t in zip(a.shape, a.strides, b.strides, strict=True))
        known[key] = values_of(replace(a, shape=shape)).tobytes() == values_of(replace(b, shape=shape)).tobytes()
    return known[key]


def _same_picks(gather: Any, a: View, b: View) -> bool:
    """Whether two parts of its result come by the same indices from equal parts of a constant table."""
    (table, *indices), (result,) = gather.reads, gather.results
    if not table.buffer.constant:
        return False
    start = replace(table, shape=result.shape, strides=table.strides[: result.ndim])
    sources = start, *(each.broadcast_to(result.shape, "") for each in indices)
    pairs: list[Any] = [(rebased(a, result, source), rebased(b, result, source)) for source in sources]
    if not all(map(all, pairs)) or not all(first.same_elements(second) for first, second in pairs[1:]):
        return False
    sizes, strides = table.shape[result.ndim :], table.strides[result.ndim :]
    return _same_constants(*(replace(v, shape=v.shape + sizes, strides=v.strides + strides) for v in pairs[0]))


@cache
def _tolerance(magic: float, dtype: str) -> float:
    if dtype not in FLOATS or (math.frexp(magic)[0] * 2**24).is_integer():
        return 0.0
    return abs(magic) * float(np.nextafter(np.ones((), dtype), np.array(2, dtype)) - 1)


def comes_from(node: Node, ops: Container[str], depth: int) -> bool:
    """Whether one of these operations is at most this far back. It spares most nodes a closer look."""
    for view in node.inputs:
        for writer in view.buffer.writers if view and len(view.buffer.writers) <= _MAX_WRITERS else ():
            op = operation(writer)
            if op in ops or (depth > 1 and writer.operator is FORMULA and comes_from(writer, ops, depth - 1)):
                return True
    return False


def result_of(node: Node, part: View | None = None) -> Value:
    return Value(part or node.results[0], node, node, node)


def matches(pattern: Pattern, value: Value, found: Found) -> Iterator[Found]:
    """Each way to match, as `found` with the new names' values."""
    kind = type(pattern)
    if kind is tuple:
        core = value.core
        if core.op == pattern[0] and len(operands := core.operands) == len(pattern) - 1:
            if core.axes and found.get("axes", core.axes) != core.axes:
                return
            found = {**found, "axes": core.axes} if core.axes else found
            yield from _all(pattern[1:], operands, found)
            if core.op in _COMMUTATIVE:
                yield from _all(pattern[1:], operands[::-1], found)
    elif kind is list:
        op = value.core.op
        for choice in pattern:
            if type(choice) is not tuple or choice[0] == op:
                yield from matches(choice, value, found)
    elif kind is str:
        if pattern not in found:
            yield {**found, pattern: value}
        elif found[pattern].equals(value):
            yield found
    elif value.is_near(pattern) if kind is float else pattern(value, found):
        yield found


def _all(patterns: tuple[Pattern, ...], values: list[Value], found: Found) -> Iterator[Found]:
    for first in matches(patterns[0], values[0], found):
        if len(patterns) == 1:
            yield first
        else:
            yield from _all(patterns[1:], values[1:], first)


def match(pattern: Pattern, value: Value, found: Found | None = None) -> Found | None:
    return next(matches(pattern, value, found or {}), None)


def times(pattern: Pattern, factor: float) -> Pattern:
    return [("multiply", pattern, factor), ("divide", pattern, 1 / factor)]


def square(pattern: Pattern) -> Pattern:
    return [("square", pattern), ("power", pattern, 2.0), ("multiply", pattern, pattern)]


def inverse(pattern: Pattern) -> Pattern:
    return [("reciprocal", pattern), ("divide", 1.0, pattern), ("power", pattern, -1.0)]


def over(pattern: Pattern, divisor: Pattern) -> Pattern:
    return [("divide", pattern, divisor), ("multiply", inverse(divisor), pattern)]


def negated(pattern: Pattern) -> Pattern:
    return [("negative", pattern), ("multiply", pattern, -1.0)]
