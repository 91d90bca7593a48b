"""The code types of quantized arrays, and how they lie in memory.

Codes of four to six bits follow one another with no gap, from the low bits of a row's first byte up.
"""

from __future__ import annotations

from typing import Any

import ml_dtypes

from .. import simd
from ..formats import KINDS
from ..simd import ELEMENTS, Pointer, Value, ceil_div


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
# The code types that NumPy has no name for, with their widths.
ODD_WIDTHS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (5, 6)}
# Those and GGUF's kinds, each with the type of its codes as users see them.
NARROW_CODES = {name: f"{name[:-1]}8" for name in ODD_WIDTHS} | {name: kind.dtype for name, kind in KINDS.items()}


def limits(code_type: str) -> tuple[Any, Any]:
    """The lowest and the highest code."""
    if code_type not in ODD_WIDTHS:
        return LIMITS[code_type]
    lowest, highest = (limit >> 8 - ODD_WIDTHS[code_type] for limit in LIMITS[NARROW_CODES[code_type]])
    return lowest, highest


def storage_type(code_type: str) -> str:
    return "uint8" if code_type in FOUR_BIT or code_type in NARROW_CODES else code_type


def per_element(code_type: str) -> int:
    """The fewest codes that fill whole elements of their storage."""
    if code_type in KINDS:
        return KINDS[code_type].size
    return 8 if code_type in ODD_WIDTHS else 2 if code_type in FOUR_BIT else 1


def stored_length(code_type: str, count: int) -> int:
    """The elements of storage for a row of this many codes."""
    if code_type in ODD_WIDTHS:
        return ceil_div(count * ODD_WIDTHS[code_type], 8)
    return ceil_div(count, per_element(code_type)) * (KINDS[code_type].nbytes if code_type in KINDS else 1)


def _load_odd(row: Pointer, code_type: str, lanes: int, count: Any) -> Value:
    """Each lane takes the two bytes that its code lies in, and shifts out the rest."""
    bits = ODD_WIDTHS[code_type]
    octets = simd.load(row, lanes * bits // 8, None if count is None else (count * bits + 7) >> 3)
    pairs = octets[[min(i * bits // 8 + n, octets.lanes - 1) for i in range(lanes) for n in (0, 1)]].view("uint16")
    on_top = pairs.to("uint32") << simd.constant([32 - bits - i * bits % 8 for i in range(lanes)], "uint32")
    return on_top.view("int32") >> 32 - bits if code_type.startswith("int") else (on_top >> 32 - bits).view("int32")


def _store_odd(row: Pointer, bits: int, codes: Value, count: Any) -> None:
    """Neighbours close up: in pairs, in fours, and then in eights, which fill whole bytes."""
    joined = codes & (2**bits - 1)
    for half in (8, 16, 32):
        both = joined.view(f"uint{2 * half}")
        joined = (both & (2**half - 1)) | (both >> half << bits * half // 8)
    octets = joined.view("uint8")[[8 * word + byte for word in range(codes.lanes // 8) for byte in range(bits)]]
    if count is None:
        simd.store(row, octets)
    else:  # a partial store takes a power of two of lanes
        padded = octets[[min(i, octets.lanes - 1) for i in range(codes.lanes)]]
        simd.store(row, padded, (simd.at_most(count, codes.lanes) * bits + 7) >> 3)


def load_codes(row: Pointer, code_type: str, column: Any, lanes: int, count: Any = None) -> Value:
    """Codes as numbers, in any type that holds them. Those under a byte come in eights, from the start of a byte."""
    if code_type in ODD_WIDTHS:
        return _load_odd(row + (column >> 3) * ODD_WIDTHS[code_type], code_type, lanes, count)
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
    """Store numbers that lie within the type's limits. Those under a byte start on one."""
    if code_type not in FOUR_BIT and code_type not in ODD_WIDTHS:
        simd.store(row + column, codes, count)
        return
    codes = codes.to(code_type if simd.is_float(code_type) else "int8").view("uint8")
    if count is not None:
        codes = simd.where(simd.first_lanes(count, codes.lanes), codes, 0)
    if code_type in ODD_WIDTHS:
        _store_odd(row + (column >> 3) * ODD_WIDTHS[code_type], ODD_WIDTHS[code_type], codes, count)
        return
    pairs = codes.view("uint16")
    simd.store(row + (column >> 1), (pairs & 15) | ((pairs >> 4) & 0xF0), None if count is None else (count + 1) >> 1)
