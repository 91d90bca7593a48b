"""The code types of quantized arrays, and how they lie in memory: four-bit codes two to a byte, low nibble first."""

from __future__ import annotations

from typing import Any

from . import simd
from .simd import Pointer, Value

# The lowest and the highest code.
LIMITS: dict[str, tuple[int, int]] = {
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-32768, 32767),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
    "float4_e2m1fn": (-6, 6),
}
FOUR_BIT = ("int4", "uint4", "float4_e2m1fn")


def storage_type(code_type: str) -> str:
    return "uint8" if code_type in FOUR_BIT else code_type


def load_codes(row: Pointer, code_type: str, column: Any, lanes: int, count: Any = None) -> Value:
    """Codes as numbers, in any type that holds them. Four-bit ones come in eights, from an even column."""
    if code_type not in FOUR_BIT:
        return simd.load(row + column, lanes, count)
    row += column >> 1
    if count is None:
        words = [row.view("uint32")[i] for i in range(lanes // 8)]
    else:
        loaded = simd.load(row, lanes // 2, (count + 1) >> 1).view("uint32")
        words = [loaded[i] for i in range(lanes // 8)]
    spread = simd.join([simd.splat(word, "uint32", 8) for word in words])
    on_top = spread << simd.constant([28 - 4 * (i % 8) for i in range(lanes)], "uint32")
    nibbles = on_top.view("int32") >> 28 if code_type == "int4" else (on_top >> 28).view("int32")
    return simd.decode_minifloat(nibbles, code_type) if simd.is_float(code_type) else nibbles


def store_codes(row: Pointer, code_type: str, column: Any, codes: Value, count: Any = None) -> None:
    """Store numbers that lie within the type's limits. Four-bit ones start at an even column."""
    if code_type not in FOUR_BIT:
        simd.store(row + column, codes, count)
        return
    codes = codes.to(code_type if simd.is_float(code_type) else "int8").view("uint8")
    if count is not None:
        codes, count = simd.where(simd.first_lanes(count, codes.lanes), codes, 0), (count + 1) >> 1
    pairs = codes.view("uint16")
    simd.store(row + (column >> 1), (pairs & 15) | ((pairs >> 4) & 0xF0), count)
