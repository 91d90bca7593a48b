"""Reading single rows of a quantized array, at a cost that does not depend on how many others it has."""

from __future__ import annotations

from typing import Any

from ...kernels.lang import Bound
from ...kernels.quant.codes import NARROW_CODES
from ...kernels.quant.scattered_rows import Scattered, Strided, scattered_row
from ..program.plans import Plan
from .quantization import Quantized, is_turned, row_decoder


def row_reader(plan: Plan, q: Quantized, dtype: str) -> Bound:
    """The closure `decode(row, out)` of `row_decoder`, for any layout. Only transposed narrow codes are copied."""
    if q.layout.code in NARROW_CODES or (not is_turned(q) and all(o.is_contiguous(-1) for o in q.ranked if o)):
        return row_decoder(plan, q, dtype)
    code, shape, block, axis = q.layout
    block = tuple(max(min(sizes), 1) for sizes in zip(block, shape, strict=True))
    lookup = "one" if block[-1] == shape[-1] else "each" if block[-1] == 1 else "divide"
    codes, *parameters = (o and Strided(o, tuple(map(o.step, range(o.ndim)))) for o in q.ranked)
    index: Any = q.group_index
    source = Scattered(codes, tuple(parameters), index, shape, block, code, axis, lookup)
    return scattered_row.bind(source=source, floats=dtype)
