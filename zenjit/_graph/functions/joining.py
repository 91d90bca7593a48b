"""Functions that make a new array by moving elements: each is some copies between views."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..errors import Untraceable
from ..formulas import assign, copied, memory_order, type_name
from ..traced import Traced, graph_of, implements, lifted
from .arguments import check_cast, delivered, memory_axes
from .creation import filled

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _part(x: Traced, axis: int, start: int, stop: int) -> Traced:
    return Traced(x._graph, x._view.sliced(axis, start, stop))


def _joined_order(parts: list[Traced]) -> list[int]:
    """NumPy sorts these axes as it does a ufunc's, but from the other end."""
    mirrored = [[n > 1 and 2**63 - abs(step) for n, step in zip(x.shape, x.strides, strict=True)][::-1] for x in parts]
    return [parts[0].ndim - 1 - axis for axis in memory_order(mirrored)][::-1]


@implements(np.concatenate)
def concatenate(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if out is not None and dtype is not None:
        raise TypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    graph = graph_of(*(arrays := list(arrays)), out)
    parts = [lifted(graph, array) for array in arrays]
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    shape = list(np.concatenate([np.empty(part.shape, "V0") for part in parts], axis).shape)
    axis = normalize_axis_index(axis, len(shape))
    if dtype is None:
        dtype = np.result_type(*{part.dtype for part in parts}) if out is None else out.dtype
    result, start = filled(graph, shape, dtype, None, _joined_order(parts)), 0
    for part in parts:
        check_cast(part.dtype, result.dtype, casting)
        assign(_part(result, axis, start, start := start + part.shape[axis]), part)
    return delivered(result, out)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: Any = None, **keywords: Any) -> Any:
    if len({np.shape(array) for array in arrays}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([np.expand_dims(array, axis) for array in arrays], axis, out, **keywords)


@implements(np.hstack)
def hstack(tup: Any, **keywords: Any) -> Any:
    arrays = [np.atleast_1d(array) for array in tup]
    return concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, **keywords)


implements(np.vstack)(lambda tup, **keywords: concatenate(map(np.atleast_2d, tup), 0, **keywords))
implements(np.dstack)(lambda tup: concatenate(map(np.atleast_3d, tup), 2))
implements(np.column_stack)(lambda tup: concatenate([np.atleast_2d(x).T if np.ndim(x) < 2 else x for x in tup], 1))
implements(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


def _repeated(x: Any, outer: Any, inner: Any) -> Traced:
    """Each axis `outer` times over, with each element `inner` times."""
    shape = [size for sizes in zip(outer, x.shape, inner, strict=True) for size in sizes]
    spread: Any = np.broadcast_to(x.reshape([n for size in x.shape for n in (1, size, 1)]), shape)
    return copied(spread).reshape([a * size * b for a, size, b in zip(outer, x.shape, inner, strict=True)])


@implements(np.tile)
def tile(A: Any, reps: Any) -> Traced:
    reps = tuple(reps) if np.ndim(reps) else (reps,)
    x = A.reshape((1,) * (len(reps) - A.ndim) + A.shape)
    if all(count == 1 for count in reps):
        return copied(x, memory_axes(x, "K"))
    return _repeated(x, (1,) * (x.ndim - len(reps)) + reps, (1,) * x.ndim)


@implements(np.repeat, "repeat")
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    if isinstance(repeats, Traced):
        raise Untraceable(
            "np.repeat by counts in an array, as its shape depends on them", "Pass the counts as a tuple."
        )
    x = a.reshape(-1) if axis is None or not a.ndim else a
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.size(repeats) != 1:
        return np.take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)
    count = np.repeat(np.empty(1, "V0"), repeats).size
    return _repeated(x, (1,) * x.ndim, [count if n == axis else 1 for n in range(x.ndim)])


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.shape)
    if isinstance(shift, Traced):
        raise Untraceable("np.roll by an array", "Pass a Python int, or index with (np.arange(n) - shift) % n.")
    shifts = [0] * a.ndim
    for step, n in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        shifts[n] = (shifts[n] + int(step)) % (a.shape[n] or 1)
    whole = [(slice(None), slice(None))]
    moves = [[(slice(-k), slice(k, None)), (slice(-k, None), slice(k))] if k else whole for k in shifts]
    result = np.empty_like(a)
    for move in itertools.product(*moves):
        result[tuple(target for _, target in move)] = a[tuple(source for source, _ in move)]
    return result


def _runs(places: list[int]) -> Iterator[tuple[int, int, int]]:
    """Where each stretch of evenly rising, falling or equal places starts and stops, and its step."""
    start = 0
    while start < len(places):
        step = places[start + 1] - places[start] if start + 1 < len(places) else 0
        stop = start + 1
        while abs(step) <= 1 and stop < len(places) and places[stop] - places[stop - 1] == step:
            stop += 1
        yield start, stop, step
        start = stop


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", **keywords: Any) -> Any:
    values = keywords.pop("constant_values", 0) if mode == "constant" else 0
    if mode not in _PAD_MODES or keywords.get("reflect_type") == "odd":
        raise Untraceable(f"np.pad with mode {mode!r} {keywords or ''}", f"Use one of {', '.join(_PAD_MODES)}.")
    if isinstance(pad_width, dict):
        given = {normalize_axis_index(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    places = [np.pad(np.arange(n), w, mode, **keywords).tolist() for n, w in zip(array.shape, widths, strict=True)]
    result = filled(
        array._graph, list(map(len, places)), array.dtype, None, memory_axes(array, "A" if array.size else "C")
    )
    inside = [slice(before, before + n) for n, (before, _) in zip(array.shape, widths, strict=True)]
    result[(*inside, ...)] = array
    values = np.broadcast_to(values, (array.ndim, 2))
    for axis, middle in enumerate(inside):
        region = result[(slice(None),) * (axis + 1) + tuple(inside[axis + 1 :])]
        for side, (low, high) in enumerate([(0, middle.start), (middle.stop, len(places[axis]))]):
            if mode == "constant" and low < high:
                _part(region, axis, low, high)[...] = values[axis, side]
            for start, stop, step in _runs(places[axis][low:high] if mode != "constant" else []):
                first, last = sorted(middle.start + places[axis][low + n] for n in (start, stop - 1))
                source: Any = _part(region, axis, first, last + 1)
                assign(_part(region, axis, low + start, low + stop), np.flip(source, axis) if step < 0 else source)
    return result


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return np.diagonal(v, k)
    size = len(v) + abs(k)
    result = filled(v._graph, (size, size), type_name(v.dtype), 0)
    result.reshape(-1)[k if k >= 0 else -k * size :: size + 1][: len(v)] = v
    return result
