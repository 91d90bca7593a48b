"""Rounding floats to int16, for `precision="int16"`.

A block's scale brings its largest magnitude to 32767, or lower if its norm would then pass a limit. By Cauchy-Schwarz,
no sum of products exceeds the product of two norms, so with the right limits none leaves int32.
"""

from __future__ import annotations

import math
from typing import Any

from .. import simd
from ..formats import Format
from ..lang import Bytes, Record, kernel, routine, spans
from ..quant.symmetric import larger_magnitudes, largest_magnitude
from ..simd import Pointer, Value
from .signatures import Fetch, Part

LONGEST_BLOCK = 768
_SMALLEST_NORMAL = 2.0**-126
_ROUNDING = math.sqrt(LONGEST_BLOCK) / 2 + 1  # the most that it adds to a norm, and room for float32's own error
EQUAL_NORM = math.sqrt(2**31 - 1)  # for two rounded sides


def norm_limit(other_norm: float) -> float:
    """For a side that is multiplied by codes of at most this norm."""
    return (2**31 - 1) / other_norm - _ROUNDING


class Rounding(Record):
    """Of one block, or of one in each lane. Two factors keep each step within float32's range."""

    unit: Value  # brings the largest magnitude to 1
    gain: Value
    scale: Value  # NaN if any value is not finite

    def codes(self, x: Value) -> Value:
        return simd.truncated(simd.rint(x * self.unit * self.gain))


def _unit(largest: Value) -> Value:
    return 1 / simd.at_least(largest, _SMALLEST_NORMAL)


def _rounding(largest: Value, squares: Value, limit: Any) -> Rounding:
    """`squares` is the sum of those of the values times their `_unit`."""
    gain = simd.at_most(simd.convert(limit, "float32") / simd.sqrt(squares), 32767)
    scale = simd.where(largest == 0, 0, simd.at_least(largest, _SMALLEST_NORMAL) / gain)
    return Rounding(_unit(largest), gain, scale + (largest - largest))


@routine
def row_rounding(source: Pointer, count: int, limit: float) -> Rounding:
    lanes = 4 * simd.lanes()  # four sums in flight cover the latency of an FMA
    top, squares = simd.zeros("int32", lanes), simd.zeros("float32", lanes)
    for k in range(0, count, lanes):
        top = larger_magnitudes(top, source + k, count - k)
    largest = largest_magnitude(top)
    unit = _unit(largest)
    for k in range(0, count, lanes):
        x = simd.load_as("float32", source + k, lanes, count - k) * unit
        squares = simd.fma(x, x, squares)
    return _rounding(largest, simd.total(squares), limit)


def _pairs(rounding: Rounding, rows: Pointer, columns: int) -> Value:
    even, odd = (rounding.codes(simd.load(rows + i * columns, columns)) for i in range(2))
    return (even & 0xFFFF) | (odd << 16)


@kernel(Fetch)
def round_panels(
    matrix: Bytes, part: Part, panels: Bytes, stride: int, spare: Bytes, /, floats: Fetch, segment: int, *, form: Format
) -> None:
    """`floats` packs each segment of each panel as float32, where a vector runs over the columns."""
    nr, rows = form.columns, spare.view("float32")
    for jc in spans(part.column, part.column + part.columns, nr):
        out = panels + jc.index * stride
        for k in spans(part.k, part.k + part.depth, segment):
            floats(matrix, Part(part.tap, k.start, k.size, jc.start, jc.size), spare, 0, spare)
            top, squares = simd.zeros("int32", nr), simd.zeros("float32", nr)
            for i in range(k.size):
                top = larger_magnitudes(top, rows + i * nr, nr)
            unit = _unit(top.view("float32"))
            for i in range(k.size):
                x = simd.load(rows + i * nr, nr) * unit
                squares = simd.fma(x, x, squares)
            rounding = _rounding(top.view("float32"), squares, norm_limit(EQUAL_NORM))
            simd.store(out.view("float32"), rounding.scale)
            out += form.header_bytes
            for i in range(0, k.size, 2):
                simd.store(out.view("int32"), _pairs(rounding, rows + i * nr, nr))
                out += form.row_bytes
