"""NumPy's elementwise functions that are not ufuncs, and the refusal of those whose shapes depend on data."""

from __future__ import annotations

from typing import Any, NoReturn

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..errors import Untraceable
from ..formulas import assign, converted, elementwise, type_name
from ..traced import Traced, graph_of, implements, lifted
from .arguments import MISSING, NUMBERS, delivered, miniature, operand, typed


def _refusal(name: str) -> Any:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        remedy = "Keep the shape with np.where(mask, x, fill) or a reduction's where=, or call it outside the function."
        raise Untraceable(f"{name}, whose shape depends on the data", remedy)

    return refuse


_DATA_SHAPED = "nonzero flatnonzero argwhere compress extract trim_zeros unique unique_all unique_counts"
for _name in f"{_DATA_SHAPED} unique_inverse unique_values union1d intersect1d setdiff1d setxor1d".split():
    implements(getattr(np, _name), _name)(_refusal(f"np.{_name}"))


def _common_type(*values: Any) -> str:
    return type_name(np.result_type(*(value if type(value) in NUMBERS else value.dtype for value in values)))


@implements(np.where)
def where(condition: Any, *choices: Any) -> Traced:
    if not choices:
        _refusal("np.where of one argument")()
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    graph, values = graph_of(condition, *choices), [operand(choice) for choice in choices]
    dtype = _common_type(*values)
    if "int" in dtype:  # unlike a ufunc, NumPy's may wrap a Python integer round
        values = [np.where(True, value, np.zeros((), dtype)) if type(value) is int else value for value in values]
    operands = typed(graph, operand(condition), "bool"), *(typed(graph, value, dtype) for value in values)
    return elementwise(graph, "where", dtype, *operands)


@implements(np._core.umath.clip)  # type: ignore[attr-defined]
def _clip_ufunc(*operands: Any, out: Any = (None,), **keywords: Any) -> Any:
    """What a plain array's method calls."""
    return clip(*operands, out=out[0], **keywords)


@implements(np.clip, "clip")
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None, **keywords: Any
) -> Any:
    given = (min if a_min is None or a_min is MISSING else a_min), (max if a_max is None or a_max is MISSING else a_max)
    graph = graph_of(a, *given, out)
    x: Any = lifted(graph, a)
    low: Any
    high: Any
    low, high = (None if bound is None or bound is MISSING else operand(bound) for bound in given)
    if x.dtype.kind in "iu":
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    if low is None and high is None:
        return np.positive(x, out=out, **keywords)
    if low is None or high is None:
        return np.maximum(x, low, out=out, **keywords) if high is None else np.minimum(x, high, out=out, **keywords)
    dtype = type_name(keywords.get("dtype") or np.clip(*map(miniature, (x, low, high))).dtype)
    x, low, high = (typed(graph, value, dtype) for value in (x, low, high))
    return np.minimum(np.maximum(x, low), high, out=out, **keywords)


@implements(np.round, np.around, "round")
def rounded(a: Any, decimals: int = 0, out: Any = None) -> Any:
    is_integer = a.dtype.kind in "iu"
    if is_integer and decimals >= 0:
        return delivered(np.copy(a), out, "same_kind")  # type: ignore[arg-type]
    if not decimals:
        return np.rint(a, out=out)
    dtype = np.round(np.zeros(1, a.dtype), decimals).dtype
    scale = 10.0 ** abs(decimals)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    return delivered(converted(back(np.rint(there(a, scale)), scale), type_name(dtype)), out, "same_kind")


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return delivered(np.copy(x)) if copy else x  # type: ignore[arg-type]
    value, largest = x, ml_dtypes.finfo(x.dtype).max
    for mask, given, default in (
        (np.isnan(x), nan, 0),
        (x == np.inf, posinf, largest),
        (x == -np.inf, neginf, -largest),
    ):
        value = where(mask, typed(x._graph, operand(default if given is None else given), x._view.dtype), value)
    if copy or x._is_scalar:
        return delivered(value)
    assign(x, value)
    return x


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = operand(a), operand(b)
    b = float(b) if type(b) in NUMBERS else b.astype(np.result_type(b.dtype, 1.0), copy=False)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


def _lower(m: Traced, k: int) -> np.ndarray:
    if not m.ndim:
        raise TypeError("a triangle needs an array of at least one dimension")
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


implements(np.isposinf)(lambda x, out=None: np.equal(x, np.inf, out=out))
implements(np.isneginf)(lambda x, out=None: np.equal(x, -np.inf, out=out))
implements(np.fix)(lambda x, out=None: np.trunc(x, out=out))
implements(np.outer)(lambda a, b, out=None: np.multiply(np.ravel(a)[:, None], np.ravel(b)[None], out=out))
implements(np.triu)(lambda m, k=0: where(_lower(m, k - 1), np.zeros(1, m.dtype), m))
implements(np.tril)(lambda m, k=0: where(_lower(m, k), m, np.zeros(1, m.dtype)))


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = MISSING, append: Any = MISSING) -> Any:
    if n == 0:
        return a
    if n < 0 or not np.ndim(a):
        raise ValueError("diff needs an order that is not negative, and an array of at least one dimension")
    axis = normalize_axis_index(axis, np.ndim(a))
    edge = [1 if i == axis else size for i, size in enumerate(np.shape(a))]
    parts = [x if np.ndim(x) else np.broadcast_to(x, edge) for x in (prepend, a, append) if x is not MISSING]
    a, before = np.concatenate(parts, axis) if len(parts) > 1 else a, (slice(None),) * axis
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(a[(*before, slice(1, None))], a[(*before, slice(-1))])
    return a
