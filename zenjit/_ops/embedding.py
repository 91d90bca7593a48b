"""Lookups in a plain, quantized or packed table."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call
from .._tensors.arguments import Arguments, Description, read, remembered_form, stored_arguments
from .._tensors.arrays import as_integers
from .._tensors.packed import PackedWeight
from ..dispatch.machine import settings
from ..dispatch.planners import checks
from ..dispatch.planners import embedding as lookups
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.simd import FLOATS

_ndarray = np.ndarray


def _table(plan: Plan, form: Description, arrays: tuple[Any, ...], ids: Operand, name: str) -> tuple[Tensor, str]:
    """The table, and the result type that it implies. The ids must all be its rows."""
    table = read("table", form, iter(arrays if form else [_checks.numbers(arrays[0], "table")]))
    if len(table.shape) != 2:
        raise ValueError(f"table has shape {table.shape}; it must have 2 axes, [rows, dim]")
    rows = table.shape[0]
    fits = f"each must be from 0 to {rows - 1}" if rows else "none fits"
    checks.require_range(
        plan, ids, 0, rows, lambda n: ValueError(f"{name} holds {n}, but table has {rows} rows; {fits}")
    )
    if table.pack:
        plan.shown[-len([a for a in arrays if a]) :] = [(table.shape, table.dtype)]
    return table, "float32" if table.pack and table.dtype not in FLOATS else table.float_type


def _plan_embedding(plan: Plan, layout: Description, dtype: Any, ids: Operand, *arrays: Any) -> None:
    table, default = _table(plan, layout, arrays, ids, "ids")
    out = plan.result((*ids.shape, table.shape[1]), _checks.result_type(plan, dtype, default))
    lookups.embedding(plan, table, ids, out)


def _check_offsets(plan: Plan, offsets: Operand, count: int) -> None:
    def refusal(what: str, rule: str) -> Any:
        return lambda found: ValueError(f"offsets {what} {found}; it must {rule}")

    if offsets.ndim != 1:
        raise ValueError(f"offsets has shape {offsets.shape}; it must have 1 axis")
    if size := offsets.size:
        checks.require_range(plan, offsets.sliced(0, 0, 1), 0, 1, refusal("starts at", "start at 0"))
        checks.require_range(plan, offsets, 0, 2**64, refusal("falls to", "not decrease"))
        checks.require_order(plan, offsets, refusal("falls", "not decrease"))
        too_far = refusal("ends at", f"be at most the length of indices, {count}")
        checks.require_range(plan, offsets.sliced(0, size - 1, size), 0, count + 1, too_far)


def _plan_bags(
    plan: Plan,
    layout: Description,
    mode: Any,
    dtype: Any,
    indices: Operand,
    offsets: Operand | None,
    weights: Operand | None,
    *arrays: Any,
) -> None:
    table, default = _table(plan, layout, arrays, indices, "indices")
    if offsets:
        _check_offsets(plan, offsets, indices.size)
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
    shape = (offsets or indices).shape[0], table.shape[1]
    out = plan.result(shape, _checks.result_type(plan, dtype, default))
    lookups.embedding_bag(plan, table, indices, offsets, weights, out, mode, _checks.compute_type(out.dtype))


_EMBEDDING = Operator("embedding", "ids table", _plan_embedding)
_EMBEDDING_BAG = Operator("embedding_bag", "indices offsets weights table", _plan_bags)


def _arguments(table: Any) -> Arguments:
    if not isinstance(table, PackedWeight):
        return stored_arguments(table)
    if table._op != "linear":
        raise ValueError(f"table was packed for op={table._op!r}; a lookup needs prepack(table, op='linear')")
    return remembered_form(table, settings.current(), "_for_lookup")


def embedding(table: Any, ids: Any, *, dtype: Any = None, out: Any = None) -> np.ndarray:
    """`table[ids]`, as [*ids.shape, dim]. Only those rows are read or decoded.

    `table` is [rows, dim]: plain, quantized or from `prepack`. `ids` are integers from 0 to `rows - 1`.

    For the shared keywords, see `help(zenjit)`.
    """
    layout, arrays = (None, (table,)) if type(table) is _ndarray else _arguments(table)
    return call(_EMBEDDING, (layout, dtype), out, as_integers(ids, "ids", strict=True), *arrays)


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
    """Reduce each bag of rows to one, as [bags, dim]. An empty bag gives zeros.

    - `table`, `indices`: as the table and the ids of `embedding`.
    - `offsets`: bag `i` is `indices[offsets[i]:offsets[i + 1]]`, and the last runs to the end. With None, each row of a
      2-D `indices` is a bag.
    - `mode`: "sum", "mean" or "max".
    - `weights`: for "sum", a factor for each of `indices`.

    For the shared keywords, see `help(zenjit)`.
    """
    layout, arrays = (None, (table,)) if type(table) is _ndarray else _arguments(table)
    indices = as_integers(indices, "indices", strict=True)
    if offsets is not None:
        offsets = as_integers(offsets, "offsets", strict=True)
    return call(_EMBEDDING_BAG, (layout, mode, dtype), out, indices, offsets, weights, *arrays)
