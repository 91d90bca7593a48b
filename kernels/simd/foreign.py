"""What it takes for the vocabulary to work in a user's own `@njit` function, which all of Numba compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.typeconv.rules import default_type_manager
from numba.extending import lower_cast

from . import values
from .staging import Array, VectorType, from_numba
from .target import Target
from .values import ADDRESS, Pointer, Value, as_value, builder, emitting

FLOATS = ("float32", "float64")


def compile_for(tier: Target) -> None:
    """Give users' functions this tier's vectors. A variable that starts as a number may then become one."""
    values.default_target = tier
    for dtype in FLOATS:
        for number in (types.float32, types.float64, types.int64):
            default_type_manager.set_safe_convert(number, VectorType(dtype, tier.lanes(dtype)))


@lower_cast(types.Number, VectorType)
def _splat(context: Any, into: Any, number: Any, vector: VectorType, value: Any) -> Any:
    with emitting(into):
        return as_value(from_numba(number, value), vector.element, vector.lanes).ir


def elements(array: Array) -> tuple[Pointer, Value]:
    """Where a contiguous array's elements start, and their number."""
    start = builder().bitcast(array.fields.data, ADDRESS)
    return Pointer(start, array.kind.dtype.name), Value(array.fields.nitems, "int64")


def as_written(function: Callable[[Value], Value], x: Value) -> Value:
    """A function without branches, kept from `fastmath=True`, under which LLVM would cancel its rounding steps.

    Numba loosens each operation that has no flag yet, and each call on scalars.
    """
    block = builder().block
    first = len(block.instructions)
    result = function(x if x.lanes else as_value(x, x.dtype, 2))
    for emitted in block.instructions[first:]:
        if isinstance(emitted, ir.Instruction) and emitted.opname in ("fadd", "fsub", "fmul", "fdiv", "fcmp"):
            emitted.flags.append("afn")  # it allows nothing for these
    return result if x.lanes else result[0]
