"""Formats of 8- and 16-bit elements, as many to a lane as a dot step takes."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..simd import Pointer, Value
from .format import Format


class Bfloat16Pairs(Format):
    unit = 2

    def element(self, row: Value, k: Any) -> Value:
        return simd.where(k == 0, *simd.halves(row))


class WordPairs(Format):
    unit, partner = 2, "int16"

    def element(self, row: Value, k: Any) -> Value:
        return (row << (16 - 16 * k)) >> 16


class WholeWordPairs(WordPairs):
    """A quantized weight's own int16 codes. No scale has bounded their norm, so only short sums of them fit int32."""


class BytePairs(WordPairs):
    """For CPUs with no dot step on bytes: a pair is widened to int16 as it is loaded."""

    def load(self, row: Pointer) -> Value:
        return simd.load_as("int16", row.view(self.code), 2 * self.columns).view("int32")


class ByteQuads(Format):
    unit, partner, interleaved, decoding_cost = 4, "int8", True, 3

    def element(self, row: Value, k: Any) -> Value:
        return (row << (24 - 8 * k)) >> 24 if self.code == "int8" else simd.byte_of(row, k)


class ByteOctets(Format):
    """What blocks are decoded to for the step on two rows and two columns. No pack is stored so."""

    unit = 8
