"""The scale that `quantize_input` gives a stretch of floats."""

from __future__ import annotations

from .. import simd
from ..simd import Pointer, Value

_SMALLEST_NORMAL = 2.0**-126


def larger_magnitudes(top: Value, source: Pointer, count: int) -> Value:
    """The bits of the largest magnitude so far in each lane. As integers, NaN and infinity order above every number."""
    return simd.at_least(top, simd.bits(abs(simd.load_as("float32", source, top.lanes, count))))


def largest_magnitude(top: Value) -> Value:
    return simd.largest(top).view("float32")


def int8_scale(top: Value) -> Value:
    """1 for zeros, and NaN for values that are not all finite."""
    largest = largest_magnitude(top)
    return simd.where(largest == 0, 1, simd.at_least(largest / 127, _SMALLEST_NORMAL)) + (largest - largest)
