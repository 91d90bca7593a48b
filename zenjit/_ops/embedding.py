"""Lookups in a plain, quantized or packed table."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call
from .._tensors.arguments import arguments
from .._tensors.arrays import as_array, as_destination, as_integers, dtype_name
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.planners import embedding as lookups
from ..dispatch.planners.quantization import Layout, Quantized
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.simd import FLOATS

_FLOAT_NAMES = {np.dtype(name): name for name in FLOATS}  # `dtype.name` takes microseconds
_ndarray = np.ndarray


def _table(layout: Layout | None, arrays: tuple[Any, ...]) -> tuple[Operand | Quantized, str]:
    """The table, and the result type that it implies."""
    if layout:
        return Quantized(layout, *arrays), "float32"
    table = _checks.numbers(arrays[0], "table")
    return table, _checks.implied_type(table.dtype)


def _plan_embedding(plan: Plan, layout: Layout | None, dtype: Any, ids: Operand, *arrays: Any) -> None:
    table, default = _table(layout, arrays)
    out = plan.result((*ids.shape, lookups.shape_of(table)[1]), _checks.result_type(plan, dtype, default))
    lookups.embedding(plan, table, ids, out)


def _plan_bags(
    plan: Plan,
    layout: Layout | None,
    mode: Any,
    dtype: Any,
    indices: Operand,
    offsets: Operand | None,
    weights: Operand | None,
    *arrays: Any,
) -> None:
    table, default = _table(layout, arrays)
    _checks.one_of(mode, "mode", ("sum", "mean", "max"))
    if indices.ndim != (1 if offsets else 2):
        given = "with" if offsets else "without"
        raise ValueError(f"indices has shape {indices.shape} {given} offsets; it must have 1 axis with them, 2 without")
    if weights:
        weights = _checks.numbers(weights, "weights")
        if mode != "sum":
            raise ValueError(f"weights need mode 'sum', got mode {mode!r}")
        if weights.shape != indices.shape:
            raise ValueError(f"weights has shape {weights.shape}; it must have the shape of indices, {indices.shape}")
    shape = (offsets or indices).shape[0], lookups.shape_of(table)[1]
    out = plan.result(shape, _checks.result_type(plan, dtype, default))
    lookups.embedding_bag(plan, table, indices, offsets, weights, out, mode, _checks.compute_type(out.dtype))


_EMBEDDING = Operator("embedding", "ids table", _plan_embedding)
_EMBEDDING_BAG = Operator("embedding_bag", "indices offsets weights table", _plan_bags)


def _checked_ids(ids: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Ids that are all rows of a table of this shape."""
    if len(shape) != 2:
        raise ValueError(f"table has shape {shape}; it must have 2 axes, [rows, dim]")
    ids = as_integers(ids, name, strict=True)
    if ids.size == 1:
        low = high = ids.item()
    elif ids.size:
        low, high = ids.item(ids.argmin()), ids.item(ids.argmax())  # min and max take microseconds to start
    else:
        return ids
    if low < 0 or high >= shape[0]:
        fits = f"each must be from 0 to {shape[0] - 1}" if shape[0] else "none fits"
        raise ValueError(f"{name} holds {low if low < 0 else high}, but table has {shape[0]} rows; {fits}")
    return ids


def _checked_offsets(offsets: Any, count: int) -> np.ndarray:
    offsets = as_integers(offsets, "offsets", strict=True)
    if offsets.ndim != 1:
        raise ValueError(f"offsets has shape {offsets.shape}; it must have 1 axis")
    if offsets.size:
        if offsets[0]:
            raise ValueError(f"offsets starts at {offsets[0]}; it must start at 0")
        if np.count_nonzero(falling := offsets[1:] < offsets[:-1]):
            at = falling.argmax()
            raise ValueError(f"offsets falls from {offsets[at]} to {offsets[at + 1]}; it must not decrease")
        if int(offsets[-1]) > count:
            raise ValueError(f"offsets ends at {offsets[-1]}; it must be at most the length of indices, {count}")
    return offsets


def _as_table(table: Any) -> Any:
    if isinstance(table, PackedWeight) and table._op != "linear":
        raise ValueError(f"table was packed for op={table._op!r}; a lookup needs prepack(table, op='linear')")
    return table if isinstance(table, (PackedWeight, QuantizedArray)) else as_array(table, "table")


def _packed_type(table: PackedWeight, dtype: Any, out: Any) -> str:
    """The result type asked for, else the table's."""
    if dtype is None and out is None:
        return _FLOAT_NAMES.get(table.dtype, "float32")
    return dtype_name(as_destination(out, "out").dtype if dtype is None else dtype)


def _unpacked(table: PackedWeight, ids: np.ndarray, result: str) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `ids` name as a plain table, and their ids in it."""
    wanted, places = np.unique(ids.astype(np.int64), return_inverse=True)
    wide = result == "float64" or table.dtype == np.float64
    return table._take_rows(wanted, "float64" if wide else "float32"), places.reshape(ids.shape)


def embedding(table: Any, ids: Any, *, dtype: Any = None, out: Any = None) -> np.ndarray:
    """`table[ids]` for a plain, quantized or packed `[rows, dim]` table. Only those rows are read or decoded."""
    if type(table) is not _ndarray:
        table = _as_table(table)
    ids = _checked_ids(ids, "ids", table.shape)
    if isinstance(table, PackedWeight):
        dtype = _packed_type(table, dtype, out)
        if out is None and dtype in FLOATS:
            return table._take_rows(ids.astype(np.int64).ravel(), dtype).reshape(*ids.shape, table.shape[1])
        table, ids = _unpacked(table, ids, dtype)
    layout, arrays = arguments(table)
    return call(_EMBEDDING, (layout, dtype), out, ids, *arrays)


def embedding_bag(
    table: Any,
    indices: Any,
    offsets: Any = None,
    *,
    mode: str = "sum",
    weights: Any = None,
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """The "sum", "mean" or "max" of each bag of rows, as `[bags, dim]`. An empty bag gives zeros.

    Bag `i` is `indices[offsets[i]:offsets[i + 1]]`, and the last runs to the end. Without `offsets`, each row of a
    2-D `indices` is a bag. `weights` has the shape of `indices`, and scales the rows of a sum.
    """
    if type(table) is not _ndarray:
        table = _as_table(table)
    indices = _checked_ids(indices, "indices", table.shape)
    if offsets is not None:
        offsets = _checked_offsets(offsets, indices.size)
    if isinstance(table, PackedWeight):
        dtype = _packed_type(table, dtype, out)
        table, indices = _unpacked(table, indices, dtype)
    layout, arrays = arguments(table)
    return call(_EMBEDDING_BAG, (layout, mode, dtype), out, indices, offsets, weights, *arrays)
