"""Run-time branches and loops inside a staged function.

Numba's own `if` and `for` serve elsewhere. These are for code that is generated in several variants, such as one tile
loop for each height, where typing every variant would take most of the compile time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numba.core import cgutils

from .staging import from_numba, to_numba
from .values import Value, as_value, builder


def branch(
    condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any] | None = None, *, likely: bool | None = True
) -> Any:
    """A run-time `if` inside a staged function. Both arms return alike: None, a value, or nested lists of them."""
    if isinstance(condition, bool):
        return then() if condition else otherwise() if otherwise else None
    arms = []
    with builder().if_else(condition.ir, likely=likely) as blocks:
        for block, arm in zip(blocks, (then, otherwise or (lambda: None)), strict=True):
            with block:
                arms.append((*to_numba(arm()), builder().block))
    merged = builder().phi(arms[0][1].type)
    for _, value, block in arms:
        merged.add_incoming(value, block)
    return from_numba(arms[0][0], merged)


def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    """`range` at run time, for a positive step. Python runs the body once, to emit it; see `Variable`."""
    bounds = [as_value(bound, "int64").ir for bound in (start, stop, step)]
    with cgutils.for_range_slice(builder(), *bounds) as (index, _):
        yield Value(index, "int64")


def fold(start: Any, stop: Any, step: int, body: Callable[..., Any], carried: Sequence[Value] = ()) -> list[Value]:
    """`for i in loop(start, stop, step): carried = body(i, *carried)`, for a loop whose body is an argument."""
    state = [Variable(value) for value in carried]
    for index in loop(start, stop, step):
        following = body(index, *(variable.value for variable in state)) or ()
        for variable, value in zip(state, following, strict=True):
            variable.value = value
    return [variable.value for variable in state]


class Variable:
    """A value, pointer or tile that changes from one turn of a `loop` to the next. It ends up in registers."""

    def __init__(self, value: Any) -> None:
        self._kind, first = to_numba(value)
        self._slot = cgutils.alloca_once(builder(), first.type)
        self.value = value

    @property
    def value(self) -> Any:
        return from_numba(self._kind, builder().load(self._slot))

    @value.setter
    def value(self, value: Any) -> None:
        builder().store(to_numba(value)[1], self._slot)
