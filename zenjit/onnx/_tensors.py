"""Shape and indexing operators. One parameter serves an attribute that later became an input."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ._model import FLOATS
from ._values import Array, beside, is_constant


def ints(values: Any) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, np.ndarray) else list(values)


def reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    sizes = ints(shape)
    return x.reshape(sizes if allowzero else [size or x.shape[i] for i, size in enumerate(sizes)])


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def transpose(x: Array, *, perm: Any = None) -> Array:
    return x.transpose(perm)


def squeeze(x: Array, axes: Any = None) -> Array:
    return x.squeeze(None if axes is None else tuple(ints(axes)))


def unsqueeze(x: Array, axes: Any) -> Array:
    return np.expand_dims(x, ints(axes))


def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape))))


def slice_(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    starts, index = ints(starts), [slice(None)] * x.ndim
    axes, steps = (
        range(len(starts)) if axes is None else ints(axes),
        [1] * len(starts) if steps is None else ints(steps),
    )
    for start, end, axis, step in zip(starts, ints(ends), axes, steps, strict=True):
        # Going backwards from before the first element, ONNX starts at that element and Python takes none.
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def split(x: Array, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> tuple[Array, ...]:
    size = x.shape[axis]
    if split is None:
        ends = [-(-size // outputs) * (i + 1) for i in range(outputs)]
    else:
        sizes = ints(split)
        if len(sizes) != outputs or sum(sizes) != size or min(sizes) < 0:
            raise ValueError(f"split is {sizes}; it must be {outputs} sizes that sum to {size}")
        ends = list(itertools.accumulate(sizes))
    return tuple(np.split(x, ends[:-1], axis))


def dropout(x: Array, ratio: Any = None, training_mode: Any = None, *, outputs: int, opset: int, seed: int = 0) -> Any:
    return x if outputs == 1 else (x, np.broadcast_to(np.ones((), bool if opset >= 10 else x.dtype), x.shape))


def shape(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate(parts, axis)


def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return np.take(beside(indices, x), indices, axis)


def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    axis = normalize_axis_index(axis, x.ndim)
    covered = tuple(slice(None if i == axis else size) for i, size in enumerate(indices.shape))
    return np.take_along_axis(beside(indices, x)[covered], indices, axis)


def constant_of_shape(shape: Array, *, value: Any = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if start.dtype in FLOATS else -((first - last) // step)
    return (first + np.arange(max(count, 0)) * step).astype(start.dtype)


def tile(x: Array, repeats: Array) -> Array:
    counts = ints(repeats)
    pairs = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
    spread = np.broadcast_to(np.expand_dims(x, tuple(range(0, 2 * x.ndim, 2))), pairs)
    return spread.reshape([count * size for count, size in zip(counts, x.shape, strict=True)])


def _filled(x: Array, widths: list[tuple[int, int]], value: Array) -> Array:
    x = beside(value, x)
    padded = np.empty_like(x, shape=[before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)])
    padded[...] = value
    padded[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True))] = x
    return padded


def pad(x: Array, pads: Any, value: Any = None, axes: Any = None, *, mode: Any = "constant") -> Any:
    if not x.ndim:
        return x
    pads, widths, kept = ints(pads), [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    axes = range(x.ndim) if axes is None else ints(axes)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = max(before, 0), max(after, 0)
        kept[axis] = slice(max(-before, 0), after if after < 0 else None)
    if mode != "constant":
        x = x[tuple(kept)]
        for axis, width in enumerate(widths):
            x = np.take(x, np.pad(np.arange(x.shape[axis]), width, mode), axis) if any(width) else x
        return x
    value = np.asarray(0 if value is None else value, x.dtype) if is_constant(value) else value
    return _filled(x, widths, value.reshape(()))[tuple(kept)]


def trilu(x: Array, k: Any = None, *, upper: int = 1) -> Array:
    diagonals, k = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], 0 if k is None else k.reshape(())
    return np.where(diagonals >= k if upper else diagonals <= k, x, np.zeros((), x.dtype))
