"""The closures that quantizing and dequantizing are put together from. `blocks.py` says what a grid row is."""

from __future__ import annotations

from ..lang import Bytes, Closure, Record


class DecodeRow(Closure):
    """Writes one row's values. Rows count through all but the last axis."""

    def __call__(self, row: int, out: Bytes) -> None: ...


class Stretch(Record):
    """The columns from `start` to `end` of a row. Block `group` of the grid row holds the first."""

    row: int
    grid_row: int
    group: int
    start: int
    end: int


class Convert(Closure):
    """Encodes or decodes a stretch. `floats` is where the row's column 0 is, or would be."""

    def __call__(self, floats: Bytes, at: Stretch) -> None: ...


class Measure(Closure):
    """Widens a set of ranges by `count` values. A count of 0 clears them."""

    def __call__(self, values: Bytes, count: int, ranges: Bytes) -> None: ...


class Solve(Closure):
    """Stores the parameters of `count` blocks from `group` on."""

    def __call__(self, ranges: Bytes, grid_row: int, group: int, count: int) -> None: ...
