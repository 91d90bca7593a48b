"""Shape, indexing and reduction operators, in NumPy. One parameter serves an attribute that later became an input."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ._graph import FLOATS

Array = np.ndarray


def _ints(values: Any) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, np.ndarray) else list(values)


def reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    sizes = _ints(shape)
    return x.reshape(sizes if allowzero else [size or x.shape[i] for i, size in enumerate(sizes)])


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def transpose(x: Array, *, perm: Any = None) -> Array:
    return x.transpose(perm)


def squeeze(x: Array, axes: Any = None) -> Array:
    return x.squeeze(None if axes is None else tuple(_ints(axes)))


def unsqueeze(x: Array, axes: Any) -> Array:
    return np.expand_dims(x, _ints(axes))


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(_ints(shape))))


def slice_(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts, index = _ints(starts), [slice(None)] * x.ndim
    axes, steps = (
        range(len(starts)) if axes is None else _ints(axes),
        [1] * len(starts) if steps is None else _ints(steps),
    )
    for start, end, axis, step in zip(starts, _ints(ends), axes, steps, strict=True):
        # Going backwards from before the first element, ONNX starts at that element and Python takes none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def split(x: Array, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> tuple[Array, ...]:
    size = x.shape[axis]
    if split is None:
        ends = [-(-size // outputs) * (i + 1) for i in range(outputs)]
    else:
        sizes = _ints(split)
        if len(sizes) != outputs or sum(sizes) != size or min(sizes) < 0:
            raise ValueError(f"split is {sizes}; it must be {outputs} sizes that sum to {size}")
        ends = list(itertools.accumulate(sizes))
    return tuple(np.split(x, ends[:-1], axis))


def dropout(x: Array, ratio: Any = None, training_mode: Any = None, *, outputs: int, opset: int, seed: int = 0) -> Any:
    return x if outputs == 1 else (x, np.ones(x.shape, bool if opset >= 10 else x.dtype))


def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x.take(indices, axis)


def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    covered = tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))
    return np.take_along_axis(x[covered], indices, axis)


def constant_of_shape(shape: Array, *, value: Any = None) -> Array:
    return np.full(_ints(shape), np.float32(0) if value is None else value.reshape(()))


def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if start.dtype in FLOATS else -((first - last) // step)
    return (first + np.arange(max(count, 0)) * step).astype(start.dtype)


def pad(x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: Any = "constant") -> Array:
    if not x.ndim:  # which NumPy refuses
        return x
    pads, widths, kept = _ints(pads), [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    axes = range(x.ndim) if axes is None else _ints(axes)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = max(before, 0), max(after, 0)
        kept[axis] = slice(max(-before, 0), after if after < 0 else None)
    if mode != "constant":
        return np.pad(x[tuple(kept)], widths, mode)
    return np.pad(x, widths, constant_values=0 if value is None else np.asarray(value).reshape(()))[tuple(kept)]


def trilu(x: Array, k: Any = None, *, upper: int = 1) -> Array:
    return (np.triu if upper else np.tril)(x, 0 if k is None else k.item())


def cumsum(x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
    rows = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
    if exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(rows.cumsum(0, _sum_type(x)).astype(x.dtype)[:: -1 if reverse else 1], 0, axis.item())


def divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b  # integers round towards zero


def power(x: Array, exponent: Array) -> Array:
    if x.dtype not in FLOATS:  # NumPy refuses an integer's negative powers
        whole = exponent.dtype not in FLOATS and (exponent >= 0).all()
        return np.power(x, exponent.astype(x.dtype if whole else np.float64)).astype(x.dtype)
    if not exponent.ndim and exponent == 2:
        return x * x
    if exponent.dtype == x.dtype:
        return np.power(x, exponent)
    return np.power(x.astype(np.float64), exponent.astype(np.float64)).astype(x.dtype)


def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return np.fmod(a, b) if fmod else np.mod(a, b)


def of(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator without attributes."""
    return lambda *inputs: function(*inputs)


def folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *inputs: functools.reduce(function, inputs)


def _sum_type(x: Array) -> Any:
    """NumPy sums pairwise only along contiguous memory. Elsewhere a float32 total drifts by a percent in a million."""
    return np.float64 if x.dtype in FLOATS else x.dtype


def sum_(first: Array, *rest: Array) -> Array:
    return functools.reduce(np.add, rest, first.astype(_sum_type(first))).astype(first.dtype, copy=False)


def _length(x: Array, **how: Any) -> Array:
    if x.dtype != np.float64:
        return np.sqrt(np.square(x, dtype=np.float64).sum(**how))
    # No wider type holds these squares, so they are scaled by a power of two.
    _, exponent = np.frexp(abs(x).max(how["axis"], keepdims=True, initial=0))
    scaled = np.sqrt(np.square(np.ldexp(x, -exponent)).sum(**how))
    return np.ldexp(scaled, exponent.reshape(scaled.shape))


def _lowest(x: Array, sign: int) -> Any:
    """What an empty maximum gives; with a sign of -1, an empty minimum."""
    if x.dtype in FLOATS:
        return -sign * np.inf
    return sign < 0 if x.dtype == bool else np.iinfo(x.dtype).min if sign > 0 else np.iinfo(x.dtype).max


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": lambda x, **how: x.sum(dtype=_sum_type(x), **how),
    "Mean": lambda x, **how: x.mean(dtype=np.float64, **how) if x.size else x.sum(**how) * np.nan,
    "Prod": lambda x, **how: x.prod(dtype=_sum_type(x), **how),
    "Max": lambda x, **how: x.max(initial=_lowest(x, 1), **how),
    "Min": lambda x, **how: x.min(initial=_lowest(x, -1), **how),
    "L2": _length,
}


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = normalize_axis_tuple(() if axes is None else _ints(axes), x.ndim, allow_duplicate=True)
        axis = tuple(set(chosen)) if chosen or noop_with_empty_axes else None
        return np.asarray(function(x, axis=axis, keepdims=bool(keepdims))).astype(x.dtype, copy=False)

    return run


def arg_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        found = function(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)

    return run
