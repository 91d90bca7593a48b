"""Reductions, and the statistics and norms that are made of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..errors import Untraceable
from ..formulas import converted, copied, reduction, type_name
from ..traced import Traced, graph_of, implements, lifted, unsupported
from .arguments import MISSING, delivered, miniature, typed, working_type
from .creation import filled
from .ufuncs import mask_of

Axes = tuple[int, ...]

_TERMS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_BOOLEAN_TERMS = _TERMS | {np.add: "max", np.multiply: "min", np.logical_or: "max", np.logical_and: "min"}
# These have no term of their own, but may be applied in any order.
_HALVED = {np.fmax, np.fmin, np.logaddexp, np.logaddexp2, np.hypot, np.gcd, np.logical_xor}
_HALVED |= {np.bitwise_and, np.bitwise_or, np.bitwise_xor}


def _axes(x: Traced, axis: Any) -> Axes:
    if axis is None:
        return tuple(range(x.ndim))
    return normalize_axis_tuple(axis if isinstance(axis, tuple) else operator.index(axis), x.ndim)


def _finished(kept: Traced, axes: Axes, dtype: Any, out: Any, keepdims: Any) -> Traced:
    """From a result that still has the reduced axes."""
    kept = converted(kept, type_name(dtype))
    shape = [size for axis, size in enumerate(kept.shape) if axis not in axes or (keepdims and keepdims is not MISSING)]
    return delivered(kept.reshape(shape) if len(shape) < kept.ndim else kept, out)


def _halved(ufunc: Any, x: Any, axes: Axes) -> Traced:
    for axis in axes:
        while half := x.shape[axis] // 2:
            first, second, rest = np.split(x, [half, 2 * half], axis)
            x = np.concatenate([ufunc(first, second), rest], axis) if rest.size else ufunc(first, second)
    return x


def _folded(ufunc: Any, x: Traced, axes: Axes, where: Any = True, initial: Any = None) -> Any:
    """In the type of `x`, and with the reduced axes kept."""
    graph, dtype = x._graph, x._view.dtype
    term = (_BOOLEAN_TERMS if dtype == "bool" else _TERMS).get(ufunc)
    if not term and ufunc not in _HALVED:
        raise unsupported(f"np.{ufunc.__name__}.reduce")
    mask: Any = None if where is True else np.broadcast_to(mask_of(graph, where), x.shape)
    if not x.size or mask is not None:
        start = np.asarray(ufunc.identity if ufunc.identity is not None else initial or 0).astype(dtype)
        if not x.size:
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
            return filled(graph, shape, dtype, start if initial is None else initial)
        x = np.where(mask, x, start)  # type: ignore[assignment]
    if all(x.shape[axis] == 1 for axis in axes) and not (term and axes):
        result = copied(x, x._view.order)
    else:
        result = reduction(term, dtype, x, axes) if term else _halved(ufunc, x, axes)
    if initial is None and not term:
        initial = None if ufunc.identity is None else np.asarray(ufunc.identity).astype(dtype)
    return result if initial is None else ufunc(typed(graph, initial, dtype), result)


@implements(("ufunc", "reduce"))
def reduce(
    ufunc: Any,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    initial: Any = MISSING,
    where: Any = True,
) -> Traced:
    out = out[0] if isinstance(out, tuple) else out
    x, where = lifted(graph_of(array, out, where, initial), array), True if where is MISSING else where
    if dtype is None and out is not None and ufunc in _TERMS:
        dtype = np.promote_types(x.dtype, out.dtype)
    dtype = ufunc.reduce(miniature(x), axis, dtype, None, True, miniature(initial), where is True).dtype
    x, axes = converted(x, type_name(dtype)), _axes(x, axis if x.ndim else None)
    if ufunc not in (np.maximum, np.minimum):
        x = converted(x, working_type(dtype))
    if initial is not MISSING and initial is not None and not isinstance(initial, Traced):
        initial = np.asarray(initial, dtype)
    return _finished(
        _folded(ufunc, x, axes, where, None if initial is MISSING else initial), axes, dtype, out, keepdims
    )


def _arithmetic(ufunc: Any, a: Any, axis: Any = None, *arguments: Any, **keywords: Any) -> Traced:
    return reduce(ufunc, a, axis, *arguments, **keywords)


def _of_type(ufunc: Any, dtype: Any, a: Any, axis: Any = None, out: Any = None, *rest: Any, **keywords: Any) -> Traced:
    return reduce(ufunc, a, axis, dtype, out, *rest, **keywords)


def _place(term: str, a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Traced:
    x = lifted(graph_of(a, out), a)
    getattr(np, term)(miniature(x), axis)
    axes = _axes(x, axis if x.ndim else None)
    shape = [1 if n in axes else size for n, size in enumerate(x.shape)]
    source, along = (x.reshape(-1), (0,)) if axis is None or not axes else (x, axes)
    places = reduction(term, "int64", source, along, range(source.ndim))
    return _finished(places.reshape(shape), axes, "int64", out, keepdims)


def _register(name: str, function: Callable[..., Any], *others: Any) -> None:
    implements(getattr(np, name), name, *others)(lambda *arguments, **keywords: function(*arguments, **keywords))


_register("sum", partial(_arithmetic, np.add))
_register("prod", partial(_arithmetic, np.multiply))
_register("max", partial(_of_type, np.maximum, None), np.amax)
_register("min", partial(_of_type, np.minimum, None), np.amin)
_register("any", partial(_of_type, np.logical_or, bool))
_register("all", partial(_of_type, np.logical_and, bool))
_register("argmax", partial(_place, "argmax"))
_register("argmin", partial(_place, "argmin"))


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    return np.subtract(np.max(a, axis, keepdims=keepdims), np.min(a, axis, keepdims=keepdims), out=out)


@implements(np.count_nonzero)
def count_nonzero(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return reduce(np.add, a.astype(bool, copy=False), axis, keepdims=keepdims)


def _average(x: Traced, axes: Axes, where: Any, ddof: Any = 0) -> Traced:
    """The sum over the count, in the type of `x`."""
    total, dtype = _folded(np.add, x, axes, where), x._view.dtype
    if where is True and not isinstance(ddof, Traced):
        count: Any = max(math.prod(x.shape[axis] for axis in axes) - np.asarray(ddof).item(), 0)
    else:
        count = np.maximum(np.broadcast_to(mask_of(x._graph, where), x.shape).sum(axes, keepdims=True) - ddof, 0)
    return converted(total / typed(x._graph, count, dtype if "float" in dtype else "float64"), dtype)


def _statistic(a: Any, dtype: Any, out: Any, where: Any) -> tuple[Traced, str, Any]:
    """The array in the type to work in, the result's type, and the mask."""
    x = lifted(graph_of(a, out, where), a)
    dtype = type_name(dtype if dtype is not None else "float64" if x.dtype.kind in "biu" else x.dtype)
    return converted(x, working_type(dtype)), dtype, True if where is MISSING else where


@implements(np.mean, "mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
) -> Traced:
    x, dtype, where = _statistic(a, dtype, out, where)
    axes = _axes(x, axis)
    return _finished(_average(x, axes, where), axes, dtype, out, keepdims)


def _spread(
    root: bool,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    mean: Any = MISSING,
    correction: Any = MISSING,
) -> Traced:
    if correction is not MISSING and ddof != 0:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    x, dtype, where = _statistic(a, dtype, out, where)
    axes = _axes(x, axis)
    centre = _average(x, axes, where) if mean is MISSING or mean is None else mean
    squares = converted(np.square(x - centre), x._view.dtype)
    variance: Any = _average(squares, axes, where, ddof if correction is MISSING else correction)
    return _finished(np.sqrt(variance) if root else variance, axes, dtype, out, keepdims)


_register("var", partial(_spread, False))
_register("std", partial(_spread, True))


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: Any = False) -> Any:
    graph = graph_of(a, weights)
    x = lifted(graph, a)
    axes = _axes(x, axis)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        scale: Any = np.asarray(math.prod(x.shape[n] for n in axes), result.dtype)
    else:
        w = lifted(graph, weights)
        if w.shape != x.shape:
            if axis is None:
                raise TypeError("Axis must be specified when shapes of a and weights differ.")
            if w.shape != tuple(x.shape[n] for n in axes):
                raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
            w = w.transpose(np.argsort(axes)).reshape([size if n in axes else 1 for n, size in enumerate(x.shape)])
        dtype = np.result_type(x.dtype, w.dtype, *(["float64"] if x.dtype.kind in "biu" else []))
        scale = w.sum(axis, dtype, keepdims=keepdims)
        result = np.multiply(x, w, dtype=dtype).sum(axis, keepdims=keepdims) / scale
    return (result, delivered(filled(graph, result.shape, result.dtype, scale))) if returned else result


def _vector_norm(x: Any, axes: Axes, order: Any) -> Any:
    if isinstance(order, str):
        raise ValueError(f"Invalid norm order '{order}' for vectors")
    if order is None or order == 2:
        return np.sqrt(_folded(np.add, np.square(x), axes))
    if order == 0:
        return _folded(np.add, converted(x != 0, x._view.dtype), axes)
    if order == 1:
        return _folded(np.add, abs(x), axes)
    if abs(order) == np.inf:
        return (
            abs(x).max(axes, keepdims=True, initial=None if x.size else 0)
            if order > 0
            else abs(x).min(axes, None, True)
        )
    return _folded(np.add, abs(x) ** float(order), axes) ** (1 / float(order))


def _matrix_norm(x: Any, axes: Axes, order: Any) -> Any:
    if order in (None, "fro", "f"):
        return _vector_norm(x, axes, 2)
    if order in (2, -2, "nuc"):
        raise Untraceable("a norm that needs singular values", "Take it outside the function.")
    if order not in (1, -1, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    summed, other = axes if abs(order) == 1 else axes[::-1]
    return _vector_norm(_vector_norm(x, (summed,), 1), (other,), order * np.inf)


def _norm(kind: Callable[..., Any], x: Traced, axes: Axes, order: Any, keepdims: bool) -> Traced:
    dtype = x.dtype if issubclass(x.dtype.type, np.inexact) else "float64"
    return _finished(kind(converted(x, working_type(dtype)), axes, order), axes, dtype, None, keepdims)


@implements(np.linalg.norm)
def norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    axes = _axes(x, axis)
    if len(axes) not in (1, 2) and (axis is not None or ord is not None):
        raise ValueError("Improper number of dimensions to norm.")
    return _norm(_matrix_norm if len(axes) == 2 else _vector_norm, x, axes, ord, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Traced, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Traced:
    return _norm(_vector_norm, x, _axes(x, axis), ord, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Traced, *, keepdims: bool = False, ord: Any = "fro") -> Traced:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.trace, "trace")
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Traced:
    return reduce(np.add, np.diagonal(a, offset, axis1, axis2), -1, dtype, out)
