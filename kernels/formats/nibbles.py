"""Formats of four-bit codes. The low halves of a lane's four bytes hold its first four elements, the high the rest."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np

from .. import simd
from ..simd import Value
from .format import Format, Scaling, scaled
from .words import ByteQuads, WordPairs

SHORT_RUN = 32  # elements whose four-bit products fit int16 sums; also the smallest common group
_LOW_HALVES = 0x0F0F0F0F


class Nibbles(Format):
    unit, steps, partner, interleaved, decoding_cost = 8, 2, "int8", True, 3
    meanings: ClassVar[tuple[int, ...]] = tuple(range(16))  # the byte code that each nibble stands for

    @property
    def bits(self) -> int:
        return 4

    @property
    def largest_code(self) -> int:
        return max(self.meanings)

    @property
    def middle(self) -> int:
        return (self.largest_code + 1) // 2

    def alignment(self, group: int) -> int:
        # Whole short runs let the integer tile unroll; they are worth up to a tenth of padding.
        return SHORT_RUN if group % SHORT_RUN == 0 or group >= 10 * SHORT_RUN else self.unit

    def widened(self, partner: str) -> Format:
        kind, code = (WordPairs, "int16") if partner == "int16" else (ByteQuads, "uint8")
        return dataclasses.replace(kind(**dataclasses.asdict(self)), code=code)

    def encode(self, elements: Value, raised: int) -> Value:
        stored = elements.to(self.code) if simd.is_float(self.code) else elements.to("int8") + raised
        words = stored.view("int32") & _LOW_HALVES
        return words[0::2] | (words[1::2] << 4)

    def elements(self, rows: np.ndarray) -> np.ndarray:
        lanes = rows.view(np.int32)
        halves = np.stack([lanes & _LOW_HALVES, (lanes >> 4) & _LOW_HALVES], -1)
        return halves.reshape(*lanes.shape[:-1], -1).view(np.uint8)

    def codes(self, row: Value, step: Any) -> Value:
        return (row >> 4 * step) & _LOW_HALVES

    def element(self, row: Value, k: Any) -> Value:
        return simd.byte_of(self.codes(row, k // 4), k % 4)

    def values(self, row: Value, k: Any, dtype: str, scaling: Scaling) -> Value:
        if not simd.target().float_lookup or dtype != "float32":
            return super().values(row, k, dtype, scaling)
        nibbles = simd.pinned(row >> (8 * (k % 4) + 4 * (k // 4)))
        return scaled(simd.lookup([code - self.zero for code in self.meanings], dtype, nibbles), scaling)


class Float4(Nibbles):
    """Twice a float4 value is a whole number. Raised by 12 it is an unsigned code, which integer steps can use too."""

    ZERO, FACTOR = 12, 0.5
    meanings = tuple(12 + sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12))

    def codes(self, row: Value, step: Any) -> Value:
        return simd.lookup(self.meanings, "uint8", super().codes(row, step).view("uint8")).view("int32")
