"""Stores by index, such as into a cache of keys, take on the rounding and the rope before them."""

from __future__ import annotations

from typing import Any

from ..._call import Operator
from ...dispatch.planners import indexing
from ...dispatch.program.operands import replace
from ...kernels.simd import FLOATS
from ..nodes import Graph, Node, is_written, producer
from ..picks import SCATTER
from ..views import View, rebased
from .matching import operation
from .rewriting import swap

ROPE_AND_STORE = Operator("rope", "cache x cos sin indices", indexing.rope_and_scatter, (0,), takes_results=True)


def _maker(store: Node) -> Node | None:
    """Of the values, if they are for this store alone, and could as well be made there."""
    into, values, *ids = store.reads
    maker = producer(values)
    if not maker or not values.buffer.is_temporary or len(values.buffer.readers) > 1 or len(maker.results) > 1:
        return None
    if values.dtype != maker.results[0].dtype or any(view.buffer is values.buffer for view in (into, *ids)):
        return None
    return None if any(is_written(view, maker, store) or view.overlaps(into) for view in maker.reads) else maker


def _moved(store: Node, maker: Node, view: View) -> Any:
    """What the store would read of a view that has the shape of the maker's result."""
    return rebased(store.reads[1], maker.results[0], view)


def _with_cast(store: Node, cast: Node) -> Node | None:
    if operation(cast) != "cast" or cast.results[0].dtype not in ("float16", "bfloat16"):
        return None
    (source,) = cast.reads
    values = source.dtype == "float32" and source.shape == cast.results[0].shape and _moved(store, cast, source)
    return replace(store, inputs=[store.inputs[0], values, *store.inputs[2:]]) if values else None


def _with_rope(store: Node, rope: Node) -> Node | None:
    into, values, *ids = store.reads
    if rope.operator.name != "rope" or not values.is_whole or any(view.dtype not in FLOATS for view in rope.reads):
        return None
    (result,), (x, *angles) = rope.results, rope.reads
    dim, last = result.shape[-1], values.ndim - 1
    if values.shape[-1:] != (dim,) or not dim or (values.step(-1), result.step(-1), into.step(last)) != (1, 1, 1):
        return None
    if any(each.shape[-1:] not in ((), (1,)) for each in ids) or values.dtype not in (into.dtype, "float32"):
        return None
    # Only the rows move: the angles' last axis is half as long.
    rows, own = _rows(values), _rows(result)
    found = [rebased(rows, own, _rows(view, result.shape[:-1])) for view in (x, *angles)]
    if not all(found):
        return None
    turned = [
        new.strided((*new.shape, n), (*new.strides, old.broadcast_to((*result.shape[:-1], n), "").strides[-1]))
        for new, old, n in zip(filter(None, found), (x, *angles), (dim, dim // 2, dim // 2), strict=True)
    ]
    static = *store.static[:2], bool(rope["interleaved"]), result.dtype
    return replace(store, operator=ROPE_AND_STORE, static=static, inputs=[into, *turned, *ids])


def _rows(view: View, shape: tuple[int, ...] | None = None) -> View:
    """The first element of each."""
    if shape is not None:
        view = view.broadcast_to((*shape, view.shape[-1] if view.ndim else 1), "")
    return view.strided(view.shape[:-1], view.strides[:-1])


def fuse(graph: Graph) -> None:
    for node in graph:
        for absorb in _with_cast, _with_rope:
            maker = _maker(node) if node.operator is SCATTER and not node["op"] else None
            if maker and (fused := absorb(node, maker)):
                graph.remove(maker)
                swap(graph, {node: fused})
