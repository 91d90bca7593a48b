"""Reading single rows of a quantized array, at a cost that does not depend on how many others it has."""

from __future__ import annotations

from ...kernels import legacy
from ...kernels.lang import Bound
from ...kernels.quant.scattered_rows import ScatteredSpec, scattered_row
from ..program.plans import Plan
from .quantization import Quantized, is_turned, row_decoder


def row_reader(plan: Plan, q: Quantized, dtype: str) -> Bound:
    """The closure `decode(row, out)` of `row_decoder`, for any layout. Nothing is copied."""
    if not is_turned(q) and all(o.is_contiguous(-1) for o in q.ranked if o):
        return row_decoder(plan, q, dtype)
    code, shape, block, axis = q.layout
    block = tuple(max(min(sizes), 1) for sizes in zip(block, shape, strict=True))
    lookup = "one" if block[-1] == shape[-1] else "each" if block[-1] == 1 else "divide"
    types = tuple(o and o.dtype for o in q.ranked[1:])
    spec = ScatteredSpec(dtype, code, types, len(shape), axis, bool(q.group_index), lookup)
    return legacy.Bound(
        scattered_row(plan.target, spec),
        axes=[word for a, n in enumerate(shape) for word in (n, block[a], *(o and o.step(a) for o in q.ranked))],
        index=q.group_index,
        codes=q.codes,
        scale=q.scale,
        zero_point=q.zero_point,
        offset=q.offset,
    )
