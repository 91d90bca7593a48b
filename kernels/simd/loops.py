"""A run-time loop inside a staged function, for loops that take their body as an argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .values import Value, as_value, builder


def loop(start: Any, stop: Any, step: int, body: Callable[..., Any], carried: Sequence[Value] = ()) -> list[Value]:
    """`for i in range(start, stop, step): carried = body(i, *carried)`, for a positive step."""
    into = builder()
    first, stop = [as_value(start, "int64"), *carried], as_value(stop, "int64")
    before = into.block
    test, inside, after = (into.append_basic_block(name) for name in ("loop.test", "loop.body", "loop.end"))
    into.branch(test)
    into.position_at_end(test)
    index, *now = state = [value.like(into.phi(value.ir.type)) for value in first]
    into.cbranch((index < stop).ir, inside, after)
    into.position_at_end(inside)
    following = body(index, *now) or ()
    for value, initial, updated in zip(state, first, [index + step, *following], strict=True):
        value.ir.add_incoming(initial.ir, before)
        value.ir.add_incoming(updated.ir, into.block)
    into.branch(test)
    into.position_at_end(after)
    return now
