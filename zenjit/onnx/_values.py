"""What passes between nodes: arrays, traced or constant, and tensors that some readers take in another form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._graph.constants import chain
from .._graph.traced import Traced, lifted

Array = Any  # an ndarray, or a traced one


class Deferred:
    """A tensor that is computed only if a node needs its plain values."""

    _value: Array = None
    is_sealed = False

    def _compute(self) -> Array:
        raise NotImplementedError

    def value(self) -> Array:
        if self._value is None:
            value = self._compute()
            self._value = sealed(value) if self.is_sealed else value
        return self._value


class Grouped(Deferred):
    """An image in NHWC memory, reshaped to [N, groups, rest] as exporters do around a group norm. That takes a copy."""

    def __init__(self, image: Array, shape: tuple[int, ...]) -> None:
        self.image, self.shape = image, shape

    def _compute(self) -> Array:
        return self.image.reshape(self.shape)


def plain(value: Any) -> Array:
    value = value.value() if isinstance(value, Deferred) else value
    return np.asarray(value) if isinstance(value, np.generic) else value


def is_constant(*values: Any) -> bool:
    return not any(isinstance(value, Traced) for value in values)


def beside(other: Array, x: Array) -> Array:
    """`x`, traced if `other` is. NumPy would not hand over a constant's `take` or assignment."""
    return x if is_constant(other) else lifted(other._graph, x)


def converted(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def sealed(value: Any) -> Any:
    """Made one of a model's own constants, which cannot change. Programs read those where they lie, and keep them."""
    if isinstance(value, Deferred):
        value.is_sealed = True
    for array in chain(value):
        array.setflags(write=False)
    return value


def in_memory_order(function: Callable[..., Array], x: Array, *others: Array) -> Array:
    """An elementwise operator's result, laid out as `x` is. That keeps an image in NHWC memory."""
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))
    long = [axis for axis in order if x.shape[axis] > 1]
    if long == sorted(long) or 0 in x.strides:
        return function(x, *others)
    moved = (np.broadcast_to(array, x.shape).transpose(order) for array in others)
    return function(x.transpose(order), *moved).transpose(np.argsort(order).tolist())
