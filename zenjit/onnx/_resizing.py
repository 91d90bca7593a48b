"""Resize. Each axis gets a table of the inputs that make each output, and of their weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._ops.resizing import Taps, resample
from ._layers import Ints, from_image, image
from ._model import FLOATS
from ._values import Array, converted

# From the outputs' indices, the scale, the two sizes and the crop, to places in the input.
PLACES: dict[str, Callable[..., np.ndarray]] = {
    "half_pixel": lambda i, scale, n, m, crop: (i + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda i, scale, n, m, crop: (n - m / scale) / 2 + (i + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda i, scale, n, m, crop: (i + 0.5) / scale - 0.5 if m > 1 else 0.0 * i,
    "align_corners": lambda i, scale, n, m, crop: i * (n - 1) / max(m - 1, 1),
    "asymmetric": lambda i, scale, n, m, crop: i / scale,
    "tf_half_pixel_for_nn": lambda i, scale, n, m, crop: (i + 0.5) / scale,
    "tf_crop_and_resize": lambda i, scale, n, m, crop: (
        crop[0] * (n - 1) + (i if m > 1 else i + 0.5) * (crop[1] - crop[0]) * (n - 1) / max(m - 1, 1)
    ),
}
ROUNDINGS: dict[str, Callable[..., np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES: dict[str, Any] = {"not_larger": min, "not_smaller": max}


def _filter(places: np.ndarray, size: int, cubic: float | None, stretch: float, exclude_outside: int) -> Taps:
    """A triangle or Keys's cubic, `stretch` times as wide as usual."""
    reach = math.ceil(stretch * (1 if cubic is None else 2))
    indices = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(indices - places[:, None]) / stretch
    if cubic is None:
        weights = np.maximum(1 - d, 0)
    else:
        near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
        weights = np.where(d <= 1, near, far * (d < 2))
    if exclude_outside:
        weights *= (indices >= 0) & (indices < size)
    totals = weights.sum(1, keepdims=True)
    return Taps(indices.clip(0, size - 1), weights / np.where(totals == 0, 1, totals))


def _same(size: int) -> Taps:
    return Taps(np.arange(size, dtype=np.int64)[:, None])


def _through(x: Array, tables: dict[int, Taps]) -> Array:
    if x.ndim in (3, 4) and min(tables, default=0) > 1:
        pixels = image(x)
        down, across = (tables.get(x.ndim - 2 + i) or _same(pixels.shape[1 + i]) for i in (0, 1))
        return from_image(resample(pixels, down, across), x.ndim)
    for axis, taps in tables.items():
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = x.reshape(math.prod(before), 1, x.shape[axis], math.prod(after))
        x = resample(rows, _same(1), taps).reshape(*before, len(taps.indices), *after)
    return x


def resize(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    opset: int,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    if opset < 11:  # its second input was the scales
        roi, scales, coordinate_transformation_mode, nearest_mode = None, roi, "asymmetric", "floor"
    axes = [axis % x.ndim for axis in axes] if axes else range(x.ndim)
    olds, given = np.array([x.shape[axis] for axis in axes]), scales if sizes is None or not sizes.size else sizes
    if given is None or given.shape != olds.shape or not (given > 0).all() or not olds.all():
        raise ValueError(f"scales or sizes must be {len(olds)} positive numbers, for a tensor of shape {x.shape}")
    # Sizes come from a float32 product, as in ONNX Runtime: 10 * 0.7 is then 7.
    scales, sizes = (given / olds, given) if given is sizes else (given.astype(float), olds.astype("f4") * given)
    if given is sizes and keep_aspect_ratio_policy != "stretch":
        scales = np.full(len(olds), _POLICIES[keep_aspect_ratio_policy](scales))
        sizes = scales * olds + 0.5
    crops = roi.astype(float).reshape(2, -1).T if coordinate_transformation_mode == "tf_crop_and_resize" else None
    tables, outside = dict[int, Taps](), np.zeros((), bool)
    for i, (axis, scale, n, m) in enumerate(zip(axes, scales, olds, sizes.astype(int), strict=True)):
        crop = (0, 1) if crops is None else tuple(crops[i])
        if scale == 1 and n == m and crop == (0, 1):
            continue
        places = PLACES[coordinate_transformation_mode](np.arange(m), scale, n, m, crop)
        if crops is not None:
            outside = outside | ((places < 0) | (places > n - 1)).reshape(-1, *(1,) * (x.ndim - 1 - axis))
        if mode == "nearest":
            tables[axis] = Taps(ROUNDINGS[nearest_mode](places).clip(0, n - 1).astype(np.int64)[:, None])
        else:
            stretch = max(1 / scale, 1) if antialias else 1
            tables[axis] = _filter(places, n, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside)
    if x.dtype in FLOATS:
        y = _through(x, tables)
    elif mode == "nearest":
        y = x
        for axis, taps in tables.items():
            y = np.take(y, taps.indices[:, 0], axis)
    else:
        y = np.clip(np.rint(_through(converted(x, np.float64), tables)), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return np.where(outside, np.array(extrapolation_value).astype(y.dtype), y) if outside.any() else y


def upsample(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    return resize(x, np.asarray(scales, np.float32), opset=10, mode=mode)
