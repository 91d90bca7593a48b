"""The closures that products are put together from."""

from __future__ import annotations

from ..epilogue import Output
from ..lang import Bytes, Closure, Record, Span, Table

MAX_ROWS = 1024  # of one call of a product; with a block's width, it bounds the sums in scratch
PRODUCT_SCRATCH = 7 << 18  # bytes that a product may use, which leaves a task 256 KiB of its own
SPARE = 3 << 16  # the last of those bytes, for a `Fetch` to work in


class Product(Closure):
    """Multiplies the rows of A whose addresses are in `table`, one for each tap, by some columns of a weight.

    The columns start on a panel. Plain products, convolutions and experts differ only in how they fill the table.
    """

    def __call__(self, table: Table, rows: int, matrix: Bytes, columns: Span, out: Output, scratch: Bytes) -> None: ...


class Part(Record):
    """A block of a weight."""

    tap: int
    k: int
    depth: int
    column: int
    columns: int


class Fetch(Closure):
    """Writes a part of a matrix as panels, `stride` bytes apart. Columns past the matrix's last hold anything."""

    def __call__(self, matrix: Bytes, part: Part, panels: Bytes, stride: int, spare: Bytes) -> None: ...
