"""NumPy's ufuncs."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from ...dispatch.program.operands import broadcast_shapes
from ..formulas import assign, converted, copied, elementwise, type_name
from ..nodes import Graph
from ..traced import Traced, destination, graph_of, implements, lifted, unsupported
from .arguments import NUMBERS, check_cast, delivered, memory_axes, operand, typed, working_type
from .shapes import viewed

_FOREIGN = {"erf": "erf", "expit": "sigmoid"}  # scipy.special's, and their terms
_COMPARISONS: dict[np.ufunc, Any] = {
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
}
_MAX_FLOAT_POWER = 4  # by multiplying; each product rounds, and more of them would be less accurate than `power`
_MAX_INTEGER_POWER = 64


@cache
def _loop(ufunc: np.ufunc, types: Any, dtype: Any, signature: Any, casting: Any) -> tuple[Any, Any, Any]:
    """The types that the operands take, the types of the results, and the results' terms."""
    name = ufunc.__name__
    if ufunc.signature or not (getattr(np, name, None) is ufunc or name in _FOREIGN):
        raise unsupported(f"the ufunc {name}")
    if dtype is not None:
        signature = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    chosen = {} if signature is None else {"signature": signature}
    given = tuple(np.dtype(kind) if isinstance(kind, str) else kind for kind in types)
    names = [type_name(kind) for kind in ufunc.resolve_dtypes(given, casting=casting, **chosen)]
    terms = [_FOREIGN.get(name, name)] if ufunc.nout == 1 else [f"{name}_{n}" for n in range(ufunc.nout)]
    return names[: ufunc.nin], names[ufunc.nin :], terms


def _whole_power(x: Traced, n: int) -> Traced:
    graph, dtype = x._graph, x._view.dtype
    if n == 1:
        return x
    if n % 2:
        return elementwise(graph, "multiply", dtype, _whole_power(x, n - 1), x)
    return elementwise(graph, "square", dtype, _whole_power(x, n // 2))


def _cheap_power(graph: Graph, base: Any, exponent: Any, dtype: str) -> Traced | None:
    """For an exponent that is one small, known number."""
    if isinstance(exponent, Traced):
        return None
    exponent, is_float = np.asarray(exponent, dtype), "float" in dtype
    if not is_float and (exponent < 0).any() and np.size(base):
        raise ValueError("Integers to negative integer powers are not allowed.")
    if exponent.ndim:
        return None
    n = float(exponent)
    if term := {2: "square", 1: "positive", **({0.5: "sqrt", -1: "reciprocal"} if is_float else {})}.get(n):
        return elementwise(graph, term, dtype, typed(graph, base, dtype))
    if n.is_integer() and 2 < n <= (_MAX_FLOAT_POWER if is_float else _MAX_INTEGER_POWER):
        return converted(_whole_power(converted(typed(graph, base, dtype), working_type(dtype)), int(n)), dtype)
    return None


def _settled_comparison(graph: Graph, ufunc: np.ufunc, inputs: list[Any]) -> Traced | None:
    """Of integers with a Python integer that is beyond their type."""
    number, array = inputs if type(inputs[0]) is int else inputs[::-1]
    if type(number) is not int or type(array) in NUMBERS or array.dtype.kind not in "iu":
        return None
    if np.iinfo(array.dtype).min <= number <= np.iinfo(array.dtype).max:
        return None
    answer = _COMPARISONS[ufunc](*(0 if value is array else number for value in inputs))
    return np.full_like(lifted(graph, array), answer, bool)  # type: ignore[return-value]


def _values(graph: Graph, ufunc: np.ufunc, inputs: list[Any], loop: Any) -> list[Traced]:
    wanted, results, terms = loop
    special = None
    if ufunc is np.power:
        special = _cheap_power(graph, inputs[0], inputs[1], results[0])
    elif ufunc in _COMPARISONS:
        special = _settled_comparison(graph, ufunc, inputs)
    if special is not None:
        return [special]
    operands = [typed(graph, value, dtype) for value, dtype in zip(inputs, wanted, strict=True)]
    return [elementwise(graph, term, dtype, *operands) for term, dtype in zip(terms, results, strict=True)]


def mask_of(graph: Graph, where: Any) -> Traced:
    """NumPy's `where=`."""
    if hasattr(where, "dtype") and where.ndim:
        check_cast(where.dtype, np.dtype(bool), "safe")
    return typed(graph, operand(where), "bool")


def _is_fortran(x: Traced) -> bool:
    return x.T._view.is_contiguous()


def _placed(value: Traced, out: Any, mask: Traced | None, shape: tuple[int, ...], order: Any) -> Traced:
    if out is None:
        if value.shape != shape or order != "K":
            value = viewed(value, lambda phantom: np.broadcast_to(phantom, shape))
            value = copied(value, memory_axes(value, order))
        return delivered(value)
    if out.shape != shape:
        raise ValueError(f"non-broadcastable output operand with shape {out.shape} doesn't match the shape {shape}")
    if mask is not None:
        value = elementwise(value._graph, "where", out._view.dtype, mask, converted(value, out._view.dtype), out)
    assign(out, value)
    return out


@implements(("ufunc", "__call__"))
def call(
    ufunc: np.ufunc,
    *given: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
    signature: Any = None,
) -> Any:
    outs = out or (None,) * ufunc.nout
    graph, inputs = graph_of(*given, *outs, where), [operand(value) for value in given]
    types: list[Any] = [x._view.dtype if isinstance(x, Traced) else getattr(x, "dtype", type(x)) for x in inputs]
    types += [None if array is None else destination(array).dtype for array in outs]
    values = _values(graph, ufunc, inputs, _loop(ufunc, tuple(types), dtype, signature, casting))
    if order == "A":
        order = "F" if all(_is_fortran(lifted(graph, x)) for x in inputs if type(x) not in NUMBERS) else "C"
    if out is None and where is True and order == "K":
        results = [delivered(value) for value in values]
    else:
        mask = None if where is True else mask_of(graph, where)
        shape = broadcast_shapes(*(array.shape for array in (values[0], mask, *outs) if array is not None))
        results = [_placed(value, array, mask, shape, order) for value, array in zip(values, outs, strict=True)]
    return results[0] if len(results) == 1 else tuple(results)


@implements(("ufunc", "outer"))
def outer(ufunc: np.ufunc, a: Any, b: Any, **keywords: Any) -> Any:
    a, b = (value if isinstance(value, Traced) else np.asarray(value) for value in (a, b))
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **keywords)
