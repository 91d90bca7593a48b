"""Values and their weights as int16, for `precision="int16"`. Queries and keys round as the sides of any product do.

A scale for each column of the values would let a masked key cost the others their bits. So each key has a scale, which
joins its weight. A row's weights then get codes whose sum is bounded, and so no sum of products leaves int32.
"""

from __future__ import annotations

from typing import Any

from .. import simd
from ..formats import Format
from ..gemm.signatures import Fetch, Part
from ..lang import Bytes, kernel, routine
from ..quant.symmetric import larger_magnitudes, largest_magnitude
from ..simd import Pointer, Value
from .signatures import MAX_STRIP, Patch, RoundWeights
from .states import VECTORS

LONGEST_BLOCK = 256  # keys
_LARGEST_VALUE = 8191  # as a code; evenly spread weights then lose about as much as the values
_TOTAL_WEIGHT = (2**31 - 1) // _LARGEST_VALUE - LONGEST_BLOCK  # rounding adds less than 1 to each
_SMALLEST_NORMAL = 2.0**-126


def _scale(step: Value) -> Value:
    """One that has an inverse; NaN unless it is finite."""
    return simd.at_least(step, _SMALLEST_NORMAL) + (step - step)


def _codes(x: Value, inverse: Any) -> Value:
    return simd.truncated(simd.rint(x * inverse))


@routine
def _key_scale(value: Pointer, dim: int) -> Value:
    top = simd.zeros("int32", VECTORS * simd.lanes())
    for j in range(0, dim, VECTORS * simd.lanes()):
        top = larger_magnitudes(top, value + j, dim - j)
    return _scale(largest_magnitude(top) * (1 / _LARGEST_VALUE))


@kernel(Fetch)
def round_values(
    matrix: Bytes, part: Part, panels: Bytes, stride: int, spare: Bytes, /, spacing: int, *, source: str, form: Format
) -> None:
    """Packs a whole block, and leaves each key's scale in `spare`."""
    values, scales, nr = matrix.view(source), spare.view("float32"), form.columns
    for key in range(part.depth):
        scales[key] = _key_scale(values + key * spacing, part.columns)
    for key in range(0, part.depth, 2):
        other = min(key + 1, part.depth - 1)  # a key past the last has the weight 0
        first, second, row = 1 / scales[key], 1 / scales[other], panels + key // 2 * form.row_bytes
        for j in range(0, part.columns, nr):
            even = _codes(simd.load_as("float32", values + key * spacing + j, nr, part.columns - j), first)
            odd = _codes(simd.load_as("float32", values + other * spacing + j, nr, part.columns - j), second)
            simd.store(row.view("int32"), (even & 0xFFFF) | (odd << 16))
            row += stride


@kernel(RoundWeights)
def round_weights(patch: Patch, scales: Bytes, /) -> None:
    lanes, steps = VECTORS * simd.lanes(), simd.local("float32", MAX_STRIP)
    for i in range(patch.rows.size):  # all scales first, so that no code waits for a reduction
        row = patch.weights.view("float32") + i * patch.stride
        top, total = simd.zeros("float32", lanes), simd.zeros("float32", lanes)
        for j in range(0, patch.keys.size, lanes):
            weight = simd.load(row + j, lanes)
            scaled = simd.where(weight == 0, 0, weight * simd.load(scales.view("float32") + j, lanes))
            simd.store(row + j, scaled)
            top, total = max(top, scaled), total + scaled
        share = simd.total(total) * (1 / _TOTAL_WEIGHT)
        steps[i] = _scale(simd.at_least(simd.largest(top) * (1 / 32767), share)) + (share - share)
    for i in range(patch.rows.size):
        row, inverse = patch.weights.view("float32") + i * patch.stride, 1 / steps[i]
        for j in range(0, patch.keys.size, lanes):
            simd.store((row + 1).view("int16") + j, _codes(simd.load(row + j, lanes), inverse))
        row[0] = steps[i]
