"""Written-out attention.

`zj.attention` gives zeros for a fully masked row, where the written form gives NaN, or with a finite fill the mean of
the values. So such rows of a mask are changed to bring that about.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..._checks import chosen_precision, compute_type
from ..._ops.attention import attention
from ...kernels.simd import FLOATS
from ..nodes import Graph, Node, is_written, producer
from ..traced import Traced
from ..views import View
from .matching import Value, match
from .products import is_bare, unbroadcast, values_of
from .rewriting import rewrite

_MAX_SCALE = 2.0**16  # a more extreme factor may be what keeps a product in range, so it stays where it is
_MAX_DIM = 256  # of a head; at 512 the two products are quicker apart
_MAX_STEPS = 6  # between the scores and their softmax
_HIDING = -1e9  # the usual stand-in for -inf; a score this far down is taken to have no weight
_LEVELLING = -1e30  # added to a row of scores, it leaves them all equal
_GUARDED = ("where", ("isnan", "weights"), 0.0, "weights")  # PyTorch's, for zeros in a fully masked row


class Mask(NamedTuple):
    """An array that is added, times `number`; or a condition, with `number` as the score where it is not `keeps`."""

    view: View
    number: float
    keeps: bool | None = None


def _unscaled(value: Value, scale: float = 1.0) -> tuple[Value, float]:
    """The value before any constant factors and divisors, and the scale that they come to."""
    while (core := value.core).op in ("multiply", "divide") and core.operands:
        rest, factor = core.operands[:: -1 if core.op == "multiply" and core.operands[1].number is None else 1]
        if not factor.number:
            break
        moved = scale * factor.number if core.op == "multiply" else scale / factor.number
        if not 1 / _MAX_SCALE <= moved <= _MAX_SCALE:
            break
        value, scale = rest, moved
    return value, scale


def _scores(value: Value, scale: float = 1.0, steps: int = _MAX_STEPS) -> tuple[Value, float, list[Mask]] | None:
    """The product under a softmax, its scale, and the masks from the inside out."""
    value, scale = _unscaled(value, scale)
    core, choices = value.core, []
    if not core.view.buffer.is_temporary or len(core.view.buffer.readers) > 1:
        return None
    if is_bare(core.node):
        return core, scale, []
    if core.op == "add" and core.operands:
        for rest, added in (core.operands, core.operands[::-1]):
            choices.append((rest, Mask(unbroadcast(added.origin.view), scale)))
    elif core.op == "where" and core.operands:
        condition, *branches = core.operands
        for rest, fill, keeps in ((branches[0], branches[1], True), (branches[1], branches[0], False)):
            if fill.number is not None and fill.number * scale <= _HIDING:
                choices.append((rest, Mask(unbroadcast(condition.view), fill.number * scale, keeps)))
    for rest, mask in choices:
        if steps and (found := _scores(rest, scale, steps - 1)):
            return found[0], found[1], [*found[2], mask]
    return None


def _array(graph: Graph, view: View) -> Any:
    """A constant as a plain array, so that work on it is done now."""
    return values_of(view) if view.buffer.constant else Traced(graph, view)


def _combined(graph: Graph, masks: list[Mask], dtype: str) -> Any:
    """One array to add."""
    total: Any = None
    for view, number, keeps in masks:
        array, real = _array(graph, view), np.dtype(dtype).type
        if keeps is None:
            array = array if number == 1 else array * real(number)
            total = array if total is None else total + array
            continue
        fill: Any = real(-np.inf)
        if number > -np.inf:
            hidden = ~array.any(-1, keepdims=True) if keeps else array.all(-1, keepdims=True)
            fill = np.where(hidden, real(_LEVELLING), fill)
        kept = real(0) if total is None else total
        total = np.where(array, kept, fill) if keeps else np.where(array, fill, kept)
    return total


def _masking(graph: Graph, masks: list[Mask], queries: int, keys: int, dtype: str, guarded: bool) -> dict[str, Any]:
    """Keywords of `zj.attention`."""
    if not masks:
        return {}
    total = _combined(graph, masks, dtype)
    if isinstance(total, np.ndarray):
        seen = total == 0
        if seen.any(-1).all() and (seen | (total <= np.float32(_HIDING))).all():
            if seen.all():
                return {}
            is_causal = (seen == np.tri(queries, keys, keys - queries, bool)).all()
            return {"causal": True} if is_causal else {"mask": seen}
    if not guarded and not any(keeps is not None and number > -np.inf for _, number, keeps in masks):
        total = np.where(total.max(-1, keepdims=True) == -np.inf, total.dtype.type(np.nan), total)
    return {"mask": total}


def _batched(view: View, own: tuple[int, ...], batch: tuple[int, ...]) -> Any:
    """A product's matrices, with its `own` leading axes reshaped to `batch`; None if that takes a copy."""
    return view.broadcast_to((*own, *view.shape[-2:]), "").reshape((*batch, *view.shape[-2:]))


def _shared_heads(graph: Graph, value: Value, unscale: bool) -> tuple[View, float]:
    """Keys or values with one head for each run of equal ones, and the factor that they had."""
    view, scale = value.view, 1.0
    rest = _unscaled(value)[0].origin if unscale else value.origin
    # A repeat is a copy that reads along some axis with no stride, which only a view with that axis can follow.
    copy = rest.node if rest.op == "copy" and view.ndim > 2 else None
    runs = (
        [n for n, s in zip(copy.reads[0].shape, copy.reads[0].strides, strict=True) if n > 1 and not s] if copy else []
    )
    for run in runs:
        if view.shape[-3] % run == 0:
            split: Any = view.view((*view.shape[:-3], view.shape[-3] // run, run, *view.shape[-2:]))
            part, factor = Value(split, value.reader, value.root), 1.0
            part, factor = _unscaled(part) if unscale else (part, factor)
            if not (found := part.origin.view).strides[-3]:
                kept = [axis for axis in range(found.ndim) if axis != found.ndim - 3]
                return found.transpose(*kept), factor
    value, scale = _unscaled(value) if unscale else (value, scale)
    return unbroadcast(value.array(graph)._view, -2), scale


def _is_plain(node: Any) -> bool:
    """Whether it is a product of two stacks of float matrices, and nothing more."""
    if not is_bare(node) or node.inputs[0] or node["right"]:
        return False
    return all(view.ndim > 1 and view.dtype in FLOATS for view in node.reads)


def _is_all_of(view: View, node: Node) -> bool:
    """Whether it is the node's result, but for the shape of the leading axes."""
    (result,) = node.results
    in_order = view.is_contiguous() and result.is_contiguous() and view.shape[-2:] == result.shape[-2:]
    return view.is_whole and producer(view) is node and in_order


def _weights(node: Node) -> tuple[Node, bool] | None:
    """The softmax that the product reads, and whether NaN is replaced in between."""
    value = Value(node.reads[0], node, node)
    guard = match(_GUARDED, value) if len(value.view.buffer.readers) == 1 else None
    weights = (guard["weights"] if guard else value).core
    maker: Any = weights.node
    if weights.op != "softmax" or maker["log"] or not _is_all_of(weights.view, maker):
        return None
    if maker["axis"] not in (-1, maker.results[0].ndim - 1) or is_written(maker.reads[0], maker, node):
        return None
    alone = weights.view.buffer.is_temporary and len(weights.view.buffer.readers) == 1 + bool(guard)
    return (maker, bool(guard)) if alone else None


def _guarded(result: Any, v: Any) -> Any:
    """The guard turns a row of weights that NaN has spoilt into zeros, but not a NaN that the values bring."""
    heads = result.shape[-3] // v.shape[-3] if result.ndim > 2 else 1
    clean = np.isfinite(v).all(-2, keepdims=True)
    if heads == 1:
        return np.where(np.isnan(result) & clean, 0, result)
    split = result.reshape(*result.shape[:-3], -1, heads, *result.shape[-2:])
    return np.where(np.isnan(split) & clean[..., None, :, :], 0, split).reshape(result.shape)


def _fuse(graph: Graph, node: Node, known: dict[Any, dict[str, Any]]) -> None:
    if not (weights := _weights(node)) or not (found := _scores(Value(weights[0].reads[0], weights[0], node))):
        return
    (scores, scale, masks), guarded, (result,) = found, weights[1], node.results
    product: Any = scores.node
    if not _is_plain(product) or not _is_all_of(scores.view, product) or product.settings != node.settings:
        return
    precision, *other = {chosen_precision(node.settings, own["precision"]) for own in (node, product)}
    *batch, queries, keys = scores.view.shape
    if other or math.prod(result.shape[:-1]) != math.prod(batch) * queries or result.shape[-2] != queries:
        return
    q, k, v = list[Any]((*product.reads, node.reads[1]))
    k, v = k if product.operator.name == "linear" else k.mT, v if node.operator.name == "matmul" else v.mT
    if max(q.shape[-1], v.shape[-1]) > _MAX_DIM or not q.size or any(is_written(x, product, node) for x in (q, k)):
        return
    if compute_type(result.dtype) != "float64" and product.results[0].dtype == "float64":
        return
    if len(masks) > 1 and any(mask.keeps is not None and mask.number > -np.inf for mask in masks):
        return
    sides = [(q, product), (k, product), (v, node)]
    q, k, v = (_batched(view, own.results[0].shape[:-2], tuple(batch)) for view, own in sides)
    if not (q and k and v):
        return
    query, q_scale = _unscaled(Value(q, product, node))
    k, k_scale = _shared_heads(graph, Value(k, product, node), True)
    v, _ = _shared_heads(graph, Value(v, node, node), False)

    def compute() -> Any:
        how = queries, keys, compute_type(result.dtype), guarded
        steady = all(producer(mask.view) or not mask.view.buffer.writers for mask in masks)
        key = tuple(masks), how, node.settings, None if steady else node
        if key not in known:  # layers share a mask
            with np.errstate(all="ignore"):
                known[key] = _masking(graph, masks, *how)
        values: Any = Traced(graph, v)
        keywords = {"scale": scale * q_scale * k_scale, "precision": precision, "dtype": result.dtype, **known[key]}
        made: Any = attention(query.array(graph), Traced(graph, k), values, **keywords)
        return (_guarded(made, values) if guarded else made).reshape(result.shape)

    rewrite(graph, node, compute)


def fuse(graph: Graph) -> None:
    known: dict[Any, dict[str, Any]] = {}
    for node in graph:
        if _is_plain(node):
            _fuse(graph, node, known)
