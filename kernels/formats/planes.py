"""Formats of codes of two to six bits, cut into planes of four, two and one bits that shifts and masks can part.

A row has sixteen elements of each column, which feed four dot steps, and its planes lie one after another. Byte j of
a plane's 32-bit lane has the bits of element j of each step, lowest step first; so four bits take two lanes. One bit
fills only the low halves of the bytes, and there the second half of the columns takes the high halves.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import simd
from ..simd import Pointer, Value
from .format import Format
from .nibbles import SHORT_RUN
from .words import ByteQuads, WordPairs

TABLE_ZERO = 128  # a table's entries are raised by it, since dot steps take unsigned codes
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class Planes(Format):
    width: int = 4  # of a code
    table: tuple[int, ...] = ()  # the number that each four-bit code stands for

    unit, steps, partner, interleaved = 16, 4, "int8", True

    def __str__(self) -> str:
        return f"{self.width}-bit {'table of ' if self.table else ''}{super().__str__()}"

    @property
    def bits(self) -> int:
        return self.width

    @property
    def decoding_cost(self) -> int:  # type: ignore[override]
        return 2 + self.width.bit_count()

    @property
    def largest_code(self) -> int:
        return max(self.table) + TABLE_ZERO if self.table else 2**self.width - 1

    @property
    def middle(self) -> int:
        return (self.largest_code + 1) // 2

    def _planes(self) -> Iterator[tuple[int, int, int]]:
        """Each one's width, its lowest bit's place in a code, and its start in a row."""
        place = 0
        for width in (4, 2, 1):
            if self.width & width:
                yield width, place, place * self.columns * self.unit // 8
                place += width

    def alignment(self, group: int) -> int:
        return SHORT_RUN if group % SHORT_RUN == 0 else self.unit

    def widened(self, partner: str) -> Format:
        kind, code = (WordPairs, "int16") if partner == "int16" else (ByteQuads, "uint8")
        wide = kind(code, self.columns, self.zero, 1, self.scales, self.zeros, self.offsets)
        if not self.multipliers:
            return wide
        return dataclasses.replace(wide, scales="float32", offsets=self.offsets and "float32")

    def store(self, row: Pointer, elements: Value) -> None:
        """Write a row from its codes, a byte each, column after column."""
        steps = [elements.view("uint32")[step :: self.steps] for step in range(self.steps)]
        for width, place, start in self._planes():
            bits = [(step >> place) & (2**width - 1) * _EACH_BYTE for step in steps]
            each = min(8 // width, self.steps)
            for first in range(0, self.steps, each):
                lanes = functools.reduce(operator.or_, (bits[first + n] << n * width for n in range(each)))
                if width == 1:
                    low, high = simd.split(lanes, self.columns // 2)
                    lanes = low | (high << 4)
                simd.store((row + start).view("uint32") + first // each * self.columns, lanes)

    def elements(self, rows: np.ndarray) -> np.ndarray:
        lead = rows.shape[:-1]
        codes = np.zeros((*lead, self.columns, self.steps, 4), np.uint8)
        for width, place, start in self._planes():
            plane = rows[..., start : start + 2 * width * self.columns]
            plane = np.concatenate([plane, plane >> 4], -1) if width == 1 else plane
            lanes = plane.reshape(*lead, -1, self.columns, 4)
            for step in range(self.steps):
                lane, shift = divmod(step * width, 8)
                codes[..., step, :] |= (lanes[..., lane, :, :] >> shift & 2**width - 1) << place
        return codes.reshape(*lead, -1)

    def load(self, row: Pointer) -> Any:
        """Its vectors of lanes, plane after plane."""
        found = []
        for width, _, start in self._planes():
            first = (row + start).view("uint32")
            if width == 1:
                shared = simd.load(first, self.columns // 2)
                found.append(simd.join([shared, shared >> 4]))
            else:
                found += [simd.load(first + n * self.columns, self.columns) for n in range(width // 2)]
        return found

    def codes(self, row: Any, step: Any) -> Value:
        vectors, parts = iter(row), []
        for width, place, _ in self._planes():
            lanes = simd.where(step < 2, next(vectors), next(vectors)) if width == 4 else next(vectors)
            parts.append((lanes >> step * width % 8 << place) & ((2**width - 1) * _EACH_BYTE << place))
        codes = functools.reduce(operator.or_, parts)
        if self.table:
            codes = simd.lookup([entry + TABLE_ZERO for entry in self.table], "uint8", codes.view("uint8"))
        return codes.view("int32")

    def element(self, row: Any, k: Any) -> Value:
        return simd.byte_of(self.codes(row, k // 4), k % 4)
