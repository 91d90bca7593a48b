"""Planning lookups in a plain, quantized or packed table."""

from __future__ import annotations

from typing import Any

from ...kernels import simd
from ...kernels.data import embedding as kernels
from ...kernels.lang import Bound
from ...kernels.runtime import SCRATCH_BYTES
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import contiguous
from .gemm.packs import column_decoder
from .quantized_rows import row_reader
from .rowwise import each_row
from .tensors import Tensor

_NANOSECONDS_PER_ROW, _NANOSECONDS_PER_ELEMENT = 20, 0.15


def _decoder(plan: Plan, table: Tensor, dtype: str) -> Bound:
    if table.pack:
        return column_decoder(table.pack, dtype)
    if table.codes:
        return row_reader(plan, table.codes, dtype)
    plain = table.plain
    assert plain
    across = None if plain.is_contiguous(-1) else plain.step(1)
    return kernels.table_row.bind(table=plain, down=plain.step(0), across=across, columns=plain.shape[1], floats=dtype)


def _ids(plan: Plan, ids: Operand, limit: int) -> kernels.Ids:
    first: Any = contiguous(plan, ids, 0)
    return kernels.Ids(first, ids.size, limit)


def embedding(plan: Plan, table: Tensor, ids: Operand, out: Operand) -> None:
    entries, columns = table.shape
    if out.size and entries:
        decode = _decoder(plan, table, out.dtype)
        each_row(
            plan,
            kernels.lookup,
            ids.size,
            _NANOSECONDS_PER_ROW + columns * _NANOSECONDS_PER_ELEMENT,
            ids=_ids(plan, ids, entries),
            decode=decode,
            out=out.rows(),
        )
        plan.describe(decode, "only the rows asked for are read")


def embedding_bag(
    plan: Plan,
    table: Tensor,
    ids: Operand,
    offsets: Operand | None,
    weights: Operand | None,
    out: Operand,
    mode: str,
    compute: str,
) -> None:
    if not out.size:
        return
    (entries, columns), bags = table.shape, out.shape[0]
    direct = table.plain if table.plain and table.plain.is_contiguous(-1) else None
    room = kernels.bag_room(columns)
    # Rows too wide for scratch share one buffer, so their bags go in turn.
    spare = plan.temporary((2, room), compute) if 2 * room * simd.itemsize(compute) > SCRATCH_BYTES else None
    task = each_row(
        plan,
        kernels.bags,
        bags,
        0 if spare else (1 + ids.size / bags) * (_NANOSECONDS_PER_ROW + columns * _NANOSECONDS_PER_ELEMENT),
        table=direct,
        down=direct.strides[0] if direct else 0,
        decode=None if direct or not entries else _decoder(plan, table, compute),
        columns=columns,
        ids=_ids(plan, ids, entries),
        offsets=offsets and _ids(plan, offsets, ids.size + 1),
        weights=weights and contiguous(plan, weights, 0),
        out=out.rows(),
        spare=spare,
        compute=compute,
        mode=mode,
    )
    plan.describe(task, "each bag is reduced in order, by one thread")
