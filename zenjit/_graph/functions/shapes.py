"""Functions that give views wherever NumPy's do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...dispatch.program.operands import broadcast_shapes
from ..errors import Untraceable
from ..formulas import copied, memory_order, type_name
from ..traced import Traced, graph_of, implements, view_in
from .arguments import delivered, memory_axes


def viewed(x: Traced, function: Callable[[np.ndarray], Any]) -> Any:
    """The view, or the views, that NumPy would make of such an array. `function` must copy nothing."""
    view = view_in(x._graph, x)
    found = function(view.phantom())
    if isinstance(found, list | tuple):
        return type(found)(Traced(x._graph, view.like_phantom(part)) for part in found)
    return Traced(x._graph, view.like_phantom(found))


def _as_view(function: Callable[..., Any]) -> Callable[..., Any]:
    def view(x: Traced, *arguments: Any, **keywords: Any) -> Any:
        source = copied(x) if x._is_scalar else x  # a write to the view must not reach a scalar
        result = viewed(source, lambda phantom: function(phantom, *arguments, **keywords))
        return x if x._is_scalar and not result.ndim and function is not np.broadcast_to else result

    return view


def _of_each(function: Callable[..., Any]) -> Callable[..., Any]:
    def each(*arrays: Any) -> Any:
        results = [_as_view(function)(x) if isinstance(x, Traced) else function(x) for x in arrays]
        return results[0] if len(results) == 1 else tuple(results)

    return each


_VIEWS: list[Any] = [np.transpose, np.matrix_transpose, np.linalg.matrix_transpose, np.swapaxes]
_VIEWS += [np.moveaxis, np.rollaxis]
_VIEWS += [np.squeeze, np.expand_dims, np.broadcast_to, np.fliplr, np.flipud, np.rot90, np.diagonal, np.linalg.diagonal]
_VIEWS += [np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, np.lib.stride_tricks.sliding_window_view]
for _function in _VIEWS:
    implements(_function)(_as_view(_function))
for _name in ("transpose", "swapaxes", "squeeze", "diagonal"):
    implements(_name)(_as_view(getattr(np.ndarray, _name)))
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(_of_each(_function))
implements(np.real, "conj", "conjugate")(lambda val: val)
implements(np.imag)(
    lambda val: val.dtype.type(0) if val._is_scalar else np.broadcast_to(np.zeros_like(val, order="A"), val.shape)
)
if hasattr(np, "unstack"):
    implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


@implements(np.flip)
def flip(m: Traced, axis: Any = None) -> Traced:
    if m.ndim:
        return viewed(m, lambda phantom: np.flip(phantom, axis))
    np.flip(0, axis)
    return delivered(copied(m))


@implements(np.broadcast_arrays)
def broadcast_arrays(*arrays: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = broadcast_shapes(*map(np.shape, arrays))
    return tuple(x if np.shape(x) == shape and np.ndim(x) else np.broadcast_to(x, shape) for x in arrays)


@implements(np.reshape)
def reshape(
    a: Traced, shape: Any = None, order: Any = "C", *, newshape: Any = None, copy: bool | None = None
) -> Traced:
    shape = np.empty(a.shape, "V0").reshape(newshape if shape is None else shape, order=order).shape
    if a._is_scalar and not shape:
        return a
    if order in ("F", "f") or (order in ("A", "a") and memory_axes(a, "A") != memory_axes(a, "C")):
        return reshape(a.T, shape[::-1], copy=copy).T
    view = None if copy or a._is_scalar else view_in(a._graph, a).reshape(shape)
    if view is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return Traced(a._graph, view or copied(a)._view.view(shape))


@implements("reshape")
def _reshape_method(x: Traced, *shape: Any, order: Any = "C", copy: bool | None = None) -> Traced:
    return reshape(x, shape[0] if len(shape) == 1 else shape, order, copy=copy)


def _in_order(x: Traced, order: Any) -> Traced:
    """With its axes as NumPy walks them."""
    if order in ("K", "k"):
        return x.transpose(memory_order([x._view.broadcast_to(x.shape, "").strides]))
    return x.transpose(memory_axes(x, order or "C"))


@implements(np.ravel, "ravel")
def ravel(a: Traced, order: Any = "C") -> Traced:
    ordered = _in_order(a, order)
    return reshape(ordered, -1, copy=None if ordered._view.is_contiguous() or not a.size else True)


@implements("flatten")
def flatten(a: Traced, order: Any = "C") -> Traced:
    return reshape(_in_order(a, order), -1, copy=True)


@implements("view")
def reinterpreted(x: Traced, dtype: Any = None) -> Traced:
    old = view_in(graph_of(x), x)
    new = replace(old, dtype=old.dtype if dtype is None else type_name(dtype))
    if new.itemsize != old.itemsize:
        if not x.ndim or (x.size and not old.is_contiguous(x.ndim - 1)):
            raise ValueError("To change to a dtype of a different size, the last axis must be contiguous")
        length, rest = divmod(x.shape[-1] * old.itemsize, new.itemsize)
        if rest:
            raise ValueError("When changing to a larger dtype, its size must be a divisor of the last axis's bytes")
        new = new.strided((*x.shape[:-1], length), (*x.strides[:-1], new.itemsize))
        if any(size > 1 and stride % new.itemsize for size, stride in zip(new.shape, new.strides, strict=True)):
            raise Untraceable("a view whose strides are not whole elements", "Take the view of a copy.")
    return Traced(x._graph, new, x._is_scalar)
