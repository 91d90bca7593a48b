"""The code types of quantized arrays, and how they lie in memory: four-bit codes two to a byte, low nibble first."""

from __future__ import annotations

from typing import Any

import ml_dtypes

from .. import simd
from ..simd import ELEMENTS, Pointer, Value


def _limits(dtype: str) -> tuple[Any, Any]:
    if simd.is_float(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)
        return -largest, largest
    bounds = ml_dtypes.iinfo(dtype)
    return int(bounds.min), int(bounds.max)


# Each code type, with its lowest and its highest code.
LIMITS = {name: _limits(name) for name, element in ELEMENTS.items() if element.code}
FOUR_BIT = tuple(name for name in LIMITS if ELEMENTS[name].bits == 4)
# Each integer code type, with the type that holds one code to an element.
INTEGER_CODES = {name: name.replace("int4", "int8") for name in LIMITS if not simd.is_float(name)}
# The types whose products are exact, with their largest magnitudes.
SMALL_INTEGERS = {
    name: max(map(abs, _limits(name))) for name, element in ELEMENTS.items() if "int" in name and element.bits <= 16
}


def storage_type(code_type: str) -> str:
    return "uint8" if code_type in FOUR_BIT else code_type


def per_element(code_type: str) -> int:
    """How many codes share one element of their storage."""
    return 2 if code_type in FOUR_BIT else 1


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
    return _from_top_nibble(spread << simd.constant([28 - 4 * (i % 8) for i in range(lanes)], "uint32"), code_type)


def pick_codes(elements: Value, code_type: str, place: Value) -> Value:
    """The codes that stand at these places of the axis along which they share `elements`."""
    if code_type not in FOUR_BIT:
        return elements
    return _from_top_nibble(elements.to("uint32") << (28 - 4 * (place & 1).to("uint32")), code_type)


def _from_top_nibble(on_top: Value, code_type: str) -> Value:
    """The number that the top four bits of each uint32 stand for."""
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
