"""Planning the choice of each row's best elements."""

from __future__ import annotations

import math
from dataclasses import replace

from ...kernels import simd
from ...kernels.data import selection as kernels
from ...kernels.data.indexing import Lines
from ..program.operands import Operand
from ..program.plans import Plan
from .elementwise import contiguous
from .rowwise import each_row

_NANOSECONDS_PER_LEVEL = 5  # of a heap: two dependent loads and a comparison
_MOST_NARROW = 2**30  # elements of a row that 32-bit lanes can count, with room past its end


def costs(size: int, k: int) -> tuple[float, float]:
    """Of a row, in nanoseconds: with a pass and two folds for each of the k, and with one pass and a heap."""
    return k * (10 + size / 4), size / 4 + _NANOSECONDS_PER_LEVEL * k * (2 + math.log(size / k)) * math.log2(2 * k)


def top_k(plan: Plan, x: Operand, values: Operand, indices: Operand, largest: bool) -> None:
    """Along the last axis."""
    if not values.size:
        return
    size, k = x.shape[-1], values.shape[-1]
    kind = "float" if simd.is_float(x.dtype) else "uint" if x.dtype.startswith("u") else "int"
    by_passes, by_heap = costs(size, k)
    task = each_row(
        plan,
        kernels.top_k,
        x.size // size,
        min(by_passes, by_heap),
        x=contiguous(plan, x).rows(),
        chosen=indices if indices.is_contiguous() else plan.temporary(indices.shape, "int64"),
        values=Lines(replace(values, dtype=x.dtype).rows(), values.step(-1)),
        indices=Lines(indices.rows(), indices.step(-1)),
        size=size,
        k=k,
        flip=0 if largest else -1,
        compute=f"{kind}{64 if x.itemsize == 8 or size > _MOST_NARROW else 32}",
        heap=by_heap < by_passes,
    )
    plan.describe(task, "one pass keeps the best so far in a heap" if by_heap < by_passes else "a pass finds each")
