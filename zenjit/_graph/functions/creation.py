"""New arrays, copies and conversions, and what NumPy tells about an array without reading it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..formulas import assign, copied, elementwise, type_name
from ..nodes import Graph
from ..traced import Traced, destination, graph_of, implements, lifted
from ..views import fresh
from .arguments import check_cast, memory_axes, miniature, operand, typed
from .ufuncs import mask_of


def filled(graph: Graph, shape: Any, dtype: Any, value: Any, order: Sequence[int] | None = None) -> Traced:
    """A new array. With a value of None, nothing is written to it."""
    x = Traced(graph, fresh(np.empty(shape, "V0").shape, type_name(dtype), order))
    if value is not None:
        copyto(x, value, "unsafe")
    return x


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    dtype, graph, src = destination(dst).dtype, graph_of(dst), operand(src)
    if hasattr(src, "dtype"):
        check_cast(src.dtype, dst.dtype, casting)
    else:
        np.copyto(number := np.empty((), dtype), src, casting)
        src = number
    value = typed(graph, src, dtype)
    if where is not True:
        value = elementwise(graph, "where", dtype, np.broadcast_to(mask_of(graph, where), dst.shape), value, dst)
    assign(dst, value)


@implements("fill")
def fill(x: Traced, value: Any) -> None:
    if np.ndim(value):
        raise ValueError("setting an array element with a sequence.")
    value = typed(x._graph, operand(value), x._view.dtype)
    if not x._is_scalar:  # NumPy fills a copy of a scalar
        assign(x, value)


@implements(np.full_like)
def full_like(
    a: Traced,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Traced:
    shape, axes = a.shape if shape is None else np.empty(shape, "V0").shape, memory_axes(a, order)
    if len(shape) != a.ndim:
        is_fortran = order == "F" or (order == "A" and axes != sorted(axes))
        axes = sorted(range(len(shape)), reverse=is_fortran)
    return filled(a._graph, shape, a.dtype if dtype is None else dtype, fill_value, axes)


def _full(graph: Graph, shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    dtype = np.asarray(miniature(fill_value)).dtype if dtype is None else dtype
    axes = sorted(range(np.empty(shape, "V0", order).ndim), reverse=order == "F")
    return filled(graph, shape, dtype, fill_value, axes)


def _uniform(value: Any, graph: Graph, shape: Any, dtype: Any = None, order: Any = "C", *, device: Any = None) -> Any:
    return _full(graph, shape, value, np.dtype(dtype), order)


def _uniform_like(value: Any, a: Traced, *arguments: Any, **keywords: Any) -> Traced:
    return full_like(a, value, *arguments, **keywords)


def _computed(function: Callable[..., Any], graph: Graph, *arguments: Any, **keywords: Any) -> Traced:
    x = lifted(graph, function(*arguments, **keywords))
    return copied(x, x._view.order)


implements(("like", np.full))(_full)
for _name, _value in {"zeros": 0, "ones": 1, "empty": None}.items():
    implements(("like", getattr(np, _name)))(partial(_uniform, _value))
    implements(getattr(np, f"{_name}_like"))(partial(_uniform_like, _value))
_function: Any
for _function in (np.arange, np.eye, np.identity, np.tri):
    implements(("like", _function))(partial(_computed, _function))


@implements("astype")
def astype(
    x: Traced, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> Traced:
    name, axes = type_name(dtype), memory_axes(x, order)
    check_cast(x.dtype, np.dtype(name), casting)
    if name != x._view.dtype:
        result = elementwise(x._graph, "cast", name, x, order=axes)
    elif copy or not (order in ("K", None) or x._view.transpose(*axes).is_contiguous()):
        result = copied(x, axes)
    else:
        return x
    return Traced(x._graph, result._view, x._is_scalar)


@implements(np.astype)
def _astype_function(x: Traced, dtype: Any, *, copy: bool = True, device: Any = None) -> Traced:
    return astype(x, dtype, copy=copy)


@implements("copy")
def _copy_method(x: Traced, order: Any = "C") -> Traced:
    return astype(x, x.dtype, order or "C")


@implements(np.copy)
def copy(a: Traced, order: Any = "K", subok: bool = False) -> Traced:
    return copied(a, memory_axes(a, order))


def holds_traced(value: Any) -> bool:
    return isinstance(value, Traced) or (isinstance(value, list | tuple) and any(map(holds_traced, value)))


@implements(("like", np.array))
def array(
    graph: Graph,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Traced:
    if isinstance(object, Traced):
        x, is_new = object, object._is_scalar
    elif holds_traced(object):
        x, is_new = copied(np.stack([array(graph, item, dtype, copy=None) for item in object])), False  # type: ignore[arg-type]
    else:
        x, is_new = lifted(graph, np.asarray(object, dtype)), not isinstance(object, np.ndarray)
    result = astype(x, x.dtype if dtype is None else dtype, order, copy=bool(copy) or is_new)
    if copy is False and result is not x:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return Traced(graph, result._view.view((1,) * (ndmin - x.ndim) + x.shape))


@implements(("like", np.asarray), ("like", np.asanyarray))
def _asarray(
    graph: Graph, a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Any:
    return array(graph, a, dtype, copy=copy, order=order)


def _contiguous(order: str, graph: Graph, a: Any, dtype: Any = None) -> Traced:
    return array(graph, a, dtype, copy=None, order=order, ndmin=1)


implements(("like", np.ascontiguousarray))(partial(_contiguous, "C"))
implements(("like", np.asfortranarray))(partial(_contiguous, "F"))


def _of_layout(function: Callable[..., Any], a: Traced, *arguments: Any, **keywords: Any) -> Any:
    return function(a._view.phantom(), *arguments, **keywords)


def _of_types(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return function(*map(miniature, arguments), **keywords)


for _function in (np.shape, np.ndim, np.size):
    implements(_function)(partial(_of_layout, _function))
for _function in (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj, np.common_type):
    implements(_function)(partial(_of_types, _function))
