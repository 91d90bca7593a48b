"""`resize`, and `resample`, which importers call with other rules for the coordinates."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import _checks, _lookalikes
from .._call import Operator, call
from .._keys import remembered
from .._tensors.arrays import as_array, freeze
from ..dispatch.planners import elementwise
from ..dispatch.planners.conv import resampling
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from . import sliding

_CUBIC = -0.75  # PyTorch's slope, one pixel away


class Taps(NamedTuple):
    """How one axis is resampled: output `i` is the sum of `weights[i, k] * input[indices[i, k]]`.

    Indices are int64, and one past an edge stands for the edge. Weights are float64, or None for a lone tap of 1.
    """

    indices: np.ndarray
    weights: np.ndarray | None = None


def _linear_taps(places: np.ndarray) -> Taps:
    """For outputs at these float64 places in the input."""
    below = np.floor(places)[:, None]
    beyond = places[:, None] - below
    return Taps(below.astype(np.int64) + np.arange(2), np.concatenate([1 - beyond, beyond], 1))


def _cubic_taps(places: np.ndarray) -> Taps:
    """Keys's cubic."""
    indices = np.floor(places)[:, None].astype(np.int64) + np.arange(-1, 3)
    a, d = _CUBIC, abs(places[:, None] - indices)
    return Taps(indices, np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)))


@lru_cache(maxsize=64)
def _pytorch_taps(size: int, outputs: int, mode: str, align_corners: bool) -> Taps:
    counting = np.arange(outputs, dtype=np.int64)
    if size == outputs:
        taps = Taps(counting[:, None])
    elif mode == "nearest":  # its float32 rounding decides which pixel is taken
        scaled = counting.astype(np.float32) * (np.float32(size) / np.float32(outputs))
        taps = Taps((counting // 2 if outputs == 2 * size else scaled.astype(np.int64))[:, None])
    else:
        corners = counting * (size - 1) / max(outputs - 1, 1)
        places = corners if align_corners else (counting + 0.5) * size / outputs - 0.5
        taps = _linear_taps(np.maximum(places, 0)) if mode == "linear" else _cubic_taps(places)
    freeze(*taps)
    return taps


@remembered("size")
def _axes(shape: tuple[int, ...], size: Any, mode: Any, align_corners: Any) -> list[tuple[int, int, str, bool]]:
    sizes, mode = sliding.image_shape(shape)[1:3], _checks.one_of(mode, "mode", ("nearest", "linear", "cubic"))
    if (align_corners := _checks.flag(align_corners, "align_corners")) and mode == "nearest":
        raise ValueError("align_corners needs mode 'linear' or 'cubic', got 'nearest'")
    return [(n, outputs, mode, align_corners) for n, outputs in zip(sizes, sliding.pair(size, "size"), strict=True)]


def _tables(plan: Plan, indices: Operand, weights: Operand | None) -> resampling.Tables:
    fits = (weights.dtype, weights.shape) == ("float64", indices.shape) if weights else indices.shape[1:] == (1,)
    if indices.dtype != "int64" or indices.ndim != 2 or not indices.shape[1] or not fits:
        raise ValueError("taps must be [outputs, taps] int64 indices, with float64 weights of that shape")
    return elementwise.contiguous(plan, indices, 0), weights and elementwise.contiguous(plan, weights, 0)


def _plan(plan: Plan, dtype: Any, x: Operand, *tables: Any) -> None:
    x, down, across = _checks.numbers(x, "x"), _tables(plan, *tables[:2]), _tables(plan, *tables[2:])
    shape = sliding.image_shape(x.shape)
    if not shape[1] or not shape[2]:
        raise ValueError(f"x is an image of {shape[1]}x{shape[2]}; to be resized it needs at least one pixel")
    dtype = _checks.result_type(plan, dtype, _checks.implied_type(x.dtype))
    out = plan.result((*x.shape[:-3], down[0].shape[0], across[0].shape[0], shape[3]), dtype, 0)
    plan.shown = plan.shown[:1]
    if out.size:
        resampling.resample(plan, x.view(shape), down, across, out, _checks.compute_type(dtype))


_RESIZE = Operator("resize", "x taps", _plan)


def resample(x: Any, down: Taps, across: Taps, *, dtype: Any = None, out: Any = None) -> np.ndarray:
    """`x` [N, H, W, C] or [H, W, C] through the taps of each axis."""
    return call(_RESIZE, (dtype,), out, x, *down, *across)


def resize(
    x: Any, size: Any, *, mode: str = "nearest", align_corners: bool = False, dtype: Any = None, out: Any = None
) -> np.ndarray:
    """`x` [N, H, W, C] or [H, W, C] at another height and width, as by PyTorch's `interpolate` without antialiasing.

    - `size`: an integer or (h, w).
    - `mode`: "nearest", "linear" or "cubic".
    - `align_corners`: for the last two, map the centres of the corner pixels onto each other, and not the outer edges.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(x) is not np.ndarray:
        _lookalikes.pooled_image(x)
        x = as_array(x, "x")
    down, across = _axes(x.shape, size, mode, align_corners)
    return resample(x, _pytorch_taps(*down), _pytorch_taps(*across), dtype=dtype, out=out)
