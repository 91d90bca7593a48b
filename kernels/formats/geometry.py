"""The shape of a whole pack."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..simd import ceil_div
from .format import Format


@dataclass(frozen=True, eq=False)
class Geometry:
    """A stack of matrices, each of `columns` outputs by `taps` x `length` inputs.

    Equal geometries share an object, so plans are keyed by its identity.
    """

    format: Format
    stack: tuple[int, ...]
    columns: int
    taps: int
    length: int
    depth: int  # of a tap as stored: `length`, reordered and padded
    group: int  # stored elements that share parameters
    segment: int  # stored elements between headers

    @property
    def segments(self) -> int:
        return ceil_div(self.depth, self.segment)

    @property
    def stretch(self) -> int:
        """The stored elements that one reading of a header serves."""
        return self.segment // self.format.parts

    def segment_of(self, form: Format) -> int:
        """In this format or one that it is widened to, which has a header for each part."""
        return self.stretch * form.parts

    def bytes_for(self, depth: int) -> int:
        """Of one panel, from the start of a tap."""
        return self.format.bytes_for(depth, self.segment)

    @property
    def tap_bytes(self) -> int:
        return self.bytes_for(self.depth)

    @property
    def panel_bytes(self) -> int:
        return self.taps * self.tap_bytes

    @property
    def panels(self) -> int:
        return ceil_div(self.columns, self.format.columns)

    @property
    def matrix_bytes(self) -> int:
        return self.panels * self.panel_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.stack) * self.matrix_bytes
