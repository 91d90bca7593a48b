"""A `Format` owns a packed weight's bytes: how they are written, where they lie, and how they become operands.

A pack is a series of panels of `columns` outputs. A row of a panel has one lane for each column, and a lane holds
`unit` consecutive elements along K. A quantized panel comes in segments, each led by a header of parameters.
With two levels of them, a segment has several `parts`, each with integers that multiply the header's scale and offset.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .. import simd
from ..lang import Record
from ..simd import Pointer, Value

PARAMETERS = ("scales", "zeros", "offsets", "sums")  # in a header's order


class Scaling(Record):
    """A header's parameters for each column of a panel; None for those that the format lacks."""

    scale: Value | None = None
    zero: Value | None = None
    offset: Value | None = None
    sum: Value | None = None


@dataclass(frozen=True)
class Format:
    """One element to a lane. Subclasses put several there, as dot steps want them."""

    code: str  # the stored element
    columns: int  # NR
    zero: int = 0  # the stored code of 0, where no `zeros` say otherwise
    factor: float = 1  # of every code
    # The type of each kind of parameter, if the headers have it. A weight is (code - zero) * scale + offset.
    scales: str = ""
    zeros: str = ""
    offsets: str = ""
    sums: str = ""  # of the segment's codes, for inputs that have a zero point
    multipliers: str = ""  # a part's; with offsets, the low half is for the scale and the high half for the offset
    parts: int = 1

    unit: ClassVar[int] = 1
    steps: ClassVar[int] = 1  # dot steps that a row feeds
    partner: ClassVar[str] = ""  # the integer type that a dot step multiplies the codes by, if there is one
    interleaved: ClassVar[bool] = False  # whether `words` gives each four elements in the order 0, 2, 1, 3
    decoding_cost: ClassVar[int] = 0  # of a vector of floats, in FMAs

    def __str__(self) -> str:
        extras = [
            f"{name} {getattr(self, name)}" for name in ("zero", *PARAMETERS, "multipliers") if getattr(self, name)
        ]
        return ", ".join([f"{self.code} {self.unit}x{self.columns}", *extras])

    @property
    def bits(self) -> int:
        """Of a stored element."""
        return 8 * simd.itemsize(self.code)

    @property
    def largest_code(self) -> int:
        """In magnitude, as an integer step sees it."""
        return 2 ** (self.bits - 1) if self.code.startswith("int") else 2**self.bits - 1

    @property
    def middle(self) -> int:
        """A code that short sums may count from, to last twice as long; 0 if they do not."""
        return 0

    @property
    def lane(self) -> str:
        """The integer type as wide as a lane."""
        return f"int{self.unit * self.bits}"

    @property
    def row_bytes(self) -> int:
        return self.columns * self.unit * self.bits // 8

    @property
    def header_bytes(self) -> int:
        each_part = self.columns * simd.itemsize(self.multipliers) if self.multipliers else 0
        return self.parameter_offset("multipliers") + self.parts * each_part

    def parameter_offset(self, name: str) -> int:
        before = PARAMETERS[: (*PARAMETERS, "multipliers").index(name)]
        return self.columns * sum(simd.itemsize(getattr(self, p)) for p in before if getattr(self, p))

    def parameter(self, header: Pointer, name: str) -> Pointer:
        return (header + self.parameter_offset(name)).view(getattr(self, name))

    def bytes_for(self, depth: Any, segment: Any) -> Any:
        """Of a panel's first `depth` elements, which are whole rows, with the headers that lead them."""
        headers = simd.ceil_div(depth, segment) * self.header_bytes if self.header_bytes else 0
        return headers + depth // self.unit * self.row_bytes

    def alignment(self, group: int) -> int:
        """What a group of this many elements along K is padded to a multiple of."""
        return self.unit

    def widened(self, partner: str) -> Format:
        """The format that feeds the integer step on this type with little or no decoding."""
        return self

    def scaling(self, header: Pointer, dtype: str, part: Any = 0) -> Scaling:
        def read(name: str) -> Any:
            return simd.load_as(dtype, self.parameter(header, name), self.columns) if getattr(self, name) else None

        scale, zero, offset, total = map(read, PARAMETERS)
        if self.multipliers:
            own = simd.load_as("int32", self.parameter(header, "multipliers") + part * self.columns, self.columns)
            if self.offsets:
                half = 4 * simd.itemsize(self.multipliers)
                offset, own = offset * (own >> half).to(dtype), own & (2**half - 1)
            scale = scale * own.to(dtype)
        if self.factor != 1:
            scale = simd.splat(self.factor, dtype, self.columns) if scale is None else scale * self.factor
        return Scaling(scale, zero, offset, total)

    def encode(self, elements: Value, raised: int) -> Value:
        """Lanes from their elements, lane after lane. Integers are `raised` to fit the stored type."""
        stored = elements if simd.is_float(self.code) else elements.to("int32" if self.bits > 8 else "int8") + raised
        return stored.to(self.code).view(self.lane)

    def elements(self, rows: np.ndarray) -> np.ndarray:
        """NumPy's inverse of `encode`, from a last axis of a row's bytes: the elements' bits, each in whole bytes."""
        return rows.view(f"u{simd.itemsize(self.code)}")

    def load(self, row: Pointer) -> Value:
        """A row, as `codes` and `values` take it."""
        return simd.load(row.view(self.code if self.unit == 1 else self.lane), self.columns)

    def codes(self, row: Value, step: Any) -> Value:
        """One of a row's operands for a dot step, 32 bits to a column."""
        return row

    def words(self, row: Value, step: Any) -> Value:
        """The same for the int16 step, which takes two elements at a time."""
        if not self.interleaved:
            return row
        return (self.codes(row, step // 2) >> 8 * (step % 2)) & 0x00FF00FF

    def element(self, row: Value, k: Any) -> Value:
        """The stored number at one of a row's places along K, in each column."""
        return row

    def values(self, row: Value, k: Any, dtype: str, scaling: Scaling) -> Value:
        """The weights at one of a row's places along K, as floats."""
        element = self.element(row, k)
        # Without the pin, LLVM decodes the whole row first, and spills it.
        value = (simd.pinned(element) if self.unit > 1 else element).to(dtype)
        if scaling.scale is not None and scaling.zero is None and self.zero.bit_count() == 1:
            # A step fewer, and exact by a power of 2.
            value = simd.fma(value, scaling.scale, scaling.scale * -self.zero)
            return scaled(value, Scaling(offset=scaling.offset))
        return scaled(value - self.zero if self.zero else value, scaling)


def scaled(value: Value, scaling: Scaling) -> Value:
    value = value if scaling.zero is None else value - scaling.zero
    value = value if scaling.scale is None else value * scaling.scale
    return value if scaling.offset is None else value + scaling.offset
