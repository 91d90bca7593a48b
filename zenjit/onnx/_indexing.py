"""Operators that read or write by index. Those whose shape depends on data are given their `count` first."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ops import transformer
from ._values import Array, beside

COMBINING = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "sub": np.subtract}


def along(axis: int, size: int, ndim: int) -> np.ndarray:
    """The places on one axis, to broadcast against the others."""
    return np.arange(size).reshape([size if i == axis else 1 for i in range(ndim)])


def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return np.take(beside(indices, x), indices, axis)


def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    covered = tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))
    return np.take_along_axis(beside(indices, x)[covered], indices, axis)


def _coordinates(indices: Array) -> list[Array]:
    """One flat array for each axis that is indexed."""
    return list(indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1]).T)


def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    outer = indices.shape[:-1]
    batches = [np.broadcast_to(along(i, outer[i], len(outer)), outer).ravel() for i in range(batch_dims)]
    picked = beside(indices, x)[(*batches, *_coordinates(indices))]
    return picked.reshape(outer + x.shape[batch_dims + indices.shape[-1] :])


def scattered(x: Array, index: tuple[Any, ...], updates: Array, reduction: str = "none") -> Array:
    for other in (updates, *index):
        x = x if isinstance(other, slice) else beside(other, x)
    result = x.copy()
    if reduction == "none":
        result[index] = updates
    else:
        COMBINING[reduction].at(result, index, updates)
    return result


def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    outer, inner = indices.shape[:-1], x.shape[indices.shape[-1] :]
    if updates.shape != outer + inner:
        raise ValueError(f"updates has shape {updates.shape}, but the indices pick {outer + inner}")
    return scattered(x, tuple(_coordinates(indices)), updates.reshape(math.prod(outer), *inner), reduction)


def scatter_elements(x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    index = tuple(indices if i == axis else along(i, size, x.ndim) for i, size in enumerate(indices.shape))
    return scattered(x, index, updates, reduction)


def tensor_scatter(cache: Array, update: Array, starts: Any = None, *, axis: int = -2, mode: str = "linear") -> Array:
    axis = normalize_axis_index(axis, cache.ndim)
    places = along(axis, update.shape[axis], axis + 1)
    if starts is not None:
        places = places + starts.reshape(-1, *(1,) * axis)
    before = [along(i, size, axis + 1) for i, size in enumerate(cache.shape[:axis])]
    return scattered(cache, (*before, places % cache.shape[axis] if mode == "circular" else places), update)


def count_true(x: Array) -> Array:
    return np.count_nonzero(x, keepdims=True).reshape(1) if x.ndim else (x != 0).astype(np.int64).reshape(1)


def _true_places(x: Array, count: Array) -> Array:
    """Each true element's flat place goes to its rank among them, and the others go to a spare slot."""
    mask, size = x.reshape(-1) != 0, count.item()
    ranks = np.where(mask, np.cumsum(mask) - 1, size)
    return scattered(np.zeros(size + 1, np.int64), (ranks,), np.arange(x.size))[:size]


def nonzero(x: Array, count: Array) -> Array:
    if not x.ndim or not count.item():
        return np.zeros((x.ndim, count.item()), np.int64)
    steps = np.array([math.prod(x.shape[i + 1 :]) for i in range(x.ndim)])
    return _true_places(x, count) // steps[:, None] % np.array(x.shape)[:, None]


def compress(x: Array, condition: Array, count: Array, *, axis: int | None = None) -> Array:
    return gather(x.reshape(-1) if axis is None else x, _true_places(condition, count), axis=axis or 0)


def top_k(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    return transformer.topk(x, np.asarray(k).item(), axis, largest=bool(largest))


def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    axis, size = normalize_axis_index(axis, indices.ndim + 1), int(depth.item())
    places = np.expand_dims(indices.astype(np.int64), axis)
    places = np.where(places < 0, places + size, places)
    return np.where(places == along(axis, size, places.ndim), values[1:2], values[:1])


def hardmax(x: Array, *, opset: int, axis: int | None = None) -> Array:
    axis = normalize_axis_index(axis if axis is not None else -1 if opset >= 13 else 1, x.ndim)
    rows = x if opset >= 13 else x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    if not x.size:
        return x
    return (np.argmax(rows, axis, keepdims=True) == along(axis, rows.shape[axis], rows.ndim)).reshape(x.shape)


def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    times = along(time_axis, x.shape[time_axis], x.ndim)
    lengths = lengths.reshape([-1 if i == batch_axis else 1 for i in range(x.ndim)])
    return np.take_along_axis(beside(lengths, x), np.where(times < lengths, lengths - 1 - times, times), time_axis)


def likelihood_loss(
    x: Array, target: Array, weight: Any = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> Array:
    counts = np.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    classes = np.where(counts, target, 0)
    weights = np.where(counts, 1.0 if weight is None else gather(weight, classes).astype(np.float64), 0.0)
    losses = np.where(counts, -gather_elements(x, classes[:, None], axis=1)[:, 0].astype(np.float64) * weights, 0.0)
    return losses if reduction == "none" else losses.sum() / (weights.sum() if reduction == "mean" else 1)


def cross_entropy_loss(
    x: Array, target: Array, weight: Any = None, *, ignore_index: int | None = None, reduction: str = "mean"
) -> tuple[Array, Array]:
    logs = transformer.softmax(x, 1, log=True)
    return likelihood_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction), logs
