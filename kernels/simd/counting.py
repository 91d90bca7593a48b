"""Loops over `range` in kernels, which only count upward. Numba's own divide to find their length first,
which costs a short loop more than its body.
"""

from __future__ import annotations

from typing import Any

from numba.core import cgutils, types
from numba.core.imputils import RefType, iternext_impl


def _start(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span = context.make_helper(builder, types.range_state64_type, arguments[0])
    counter = context.make_helper(builder, types.range_iter64_type)
    counter.iter, counter.stop, counter.step = cgutils.alloca_once_value(builder, span.start), span.stop, span.step
    return counter._getvalue()


@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    place, stop, step = (builder.extract_value(arguments[0], field) for field in range(3))
    value = builder.load(place)
    result.set_valid(builder.icmp_signed("<", value, stop))
    result.yield_(value)
    builder.store(builder.add(value, step, flags=["nsw"]), place)


LOWERINGS = {("getiter", (types.range_state64_type,)): _start, ("iternext", (types.range_iter64_type,)): _advance}
