"""Reading and writing by index."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..errors import Untraceable
from ..formulas import assign, converted, copied, elementwise
from ..nodes import Graph
from ..picks import Mirror, Pick, across, along
from ..traced import Traced, destination, graph_of, implements, lifted
from .creation import holds_traced
from .shapes import viewed

_COMBINING = (np.add, np.subtract, np.multiply, np.maximum, np.minimum)


def _is_array(part: Any) -> bool:
    return isinstance(part, Traced | np.ndarray)


def _is_mask(part: Any) -> bool:
    return _is_array(part) and part.dtype == bool


def _array(graph: Graph, value: Any, dtype: Any = None) -> Any:
    """Traced or NumPy's, from lists that may hold either."""
    if isinstance(value, Traced):
        return value
    if holds_traced(value):
        return np.stack([lifted(graph, _array(graph, item, dtype)) for item in value])
    return np.asarray(value, dtype)


def _index_array(graph: Graph, value: Any) -> Any:
    array = _array(graph, value)
    return array.astype(np.intp) if not array.size and not _is_array(value) else array


def _part(graph: Graph, part: Any) -> Any:
    """None, `...`, a slice, an int, or an array of integers or booleans."""
    if part is None or part is ... or isinstance(part, slice):
        return part
    if not isinstance(part, Traced | np.ndarray | bool) and hasattr(part, "__index__") and not getattr(part, "ndim", 0):
        return operator.index(part)
    array = _index_array(graph, part)
    if array.dtype.kind not in "iub":
        raise IndexError("only integers, slices, `...`, None and integer or boolean arrays are valid indices")
    return array


def _axes_taken(part: Any) -> int:
    return 0 if part is None or part is ... else part.ndim if _is_mask(part) else 1


class _Index(NamedTuple):
    rest: Traced  # the view that the index's basic parts give
    arrays: dict[int, Any]  # by their first axis in `rest`
    names: list[int]  # their axes in the array itself
    place: int  # of their shape in the result
    is_element: bool  # whether it gives a NumPy scalar
    is_basic: bool  # whether its only arrays are NumPy scalars


def _parsed(x: Traced, index: Any) -> _Index:
    parts = [_part(x._graph, part) for part in (index if isinstance(index, tuple) else (index,))]
    taken, dots = sum(map(_axes_taken, parts)), sum(part is ... for part in parts)
    if dots > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {taken} were indexed")
    basic: list[Any] = []
    arrays: dict[int, Any] = {}
    names, axis, kept = list[int](), 0, 0
    for part in parts:
        count = x.ndim - taken if part is ... else _axes_taken(part)
        if _is_mask(part) and part.shape != x.shape[axis : axis + count]:
            shape = x.shape[axis : axis + count]
            raise IndexError(f"boolean index did not match indexed array: its shape is {part.shape}, not {shape}")
        if _is_mask(part) and not count:  # it adds an axis, and picks from that
            part, added = part[None], list[Any]([None])
        else:
            added = [slice(None)] * count if part is ... or _is_array(part) else [part]
        if isinstance(part, np.ndarray) and _is_mask(part):
            arrays.update(enumerate(part.nonzero(), kept))
            names += range(axis, axis + part.ndim)
        elif _is_array(part):
            arrays[kept] = part
            names.append(axis)
        basic += added
        axis, kept = axis + count, kept + (0 if isinstance(part, int) else len(added))
    advanced = [n for n, part in enumerate(parts) if _is_array(part) or isinstance(part, int)]
    adjacent = bool(arrays) and advanced[-1] - advanced[0] < len(advanced)
    return _Index(
        viewed(x, lambda phantom: phantom[(*basic, ...)]),
        arrays,
        names,
        min(arrays) if adjacent else 0,
        len(advanced) == len(parts) == x.ndim and not any(part.ndim for part in arrays.values()),
        all(isinstance(part, Traced) and part._is_scalar for part in arrays.values()),
    )


def _pick(found: _Index) -> Pick:
    if any(map(_is_mask, found.arrays.values())):
        remedy = "Use np.where(mask, x, other), or assign one value with x[mask] = value."
        raise Untraceable("indexing by a mask, whose result's shape depends on data", remedy)
    ids = {axis: lifted(found.rest._graph, each) for axis, each in found.arrays.items()}
    return across(found.rest, ids, found.place, found.names)


def _scalar(x: Traced) -> Traced:
    """Of a new array."""
    return Traced(x._graph, x._view, is_scalar=not x.ndim)


@implements("getitem")
def getitem(x: Traced, index: Any) -> Traced:
    found = _parsed(x, index)
    if not found.arrays:
        if found.is_element:
            return _scalar(copied(found.rest))
        return copied(found.rest) if x._is_scalar else found.rest
    pick = _pick(found)
    if found.is_element:
        return _scalar(pick.read())
    if not found.is_basic:
        return pick.read()
    return Traced(x._graph, replace(Mirror(pick).copy._view, writeable=x._view.writeable))


def _value(x: Traced, value: Any) -> Traced:
    return converted(lifted(x._graph, _array(x._graph, value, x.dtype)), x._view.dtype)


def _assign_where(found: _Index, value: Traced) -> None:
    """For one traced mask, and a value that is the same for all that it picks."""
    ((axis, mask),) = found.arrays.items()
    behind = found.rest.ndim - axis - mask.ndim
    outer = value.shape[: max(0, value.ndim - behind)]
    if any(size != 1 for size in outer):
        raise Untraceable("an assignment of several values through a mask", "Use x[...] = np.where(mask, values, x).")
    value = value.reshape(value.shape[len(outer) :])
    rest = found.rest
    assign(rest, elementwise(rest._graph, "where", rest._view.dtype, mask[(..., *[None] * behind)], value, rest))


@implements("setitem")
def setitem(x: Traced, index: Any, value: Any) -> None:
    destination(x)
    found, value = _parsed(x, index), _value(x, value)
    if found.is_element and value.ndim:
        raise ValueError("setting an array element with a sequence.")
    if not found.arrays:
        assign(found.rest, value)
    elif len(found.arrays) == 1 and _is_mask(*found.arrays.values()):
        _assign_where(found, value)
    else:
        _pick(found).write(value)


def _integers(graph: Graph, indices: Any) -> Traced:
    ids = lifted(graph, _index_array(graph, indices))
    if ids.dtype.kind not in "iub":
        raise TypeError(f"indices have dtype {ids.dtype}; they must be integers")
    return converted(ids, "int8") if _is_mask(ids) else ids


@implements(np.take, "take")
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Traced:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be one of 'clip', 'raise', or 'wrap', got {mode!r}")
    graph = graph_of(a, indices, out)
    x = lifted(graph, a)
    if axis is None or not x.ndim:
        x, axis = x.reshape(-1), axis or 0
    axis = normalize_axis_index(axis, x.ndim)
    result = across(x, {axis: _integers(graph, indices)}, axis, mode=mode).read()
    if out is None:
        return _scalar(result)
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    if not np.can_cast(out.dtype, result.dtype):  # NumPy's rule, odd as its direction is
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {result.dtype}")
    assign(out, result)
    return out


def _along(x: Traced, indices: Any, axis: Any) -> Pick:
    ids = lifted(x._graph, indices)
    if ids.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if axis is None:
        x, axis = x.reshape(-1), 0
    if ids.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    return along(x, ids, normalize_axis_index(axis, x.ndim))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Traced:
    return _along(lifted(graph_of(arr, indices), arr), indices, axis).read()


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if not destination(arr).is_contiguous() and axis is None:
        raise ValueError("with axis=None, the array must be contiguous")
    _along(arr, indices, axis).write(_value(arr, values))


@implements(("ufunc", "at"))
def at(ufunc: np.ufunc, x: Any, index: Any, values: Any = None) -> None:
    if ufunc not in _COMBINING:
        raise Untraceable(f"np.{ufunc.__name__}.at", "Use that of add, subtract, multiply, maximum or minimum.")
    if values is None:
        raise ValueError("second operand needed for ufunc")
    destination(x)
    found, values = _parsed(x, index), lifted(x._graph, _array(x._graph, values))
    if not found.arrays:
        rest: Any = found.rest
        ufunc(rest, values, out=rest, casting="unsafe")
        return
    compute = ufunc.resolve_dtypes((x.dtype, values.dtype, None))[-1].name
    if x.dtype == bool and compute != "bool":
        raise Untraceable(f"np.{ufunc.__name__}.at of numbers into booleans", "Convert the values with astype(bool).")
    _pick(found).write(converted(values, compute), ufunc.__name__)


@implements(np.bincount)
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Traced:
    graph, minlength = graph_of(x, weights), operator.index(minlength)
    if minlength < 0:
        raise ValueError("'minlength' must not be negative")
    if not isinstance(x, Traced):
        minlength = len(np.bincount(x, minlength=minlength))
    elif not minlength:
        raise Untraceable("np.bincount without minlength, since its shape depends on data", "Pass the number of bins.")
    ids = _integers(graph, x)
    values = lifted(graph, np.intp(1)) if weights is None else converted(lifted(graph, weights), "float64")
    if ids.ndim != 1 or (weights is not None and values.shape != ids.shape):
        raise ValueError("bincount takes an array of one axis, and weights of the same length")
    counts = copied(lifted(graph, np.broadcast_to(np.zeros((), values.dtype), (minlength,))))
    across(counts, {0: ids}, 0, mode="bins").write(values, "add")
    return counts
