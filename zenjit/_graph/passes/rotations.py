"""Written-out rotary embeddings."""

from __future__ import annotations

from typing import Any

from ..._ops.transformer import rope
from ...dispatch.program.operands import replace
from ..nodes import Graph, Node, is_read, is_written
from ..traced import Traced
from ..views import View
from .copies import is_copy
from .matching import Found, Value, match, matches, negated, result_of
from .products import has_short_rows, unbroadcast
from .rewriting import remove_unused, rewrite

_MAX_PARTS = 4  # the two turned ones, and what is passed through
_LEAST_PAIRS = 8  # a vector of them
_SECOND = ("add", ("multiply", "b", "cos"), ("multiply", "a", "sin"))
_FIRST = [
    ("subtract", ("multiply", "a", "cos"), ("multiply", "b", "sin")),
    ("add", ("multiply", "a", "cos"), [("multiply", negated("b"), "sin"), ("multiply", "b", negated("sin"))]),
]


def _pairs(a: View, b: View) -> tuple[View, bool] | None:
    """The array of which they are the halves, or the even and odd elements; and whether it is the latter."""
    if not a.ndim or a.buffer is not b.buffer or not replace(a, offset=b.offset).same_elements(b):
        return None
    size, stride, apart = a.shape[-1], a.strides[-1], b.offset - a.offset
    interleaved = size > 1 and stride == 2 * apart
    if apart <= 0 or not (interleaved or size == 1 or apart == size * stride):
        return None
    stride = apart if interleaved or size == 1 else stride
    return replace(a, shape=(*a.shape[:-1], 2 * size), strides=(*a.strides[:-1], stride)), interleaved


def _turned(graph: Graph, node: Node, first: View, second: View, found: Found) -> bool:
    source, target = _pairs(found["a"].origin.view, found["b"].origin.view), _pairs(first, second)
    if not source or not target or source[1] != target[1] or source[0].dtype != first.dtype:
        return False
    if has_short_rows(first, first.shape[-1], _LEAST_PAIRS):
        return False
    cos, sin = (Traced(graph, unbroadcast(found[name].origin.view)) for name in ("cos", "sin"))
    x: Any = Traced(graph, source[0])
    rewrite(graph, node, lambda: rope(x, cos, sin, interleaved=source[1]), target[0])  # type: ignore[arg-type,return-value]
    return True


def _without_unit_axis(view: View) -> View:
    """A part of a stack may have its new axis."""
    is_unit = view.ndim > 1 and view.shape[-1] == 1
    return replace(view, shape=view.shape[:-1], strides=view.strides[:-1]) if is_unit else view


def joined(graph: Graph, node: Node, value: Value) -> bool:
    """Each of the pair's members is computed alone, and copied into its place."""
    second, writers = _without_unit_axis(value.view), value.view.buffer.writers
    if not 1 < len(writers) <= _MAX_PARTS:
        return False
    for other in [w for w in writers if w.position < node.position and is_copy(w)]:
        first = _without_unit_axis(other.results[0])
        if not _pairs(first, second) or is_read(first, other, node) or is_written(first, other, node):
            continue
        if any(first.overlaps(view) for view in node.reads):
            continue
        for found in matches(_SECOND, result_of(node, second), {}):
            if match(_FIRST, Value(first, other, node, other), found) and _turned(graph, node, first, second, found):
                graph.remove(other)
                remove_unused(graph, other)
                return True
    return False


def rotated(graph: Graph, node: Node, value: Value) -> bool:
    """`x * cos + rotate_half(x) * sin`, where the angles are known to repeat."""
    whole, products = value.view, [operand.core for operand in value.operands]
    if not whole.ndim or whole.shape[-1] % 2 or [product.op for product in products] != ["multiply"] * 2:
        return False
    if not any(len(factor.view.buffer.writers) > 1 for product in products for factor in product.operands):
        return False
    half, step = whole.shape[-1] // 2, whole.strides[-1]
    for stride, apart in ((step, half * step), (2 * step, step)):
        first = replace(whole, shape=(*whole.shape[:-1], half), strides=(*whole.strides[:-1], stride))
        second = replace(first, offset=first.offset + apart)
        for found in matches(_SECOND, result_of(node, second), {}):
            if match(_FIRST, result_of(node, first), found) and _turned(graph, node, first, second, found):
                return True
    return False
