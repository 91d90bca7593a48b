"""Checking what describes a quantized array: its code type, its blocks, and the parameters of each block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _checks
from ..kernels.quant.codes import INTEGER_CODES, LIMITS
from ..kernels.simd import ceil_div, is_float
from .arrays import Abstract, as_array, as_integers, dtype_name
from .values import refuse

Shape = tuple[int, ...]

SCALE_TYPES = ("float32", "float16", "bfloat16")
ZERO_POINT_TYPES = ("int8", "uint8", "int16", "int32")
MAX_ZERO_POINT = 2**23  # so that its difference from any code is exact in float32


def type_among(dtype: Any, name: str, choices: Sequence[str]) -> str:
    spelled = "None" if dtype is None else dtype_name(dtype, name)
    if spelled not in choices:
        raise TypeError(f"{name} must be one of {', '.join(choices)}, got {spelled}")
    return spelled


def code_type(dtype: Any, name: str = "dtype") -> str:
    return type_among(dtype, name, list(LIMITS))


def blocks(shape: Shape, axis: Any, block_size: Any) -> tuple[Shape, Shape]:
    """The block at full rank, and the shape of the scales. A whole axis has one scale, even if it is empty."""
    if axis is not None and block_size is not None:
        raise ValueError(f"axis is {axis!r} and block_size is {block_size!r}; give only one of them")
    sizes = [-1] * len(shape)
    if axis is not None:
        sizes[_checks.axis_index(axis, len(shape))] = 1
    elif block_size is not None:
        several = _checks.is_sequence(block_size)
        sizes = [_checks.integer(size, "block_size") for size in (block_size if several else [block_size])]
        if len(sizes) > len(shape):
            raise ValueError(f"block_size is {block_size!r}, which has more axes than the array's shape {shape}")
        if any(size < 1 and size != -1 for size in sizes):
            raise ValueError(f"block_size is {block_size!r}; each size must be positive, or -1 for a whole axis")
        sizes = [1] * (len(shape) - len(sizes)) + sizes
    block = tuple(max(n, 1) if size == -1 else size for n, size in zip(shape, sizes, strict=True))
    return block, tuple(1 if size == -1 else ceil_div(n, size) for n, size in zip(shape, sizes, strict=True))


def implied_block_size(shape: Shape, scale: Shape) -> Shape:
    """The `block_size` of a scale that broadcasts against the array."""
    extra = len(shape) - len(scale)
    full = (1,) * extra + scale
    if extra < 0 and set(scale[:-extra]) == {1}:
        full = scale[-extra:]
    if len(full) != len(shape) or any(have not in (1, n) for have, n in zip(full, shape, strict=True)):
        raise ValueError(f"scale has shape {scale}, which does not broadcast to {shape}; for groups, give block_size")
    return tuple(-1 if have == 1 else 1 for have in full)


def indexed_blocks(shape: Shape, scale: Shape, block_size: Any) -> tuple[Shape, Shape]:
    """`blocks` under a group index, which alone says how large each of the scale's groups is."""
    if not shape:
        raise ValueError("group_index needs an axis to run along, but codes is a scalar")
    groups = scale[-1] if scale else 1
    if block_size is None:
        block_size = (*implied_block_size(shape[:-1], scale[:-1]), ceil_div(shape[-1], groups or 1) or 1)
    block, grid = blocks(shape, None, block_size)
    return block, (*grid[:-1], groups)


def _real(value: Any, name: str) -> np.ndarray:
    array = as_array(value, name)
    if array.dtype.kind in "bc":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    return array


def _on_grid(array: np.ndarray, name: str, grid: Shape, *, shared: bool) -> np.ndarray:
    """The array in the grid's shape. Axes of size 1 may be left out; if `shared`, it may also broadcast."""
    if array.ndim != len(grid) and [n for n in array.shape if n != 1] == [n for n in grid if n != 1]:
        return array.reshape(grid)
    if array.shape == grid:
        return array
    if (
        shared
        and array.ndim <= len(grid)
        and all(a in (1, b) for a, b in zip(array.shape[::-1], grid[::-1], strict=False))
    ):
        return np.broadcast_to(array, grid).copy()
    raise ValueError(f"{name} has shape {array.shape}, but the blocks need one value each, in shape {grid}")


def floats(value: Any, name: str, dtype: str | None = None) -> np.ndarray:
    """A finite copy of a scale or an offset, by default in its own type if that is one of `SCALE_TYPES`."""
    array = _real(value, name)
    dtype = dtype or (array.dtype.name if array.dtype.name in SCALE_TYPES else "float32")
    with np.errstate(over="ignore", invalid="ignore"):
        stored = array.astype(dtype, order="C")
        finite = np.isfinite(stored)
    refuse(~finite, array, f"{name} must be finite in {dtype}, got {{}}")
    return stored


def scales(scale: np.ndarray, shape: Shape, grid: Shape) -> np.ndarray:
    """`scale` in the grid's shape. Along an empty axis it may have no entry or one."""
    if scale.ndim == len(grid):
        grid = tuple(min(have, 1) if n == 0 else want for n, have, want in zip(shape, scale.shape, grid, strict=True))
    return _on_grid(scale, "scale", grid, shared=False)


def offsets(value: Any, grid: Shape) -> np.ndarray | None:
    return None if value is None else _on_grid(floats(value, "offset"), "offset", grid, shared=True)


def zero_points(value: Any, code: str, grid: Shape, *, fractions: bool = False) -> np.ndarray | None:
    """A copy in the grid's shape: in one of `ZERO_POINT_TYPES`, or float32 if some have a fraction."""
    if value is None:
        return None
    array = _real(value, "zero_point")
    dtype = INTEGER_CODES.get(array.dtype.name, array.dtype.name)
    if dtype not in ZERO_POINT_TYPES[:-1]:
        whole = array.dtype.kind in "iu" or not fractions
        array = array.astype(np.float64)
        refuse(~(abs(array) <= MAX_ZERO_POINT), array, f"zero_point must lie within +-{MAX_ZERO_POINT}, got {{}}")
        broken = array != np.rint(array)
        if not fractions:
            refuse(broken, array, "zero_point must be a whole number, got {}")
        dtype = "int32" if whole or not (isinstance(array, Abstract) or broken.any()) else "float32"
    array = _on_grid(array.astype(dtype, order="C"), "zero_point", grid, shared=True)
    if is_float(code):
        refuse(array != 0, array, f"zero_point must be None or 0 for {code} codes, got {{}}")
    return None if is_float(code) else array


def group_indices(value: Any, name: str, columns: int, groups: int) -> np.ndarray:
    """An int32 copy, checked to name a group for each column."""
    array = as_integers(value, name)
    if array.shape != (columns,):
        raise ValueError(
            f"{name} has shape {array.shape}; it must be ({columns},), a group for each index of the last axis"
        )
    array = array.copy()
    outside = (array < 0) | (array >= min(groups, 2**31))
    refuse(outside, array, f"{name} holds {{}}, but the scales have {groups} groups, numbered from 0")
    return array.astype(np.int32)
