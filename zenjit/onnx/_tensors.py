"""Shape and indexing operators. One parameter serves an attribute that later became an input."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from ._model import FLOATS
from ._values import Array, Grouped, beside, is_constant, plain


def ints(values: Any) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, np.ndarray) else list(values)


def reshape(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    x, sizes = x if isinstance(x, Grouped) else plain(x), ints(shape)
    sizes = sizes if allowzero else [size or x.shape[i] for i, size in enumerate(sizes)]
    x = x.image if isinstance(x, Grouped) else x
    if len(sizes) == 3 and x.ndim == 4 and x.size and x.strides[1] == x.itemsize and not is_constant(x):
        batch, groups, rest = np.empty(x.shape, "V0").reshape(sizes).shape
        if batch == len(x) and groups < x.shape[1] and not x.shape[1] % groups:
            return Grouped(x, (batch, groups, rest))
    return x.reshape(sizes)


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


def choose(condition: Array, then: Any, otherwise: Any) -> Any:
    """One output of an If. The branch that is not taken has given None."""
    return then if condition.item() else otherwise


def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        parts = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 4, 1, 5, 2, 3)
    else:
        parts = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 4, 2, 5, 3, 1)
    return parts.reshape(n, h * b, w * b, c // b**2).transpose(0, 3, 1, 2)


def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    parts = x.reshape(n, c, h // b, b, w // b, b).transpose(0, 2, 4, *((3, 5, 1) if mode == "DCR" else (1, 3, 5)))
    return parts.reshape(n, h // b, w // b, c * b**2).transpose(0, 3, 1, 2)


def eye_like(x: Array, *, dtype: int = 0, k: int = 0) -> Array:
    return np.eye(x.shape[0], x.shape[1], k, dtype=bool)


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


def center_crop_pad(x: Array, shape: Array, *, axes: Any = None) -> Array:
    axes = range(x.ndim) if axes is None else axes
    extra = [size - x.shape[axis] for axis, size in zip(axes, ints(shape), strict=True)]
    before = [int(more / 2) for more in extra]
    return pad(x, before + [more - first for more, first in zip(extra, before, strict=True)], None, axes)


def trilu(x: Array, k: Any = None, *, upper: int = 1) -> Array:
    diagonals, k = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], 0 if k is None else k.reshape(())
    return np.where(diagonals >= k if upper else diagonals <= k, x, np.zeros((), x.dtype))
