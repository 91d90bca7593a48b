"""Reductions, and the rule that keeps 16-bit statistics from overflowing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ._model import FLOATS, Model
from ._tensors import ints
from ._values import Array, Deferred, converted, is_constant, plain

_LONGEST_ROW = 1 << 14  # whose mean is taken in its own type, as the norms' kernels take it
_SUMS = ("ReduceMean", "ReduceSum", "ReduceL2")
_ARITHMETIC = (*_SUMS, "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Exp", "Log", "Max")


def _summable(x: Array) -> Array:
    """A float32 total can drift by a percent in a million terms."""
    return converted(x, np.float64) if x.dtype in FLOATS else x


def running(ufunc: np.ufunc) -> Callable[..., Any]:
    def run(x: Array, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Array:
        rows = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
        if exclusive:
            rows = np.concatenate([np.full(rows[:1].shape, ufunc.identity, x.dtype), rows[:-1]])
        return np.moveaxis(ufunc.accumulate(_summable(rows), 0)[:: -1 if reverse else 1], 0, axis.item())

    return run


def _mean(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    if not x.size:
        return x.sum(axis, keepdims=keepdims) * np.nan
    rows = keepdims and axis == tuple(range(x.ndim - len(axis), x.ndim)) and not is_constant(x)
    if not (rows and x.dtype == np.float32 and math.prod(x.shape[i] for i in axis) <= _LONGEST_ROW):
        x = converted(x, np.float64)
    return x.mean(axis, keepdims=keepdims)


def _length(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    if x.dtype != np.float64 or not x.size:
        return np.sqrt(np.square(converted(x, np.float64)).sum(axis, keepdims=keepdims))
    # No wider type holds these squares, so they are scaled by a power of two.
    largest = abs(x).max(axis, keepdims=True)
    scale = np.where(largest > 2.0**400, 2.0**-600, np.where(largest < 2.0**-400, 2.0**600, 1.0))
    lengths = np.sqrt(np.square(x * scale).sum(axis, keepdims=True)) / scale
    return lengths if keepdims else lengths.squeeze(axis)


def _extreme(function: Callable[..., Array], sign: int, x: Array, **how: Any) -> Array:
    if x.size:
        return function(x, **how)
    if x.dtype in FLOATS:
        return function(x, initial=-sign * np.inf, **how)
    least, greatest = (False, True) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return function(x, initial=least if sign > 0 else greatest, **how)


def _log_sum_exp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Array:
    x = converted(x, np.float64)
    largest = _extreme(np.max, 1, x, axis=axis, keepdims=True)
    largest = np.where(np.isfinite(largest), largest, 0)
    logs = np.log(np.exp(x - largest).sum(axis, keepdims=True)) + largest
    return logs if keepdims else logs.squeeze(axis)


def _norm(x: Array, axes: tuple[int, ...], p: int) -> Array:
    x = converted(x, np.float64)
    return _length(x, axes, True) if p == 2 else (abs(x) ** p).sum(axes, keepdims=True) ** (1 / p)


def lp_normalize(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norms = _norm(x, normalize_axis_tuple(axis, x.ndim), p)
    return np.where(norms == 0, 0, x / norms)


def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return _norm(x, tuple(range(2, x.ndim)), p)


def standardize(x: Array, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    x = converted(x, np.float64)
    return (x - x.mean(tuple(axes), keepdims=True)) / (x.std(tuple(axes), keepdims=True) + epsilon)


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": lambda x, **how: np.sum(_summable(x), **how),
    "Mean": _mean,
    "Prod": lambda x, **how: np.prod(_summable(x), **how),
    "Max": functools.partial(_extreme, np.max, 1),
    "Min": functools.partial(_extreme, np.min, -1),
    "L1": lambda x, **how: np.sum(abs(_summable(x)), **how),
    "L2": _length,
    "SumSquare": lambda x, **how: np.sum(np.square(_summable(x)), **how),
    "LogSum": lambda x, **how: np.log(np.sum(converted(x, np.float64), **how)),
    "LogSumExp": _log_sum_exp,
}


def reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = normalize_axis_tuple(() if axes is None else ints(axes), x.ndim, allow_duplicate=True)
        axis = tuple(sorted(set(chosen)) if chosen or noop_with_empty_axes else range(x.ndim))
        found = function(x if x.size else np.zeros(x.shape, x.dtype), axis=axis, keepdims=bool(keepdims))
        return converted(found, x.dtype)

    return run


def arg_reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        found = function(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found

    return run


class Statistic(Deferred):
    """A 16-bit tensor that is held in float32."""

    def __init__(self, wide: Array, dtype: np.dtype) -> None:
        self.wide, self.dtype = wide, dtype

    def _compute(self) -> Array:
        return self.wide.astype(self.dtype)


def _in_float32(run: Callable[..., Array], stays_wide: bool, dtype: np.dtype, *inputs: Any) -> Any:
    wide = (x.wide if isinstance(x, Statistic) else plain(x) for x in inputs)
    result = run(*(x if x is None or x.dtype == np.int64 else converted(x, np.float32) for x in wide))
    return Statistic(result, dtype) if stays_wide else result


def widen_statistics(model: Model) -> None:
    """Keep 16-bit sums, their terms and what is derived from them alone in float32, as the norms' kernels do.

    The square of a float16 overflows from 256 on.
    """
    summed, wide = {node.input(0) for node in model.nodes if node.op in _SUMS}, set[str]()
    for node in model.nodes:
        name = node.outputs[0]
        if node.op not in _ARITHMETIC or model.type_name(name) not in ("float16", "bfloat16"):
            continue
        starts = node.op in _SUMS or (node.op in ("Mul", "Pow", "Exp") and name in summed)
        if starts or wide.intersection(node.inputs):
            if starts or all(operand in wide or model.is_fixed(operand) for operand in node.inputs):
                wide.add(name)
            node.run = functools.partial(_in_float32, node.run, name in wide, model.types[name])
