"""NumPy's ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._ops.products import matmul
from ..formulas import assign, converted, elementwise, reduction
from ..traced import Traced, graph_of, implements


@implements(("ufunc", "__call__"))
def call(ufunc: np.ufunc, *inputs: Any, out: Any = None) -> Traced:
    graph = graph_of(*inputs, *(out or ()))
    inputs = tuple(x if type(x) in (int, float) or isinstance(x, Traced) else np.asarray(x) for x in inputs)
    *wanted, result = ufunc.resolve_dtypes((*(getattr(x, "dtype", type(x)) for x in inputs), None))
    operands = (
        converted(x, t.name) if isinstance(x, Traced) else np.asarray(x, t) for x, t in zip(inputs, wanted, strict=True)
    )
    value = elementwise(graph, ufunc.__name__, result.name, *operands)
    if out:
        assign(out[0], value)
    return out[0] if out else value


@implements(np.sum, "sum")
def total(x: Traced, axis: Any = None, keepdims: bool = False) -> Traced:
    axes = tuple(range(x.ndim)) if axis is None else np.lib.array_utils.normalize_axis_tuple(axis, x.ndim)
    kept = reduction("sum", x.dtype.name, x, axes)
    return kept if keepdims else kept.reshape([n for axis, n in enumerate(x.shape) if axis not in axes])


implements(np.matmul)(matmul)
