"""Written-out norms and softmax, and the elementwise work that their kernels can take on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..._ops import norms
from ..._ops.transformer import softmax
from ...dispatch.program.operands import replace
from ...kernels.simd import FLOATS
from ..nodes import Graph, Node, is_written, producer
from ..traced import Traced
from ..views import View
from .copies import can_write
from .epilogues import aligned
from .matching import Found, Pattern, Value, inverse, matches, operation, over, square
from .products import has_short_rows, unbroadcast
from .rewriting import readers_moved, rewrite, swap

_LEAST_NORM, _LEAST_SOFTMAX = 32, 16  # widths; a formula is 1.5 times quicker at 16 and at 10, and 7 times at 3


def _count(value: Value, found: Found) -> int:
    return math.prod(value.view.shape[axis] for axis in found["axes"])


def _mean(pattern: Pattern) -> Pattern:
    return [
        ("divide", ("sum", pattern), lambda value, found: value.is_near(float(_count(value, found)))),
        ("multiply", ("sum", pattern), lambda value, found: value.is_near(1 / _count(value, found))),
    ]


def _normalized(x: Pattern) -> Pattern:
    variance = [("add", _mean(square(x)), "eps"), *_mean(square(x))]
    root = [("sqrt", variance), ("power", variance, 0.5)]
    factor = [*inverse(root), ("power", variance, -0.5), ("sqrt", inverse(variance))]
    weighted = [x, ("multiply", x, "weight")]
    return [("divide", weighted, root), ("multiply", factor, weighted), ("multiply", ("multiply", factor, "weight"), x)]


_NORMS: list[tuple[Callable[..., Any], Pattern]] = [
    (norms.layer_norm, _normalized(("subtract", "x", _mean("x")))),
    (norms.rms_norm, _normalized("x")),
]
_SHIFTED = ("subtract", "x", ("max", "x"))
_TOTAL = ("sum", ("exp", _SHIFTED))
_SOFTMAX = over(("exp", _SHIFTED), _TOTAL)
_LOG_SOFTMAX = [("subtract", _SHIFTED, ("log", _TOTAL)), ("subtract", "x", ("add", ("log", _TOTAL), ("max", "x")))]


def _parameter(view: View, first: int) -> View | None:
    """Without the axes before `first`, if it only repeats along them."""
    if view.dtype not in FLOATS or math.prod(unbroadcast(view).shape[:first]) != 1:
        return None
    return replace(view, shape=view.shape[first:], strides=view.strides[first:])


def _along_rows(graph: Graph, node: Node, found: Found, function: Callable[..., Any], **keywords: Any) -> bool:
    """Call an operator with the reduced axes last. Where they do not lie so, a formula's loops do better."""
    result, axes = node.results[0], found["axes"]
    if has_short_rows(result, _count(found["x"], found), _LEAST_SOFTMAX if function is softmax else _LEAST_NORM):
        return False
    order, first = [*(axis for axis in range(result.ndim) if axis not in axes), *axes], result.ndim - len(axes)
    order[:first] = [axis for axis in result.order if axis not in axes] if not result.is_contiguous() else order[:first]
    choices = (value.view.transpose(*order) for value in (found["x"].origin, found["x"]))
    x = next((view for view in choices if view.is_contiguous(first)), None)
    if not x or not result.transpose(*order).is_contiguous(first):
        return False
    if "weight" in found:
        if not (weight := _parameter(found["weight"].origin.view.transpose(*order), first)):
            return False
        keywords["weight"] = Traced(graph, weight)

    def compute() -> Traced:
        made = function(Traced(graph, x), axis=first, dtype=result.dtype, **keywords)._view
        return Traced(graph, made.transpose(*map(order.index, range(result.ndim))))

    rewrite(graph, node, compute)
    return True


def written_norm(graph: Graph, node: Node, value: Value) -> bool:
    for function, pattern in _NORMS:
        for found in matches(pattern, value, {}):
            eps = found["eps"].number if "eps" in found else 0.0
            if eps is not None and 0 <= eps < math.inf and _along_rows(graph, node, found, function, eps=eps):
                return True
    return False


def written_softmax(graph: Graph, node: Node, value: Value) -> bool:
    log = value.op == "subtract"
    found = next(matches(_LOG_SOFTMAX if log else _SOFTMAX, value, {}), None)
    return bool(found and len(found["axes"]) == 1 and _along_rows(graph, node, found, softmax, log=log))


def _joined(maker: Node, op: str, other: View | None, dtype: str) -> Node | None:
    """The operator with one more operation, in the order in which its kernel does them."""
    name = maker.operator.name
    if not other:
        narrows = maker.results[0].dtype == "float32" and dtype in ("float16", "bfloat16")
        return replace(maker, static=maker.static_with(dtype=dtype)) if narrows else None
    if name == "softmax" or other.dtype not in FLOATS:
        return None
    x, weight, bias = (*maker.inputs, None)[:3]
    parameter = _parameter(other, maker["axis"] % other.ndim)
    if op == "multiply":
        return replace(maker, inputs=[x, parameter, *maker.inputs[2:]]) if parameter and not (weight or bias) else None
    if name != "layer_norm":
        return None
    if parameter and not bias:
        return replace(maker, inputs=[x, weight, parameter])
    return replace(maker, operator=norms._LAYER_NORM_ADD, inputs=[x, weight, bias, other])


def ending(graph: Graph, node: Node, value: Value) -> bool:
    """A weight, a bias, a residual or a narrower type after a norm; or that type after softmax."""
    for place, read in enumerate(node.reads):
        maker = producer(read)
        if not maker or maker.operator.name not in ("layer_norm", "rms_norm", "softmax"):
            continue
        others = node.reads[:place] + node.reads[place + 1 :]
        if not read.buffer.is_temporary or len(read.buffer.readers) > 1 or any(o.buffer is read.buffer for o in others):
            continue
        views: list[Any] = [aligned(maker.results[0], read, view) for view in (*node.results, *others)]
        if not all(views) or any(is_written(view, maker, node) for view in maker.reads):
            continue
        if joined := _joined(maker, value.op, views[1] if others else None, value.view.dtype):
            joined.results, joined.position = views[:1], node.position
            if can_write(joined):
                graph.remove(maker)
                swap(graph, {node: joined})
                return True
    return False


def _can_accumulate(addend: View, add: Node, total: View) -> bool:
    """Whether the sum can take the place of one of its operands."""
    buffer = addend.buffer
    if not buffer.is_temporary or not addend.is_whole or not addend.is_contiguous() or addend.shape != total.shape:
        return False
    alone = sum(view.buffer is buffer for view in add.reads) == 1
    return alone and all(node.position <= add.position for node in (*buffer.readers, *buffer.writers))


def add_and_norm(graph: Graph) -> None:
    """For the sums that no epilogue has taken."""
    for node in graph:
        if node.operator.name != "rms_norm" or not (add := producer(total := node.reads[0])):
            continue
        if operation(add) != "add" or not total.buffer.is_temporary or total.layout != add.results[0].layout:
            continue
        if total.dtype not in FLOATS or any(other.position < node.position for other in total.buffer.readers):
            continue
        for x, residual in (add.reads, add.reads[::-1]):
            moved = readers_moved(total, residual) if _can_accumulate(residual, add, total) else None
            if moved and not is_written(x, add, node) and total.buffer not in [v.buffer for v in node.reads[1:]]:
                fused = replace(node, operator=norms._ADD_RMS_NORM, inputs=[x, node.inputs[1], None, residual])
                if can_write(fused):
                    graph.remove(add)
                    swap(graph, {**moved, node: fused})
                    break
