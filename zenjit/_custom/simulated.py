"""`zj.simd` in plain Python, for `kernel.simulate`. It has the functions of `compiled`, computed by NumPy."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from . import rules


class _Now(threading.local):
    tier: Any = None  # set while a kernel is simulated


now = _Now()
_NOT_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, otypes="d"),
    "fma": lambda a, b, c: (a.astype(np.float64) if a.dtype.kind == "f" else a) * b + c,
}


def _number(value: Any) -> Any:
    """An element as a kernel has it."""
    if value.dtype.kind in "iu":
        return value.astype(np.int64)
    return value.astype(rules.widened(value.dtype.name))


class Vector(np.lib.mixins.NDArrayOperatorsMixin):
    """It prints like an array, and `np.asarray` gives its lanes. It never changes: `+=` makes another."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self.dtype, self.lanes = values, values.dtype, len(values)

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if function is np.divmod:
            return ufunc("floor_divide", *operands), ufunc("remainder", *operands)
        if method != "__call__":
            return getattr(function, method)(*map(np.asarray, operands), **keywords)
        return ufunc(function.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function is np.where:
            return where(*arguments)
        return function._implementation(*arguments, **keywords)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._values, dtype)

    def __getitem__(self, index: Any) -> Any:
        return Vector(self._values[index]) if isinstance(index, slice) else _number(self._values[index])

    def __len__(self) -> int:
        return self.lanes

    def __bool__(self) -> bool:
        raise TypeError("a vector has no single truth value; use simd.where, simd.any, simd.all, & and |")

    def __repr__(self) -> str:
        return f"vector({self._values}, {self.dtype})"


class Array(np.ndarray):
    """Its elements are read and written as in a kernel."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return found if isinstance(found, np.ndarray) else _number(found)

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, np.asarray(value).astype(self.dtype))

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Tile:
    def __init__(self, shape: tuple[int, ...], fill: Vector) -> None:
        self.shape, self.dtype = shape, fill.dtype
        self._values = np.broadcast_to(fill, (*shape, fill.lanes)).copy()

    def __getitem__(self, index: Any) -> Vector:
        return Vector(self._values[index].copy())

    def __setitem__(self, index: Any, value: Any) -> None:
        self._values[index] = np.asarray(value).astype(self.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"tile({self._values}, {self.dtype})"


def _converted(value: Any, dtype: str, lanes: int) -> np.ndarray:
    return np.broadcast_to(np.asarray(value).astype(dtype), (lanes,) if lanes else ())


def _result(values: Any, dtype: Any) -> Any:
    values = np.asarray(values).astype(dtype)
    return Vector(values) if values.ndim else _number(values[()])


def ufunc(name: str, *operands: Any) -> Any:
    dtype, result, lanes = rules.ufunc_types(name, operands, now.tier)
    function = _NOT_IN_NUMPY.get(name) or getattr(np, name)
    return _result(function(*(_converted(each, dtype, lanes) for each in operands)), result)


def _flat(array: np.ndarray) -> np.ndarray:
    if array.ndim > 1 and not array.flags.c_contiguous:
        raise ValueError("an array of several axes must be C-contiguous to be read flat; index its rows first")
    return np.asarray(array).reshape(-1)


def _overlap(array: np.ndarray, index: Any, lanes: int) -> tuple[np.ndarray, slice]:
    """The elements that a vector at this index covers, and its lanes that lie on them."""
    index = sorted((-lanes, operator.index(index), array.size))[1]
    start, stop = np.clip((index, index + lanes), 0, array.size)
    return _flat(array)[start:stop], slice(start - index, stop - index)


def load(array: np.ndarray, index: Any, fill: Any, *, lanes: Any, dtype: Any) -> Vector:
    dtype = rules.widened(array.dtype.name) if dtype is None else rules.element(dtype)
    values = _converted(fill, dtype, rules.lane_count(lanes, dtype, now.tier)).copy()
    elements, covered = _overlap(array, index, len(values))
    values[covered] = elements.astype(dtype)
    return Vector(values)


def store(array: np.ndarray, index: Any, value: Any) -> None:
    values = _converted(
        value, array.dtype.name, rules.lanes_of(value) or now.tier.lanes(rules.widened(array.dtype.name))
    )
    elements, covered = _overlap(array, index, len(values))
    elements[:] = values[covered]


def prefetch(array: np.ndarray, index: Any) -> None:
    """It changes no value."""


def take(array: np.ndarray, indices: Vector) -> Vector:
    places, values = np.asarray(indices, np.int64), np.zeros(indices.lanes, rules.widened(array.dtype.name))
    found = (places >= 0) & (places < array.size)
    values[found] = _flat(array)[places[found]]
    return Vector(values)


def lookup(table: Any, codes: Vector) -> Vector:
    return Vector(rules.table_of(table)[np.asarray(codes) & 15])


def full(value: Any, dtype: Any, *, lanes: Any) -> Vector:
    dtype = rules.element(dtype)
    return Vector(_converted(value, dtype, rules.lane_count(lanes, dtype, now.tier)))


def arange(dtype: Any, *, lanes: Any) -> Vector:
    dtype = rules.element(dtype)
    return Vector(np.arange(rules.lane_count(lanes, dtype, now.tier)).astype(dtype))


def astype(x: Any, dtype: Any) -> Any:
    return _result(x, rules.element(dtype))


def view(x: Vector, dtype: Any) -> Vector:
    return Vector(np.asarray(x).view(rules.element(dtype)))


def concatenate(vectors: Any) -> Vector:
    return Vector(np.concatenate([np.asarray(each) for each in vectors]))


def where(condition: Any, a: Any, b: Any) -> Any:
    count = rules.shared_lanes([condition, a, b])
    dtype = rules.common_type([a, b], count, now.tier)
    return _result(np.where(np.asarray(condition), _converted(a, dtype, count), _converted(b, dtype, count)), dtype)


def dot(sums: Any, a: Vector, b: Vector) -> Vector:
    dtype, count = rules.dot_type(a, b, now.tier)
    wide = np.float64 if dtype == "float32" else np.int64
    products = (np.asarray(a, wide) * np.asarray(b, wide)).reshape(count, -1)
    return _result(_converted(sums, dtype, count) + products.sum(1), dtype)


def _reduction(function: Any) -> Callable[[Any], Any]:
    return lambda x: _number(function(np.asarray(x, rules.widened(rules.type_of(x)))))


sum, max, min, argmax, argmin, any, all = map(
    _reduction, (np.sum, np.max, np.min, np.argmax, np.argmin, np.any, np.all)
)


def unroll(start: int, stop: int | None, step: int) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


def tile(shape: Any, fill: Any) -> Tile:
    return Tile(rules.constant_shape(shape), fill if isinstance(fill, Vector) else full(fill, "float32", lanes=None))


def scratch(shape: Any, dtype: Any) -> Array:
    return np.zeros(rules.constant_shape(shape), rules.element(dtype)).view(Array)
