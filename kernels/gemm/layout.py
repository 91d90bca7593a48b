"""The layout of a packed weight, and how its rows turn into operands for a dot step.

A pack is a series of panels of `columns` output columns. A row of a panel has one lane for each column, and a lane
holds `unit` consecutive elements along K. Quantized panels come in segments, each led by its columns' parameters.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .. import simd
from ..simd import Pointer, Value

NIBBLES = ("uint4", "float4_e2m1fn")
# Twice a float4 value is a whole number. Raised by 12 it is an unsigned code, which integer steps can use too.
FLOAT4_ZERO = 12
_FLOAT4_CODES = [FLOAT4_ZERO + sign * twice for sign in (1, -1) for twice in (0, 1, 2, 3, 4, 6, 8, 12)]


class Layout(NamedTuple):
    code: str  # the stored element
    unit: int
    columns: int
    zero: int = 0  # the stored code of 0, where no `zeros` say otherwise
    # The type of each kind of parameter, if the segments have it. A weight is (code - zero) * scale + offset.
    scales: str = ""
    zeros: str = ""
    offsets: str = ""
    sums: str = ""  # of the segment's codes, for inputs that have a zero point

    def __repr__(self) -> str:
        extras = [f"{name} {getattr(self, name)}" for name in ("zero", *PARAMETERS) if getattr(self, name)]
        return ", ".join([f"{self.code} {self.unit}x{self.columns}", *extras])

    @property
    def lane(self) -> str:
        """The integer type as wide as a lane."""
        return f"int{self.unit * (4 if self.code in NIBBLES else 8 * simd.itemsize(self.code))}"

    @property
    def row_bytes(self) -> int:
        return self.columns * simd.itemsize(self.lane)

    @property
    def largest_code(self) -> int:
        return {"uint4": 15, "float4_e2m1fn": 2 * FLOAT4_ZERO, "int8": 128, "uint8": 255}[self.code]

    def parameter_offset(self, name: str | None = None) -> int:
        """Bytes from a segment's start to this parameter, or by default to its rows."""
        before = PARAMETERS[: PARAMETERS.index(name)] if name else PARAMETERS
        return self.columns * sum(simd.itemsize(getattr(self, p)) for p in before if getattr(self, p))

    def parameters(self, segment: Pointer, dtype: str) -> list[Value | None]:
        """Each column's scale, zero, offset and sum; None for those that the layout lacks."""

        def read(name: str) -> Value:
            start = (segment + self.parameter_offset(name)).view(getattr(self, name))
            return simd.load_as(dtype, start, self.columns)

        scale, *others = (read(name) if getattr(self, name) else None for name in PARAMETERS)
        if self.zero == FLOAT4_ZERO:
            scale = simd.splat(0.5, dtype, self.columns) if scale is None else scale * 0.5
        return [scale, *others]

    def encode(self, elements: Value, raised: int) -> Value:
        """Lanes from their elements, lane after lane. Integers are `raised` to fit the stored type."""
        if simd.is_float(self.code):
            stored = elements.to(self.code)
        else:
            stored = (elements.to("int32" if simd.itemsize(self.code) > 1 else "int8") + raised).to(
                "uint8" if self.code == "uint4" else self.code
            )
        if self.code in NIBBLES:  # the low halves of a lane's bytes hold its first four elements
            words = stored.view("int32") & 0x0F0F0F0F
            return words[0::2] | (words[1::2] << 4)
        return stored.view(self.lane)

    def codes(self, row: Pointer) -> Iterator[Value]:
        """The row as operands of integer or bfloat16 dot steps, 32 bits to a column, in the order of K."""
        if self.lane == "int16":
            yield simd.load_as("int16", row.view(self.code), 2 * self.columns).view("int32")
            return
        words = simd.load(row.view("int32"), self.columns)
        if self.code not in NIBBLES:
            yield words
            return
        for shift in (0, 4):
            nibbles = (words >> shift) & 0x0F0F0F0F
            if self.code == "float4_e2m1fn":
                nibbles = simd.lookup(_FLOAT4_CODES, "uint8", nibbles.view("uint8")).view("int32")
            yield nibbles

    def values(self, row: Pointer, dtype: str, parameters: list[Value | None]) -> Iterator[Value]:
        """The row's weights as floats, one vector of all columns for each of its `unit` places along K."""
        scale, zero, offset, _ = parameters
        looked_up = self.code in NIBBLES and simd.current_target().float_lookup and dtype == "float32"
        for value in self._looked_up(row) if looked_up else self._stored_values(row, dtype):
            if looked_up:
                value = value if zero is None else value - zero
                value = value if scale is None else value * scale
            elif scale is not None and zero is None and self.zero in (8, 128):
                value = simd.fma(value, scale, scale * -self.zero)  # one step fewer; by a power of two it is exact
            else:
                value = value - zero if zero is not None else value - self.zero if self.zero else value
                value = value if scale is None else value * scale
            yield value if offset is None else value + offset

    def _looked_up(self, row: Pointer) -> Iterator[Value]:
        """Four-bit codes less the layout's zero, for a shift and a permutation each."""
        table = [code - self.zero for code in (range(16) if self.code == "uint4" else _FLOAT4_CODES)]
        words = simd.load(row.view("int32"), self.columns)
        for shift in (0, 8, 16, 24, 4, 12, 20, 28):
            yield simd.lookup(table, "float32", simd.pinned(words >> shift))

    def _stored_values(self, row: Pointer, dtype: str) -> Iterator[Value]:
        if self.unit == 1:
            yield simd.load_as(dtype, row.view(self.code), self.columns)
            return
        parts: tuple[Value, ...]
        for words in self.codes(row):
            if self.code == "bfloat16":
                parts = simd.halves(words)
            elif self.lane == "int16":
                parts = ((words << 16) >> 16, words >> 16)
            elif self.code == "int8":
                parts = tuple((words << (24 - 8 * place)) >> 24 for place in range(4))
            else:
                parts = tuple(simd.byte_of(words, place) for place in range(4))
            for part in parts:
                yield simd.pinned(part).to(dtype)  # or LLVM decodes the whole row first, and spills it


PARAMETERS = ("scales", "zeros", "offsets", "sums")
