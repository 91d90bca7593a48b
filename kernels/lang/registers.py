"""Values that change in place, and that LLVM keeps in registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ..simd import Pointer
from ..simd.control import on_stack
from ..simd.targets import builder
from ..simd.values import ADDRESS, as_value
from .kinds import at_run_time, from_numba, to_numba, value_type
from .records import Constant, Record


class Registers(Record):
    """A small array of vectors, pointers, numbers or records; see `registers`."""

    slots: Pointer
    shape: Any
    kind: Constant[Any]  # Numba's type of an element

    def _slot(self, index: Any) -> Any:
        place = 0
        for size, i in zip(self.shape, index if isinstance(index, list | tuple) else [index], strict=True):
            place = place * size + i
        return builder().gep(self.slots.typed(value_type(self.kind)), [as_value(place, "int64").ir])

    def __getitem__(self, index: Any) -> Any:
        return from_numba(self.kind, builder().load(self._slot(index)))

    def __setitem__(self, index: Any, value: Any) -> None:
        kind, stored = to_numba(at_run_time(value))
        if kind != self.kind:
            raise TypeError(f"these registers hold a {self.kind}, not a {kind}")
        builder().store(stored, self._slot(index))


def registers(first: Any, *shape: int) -> Registers:
    """An array that starts as `first` throughout, and lasts until the routine that made it returns.

    It takes no memory if every index is a constant, or counts the turns of an `unroll`.
    """
    kind, value = to_numba(at_run_time(first))
    slots = builder().bitcast(on_stack(ir.ArrayType(value.type, math.prod(shape))), value.type.as_pointer())
    for i in range(math.prod(shape)):
        builder().store(value, builder().gep(slots, [as_value(i, "int64").ir]))
    return Registers(Pointer(builder().bitcast(slots, ADDRESS), "uint8"), shape, kind)


def registers_of(items: Sequence[Any]) -> Registers:
    """`registers` that start as these."""
    made = registers(items[0], len(items))
    for i, item in enumerate(items[1:], 1):
        made[i] = item
    return made
