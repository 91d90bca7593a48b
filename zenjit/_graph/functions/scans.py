"""Running sums and products."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..._call import Operator
from ...dispatch.planners import indexing
from ..errors import Untraceable
from ..formulas import assign, converted, memory_order
from ..traced import Traced, add_node, graph_of, implements, lifted, view_in
from ..views import fresh

SCAN = Operator("scan", "x", indexing.scan, takes_results=True)


@implements(("ufunc", "accumulate"))
def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Traced:
    if ufunc not in (np.add, np.multiply, np.maximum, np.minimum):
        raise Untraceable(f"np.{ufunc.__name__}.accumulate", "Use that of add, multiply, maximum or minimum.")
    out = out[0] if isinstance(out, tuple) else out
    graph = graph_of(array, out)
    x = lifted(graph, array)
    axis = normalize_axis_index(axis, x.ndim)
    if out is not None and out.shape != x.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {x.shape}")
    name = ufunc.resolve_dtypes(
        (None if out is None else out.dtype, x.dtype, None),
        signature=(None if dtype is None else np.dtype(dtype), None, None),
        casting="unsafe",
        reduction=True,
    )[0].name
    order = memory_order([x._view.broadcast_to(x.shape, "").strides])  # the result's axes lie as the array's do
    source = view_in(graph, converted(x, name)).transpose(*order)
    (result,) = add_node(graph, SCAN, (ufunc.__name__, order.index(axis)), [source], [fresh(source.shape, name)])
    result = result.transpose(np.argsort(order))
    if out is not None:
        assign(out, result)
    return result if out is None else out


def _cumulative(ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Traced:
    x = lifted(graph_of(a, out), a)
    return accumulate(ufunc, x.reshape(-1) if axis is None or not x.ndim else x, axis or 0, dtype, out)


@implements(np.cumsum, "cumsum")
def cumsum(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Traced:
    return _cumulative(np.add, a, axis, dtype, out)


@implements(np.cumprod, "cumprod")
def cumprod(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Traced:
    return _cumulative(np.multiply, a, axis, dtype, out)
