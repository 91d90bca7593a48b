"""A border of zeros around a convolution's input, as the convolution's own padding."""

from __future__ import annotations

from itertools import combinations
from typing import Any

from ...dispatch.planners.conv import methods
from ...dispatch.program.operands import replace
from ..nodes import Graph, Node, is_written
from ..views import View, rebased
from .copies import is_copy
from .matching import Value
from .rewriting import remove_unused

_MAX_WRITERS = 5  # the image and four borders


def _inner_copy(x: View, node: Node) -> Node | None:
    """The copy that fills all of `x` that is not zeros."""
    writers = list(x.buffer.writers)
    if not x.buffer.is_temporary or not x.is_whole or not 1 < len(writers) <= _MAX_WRITERS:
        return None
    if not all(is_copy(w) and w.position < node.position and w.results[0].dtype == x.dtype for w in writers):
        return None
    others = [w for w in writers if Value(w.reads[0], w, w).number != 0]
    if len(others) != 1 or any(is_written(view, others[0], node) for view in (*others[0].reads, *others[0].results)):
        return None
    parts = [w.results[0] for w in writers]
    tiled = sum(part.size for part in parts) == x.size and not any(a.overlaps(b) for a, b in combinations(parts, 2))
    return others[0] if tiled or any(part.is_whole for part in parts) else None


def _unpadded(node: Node) -> Node | None:
    x, method, now = node.reads[bool(node.inputs[0])], node["method"], node.settings
    if not (copy := _inner_copy(x, node)):
        return None
    (into,), conv = copy.results, method.problem.conv
    sizes = {stride: size for size, stride in zip(into.shape, into.strides, strict=True) if size > 1}
    inner: Any = x
    for axis, name in ((x.ndim - 3, "down"), (x.ndim - 2, "across")):
        own, stride = getattr(conv, name), x.strides[axis]
        if own.size > 1:
            before, size = into.offset // stride % own.size, sizes.get(stride, 1)
            inner, after = inner.sliced(axis, before, before + size), own.size - before - size
            conv = conv._replace(**{name: own._replace(size=size, before=own.before + before, after=own.after + after)})
            if after < 0:
                return None
    source = rebased(inner, into, copy.reads[0]) if inner.size == into.size else None
    if not source or source.buffer is x.buffer:
        return None
    chosen = methods.choose(now.isa, method.problem._replace(conv=conv), method.algorithm, now.batch_invariant)
    if (chosen.path, chosen.tile) != (method.path, method.tile):  # the filter's pack is for that one
        return None
    return replace(node, static=node.static_with(method=chosen), inputs=[node.inputs[0], source, *node.inputs[2:]])


def absorb(graph: Graph) -> None:
    for node in graph:
        if node.operator.name in ("conv1d", "conv2d") and not node["layout"] and (unpadded := _unpadded(node)):
            graph.remove(node)
            graph.add(unpadded)
            remove_unused(graph, node)
