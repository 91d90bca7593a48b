"""Operations that each family of CPUs does in its own way. `generic.py` has what they mean, in portable form.

In a dot step, each 32-bit lane of the sums gains the products of the narrow elements that lie in that lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .targets import target
from .values import Scalar, Value


def broadcast(scalar: Scalar, dtype: str, lanes: int) -> Value:
    """`splat`, for a number that was just loaded and is one side of a dot step."""
    return target().native.broadcast(scalar, dtype, lanes)


def dot_floats(sums: Value, a: Value, b: Value) -> Value:
    """`fma`, as a tile's step."""
    return target().native.dot_floats(sums, a, b)


def dot_bfloat16(sums: Value, a: Value, b: Value) -> Value:
    """float32 sums of bfloat16 pairs."""
    return target().native.dot_bfloat16(sums, a, b)


def dot_words(sums: Value, a: Value, b: Value) -> Value:
    """int32 sums of int16 pairs."""
    return target().native.dot_words(sums, a, b)


def dot_bytes(sums: Value, unsigned: Value, signed: Value) -> Value:
    """int32 sums of four uint8 by four int8, exact for all values."""
    return target().native.dot_bytes(sums, unsigned, signed)


def dot_alike_bytes(sums: Value, a: Value, b: Value, dtype: str) -> Value:
    """The same for two sides of one type, int8 or uint8."""
    return target().native.dot_alike_bytes(sums, a, b, dtype)


def dot_byte_blocks(sums: Value, a: Value, b: Value, dtype: str) -> Value:
    """Each four int32 sums are a 2 x 2 block, by rows. Beside it, `a` has its rows and `b` its columns, of 8 bytes."""
    return target().native.dot_byte_blocks(sums, a, b, dtype)


def dot_small_bytes(sums: Value, unsigned: Value, signed: Value) -> Value:
    """int16 sums of two uint8 by two int8. The caller keeps them in range, as four-bit operands allow."""
    return target().native.dot_small_bytes(sums, unsigned, signed)


def pinned(value: Value) -> Value:
    """Hide a register's history from LLVM, which would reorder integer sums into trees that spill."""
    return target().native.pinned(value)


def byte_of(words: Value, place: Any) -> Value:
    """One unsigned byte of each 32-bit lane, as int32."""
    return target().native.byte_of(words, place)


def lookup(table: Sequence[float], dtype: str, index: Value) -> Value:
    """`table[index]` for a constant table of 16 entries. `index` is as wide as `dtype`, and if a byte, below 16.

    Of a wider index, only the low four bits count.
    """
    return target().native.lookup(table, dtype, index)


def truncated(value: Value) -> Value:
    """Float32 to int32, toward zero. NaN, and whatever is out of range, gives the least int32."""
    return target().native.truncated(value)


def saturated_bytes(value: Value, dtype: str) -> Value:
    """Int32 to int8 or uint8, stopping at the type's limits."""
    return target().native.saturated_bytes(value, dtype)


def fence() -> None:
    """Make streamed stores visible to other threads."""
    target().native.fence()


def pause() -> None:
    """One turn of a spin loop."""
    target().native.pause()


def swap_float_mode(mode: Any = None) -> Scalar:
    """Set the thread's floating-point control word, and return the old one.

    None is IEEE 754's default: round to nearest, keep subnormals, and trap nothing.
    """
    return target().native.swap_float_mode(mode)
