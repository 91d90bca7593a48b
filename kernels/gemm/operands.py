"""What the tile loop is called with, and the cursors by which it reads that."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..lang import Bytes, Closure, Record, Registers, Table, registers, registers_of
from ..simd import Pointer


class Strip(Record):
    """Up to MR rows of A. `table[row * pitch + tap] + offset` is the address of `depth` elements."""

    table: Table
    pitch: int
    rows: int
    offset: int
    taps: int
    depth: int

    def cursor(self, tap: int, height: int) -> Cursor:
        """Past the last row it repeats that one, whose sums are never read."""
        starts = (self.table[simd.at_most(r, self.rows - 1) * self.pitch + tap] for r in range(height))
        return cursor([simd.pointer(start + self.offset, "uint8") for start in starts])


class Panels(Record):
    """A block of B."""

    first: Bytes
    stride: int  # bytes to the next panel
    columns: int


class Block(Record):
    """Sums in memory."""

    start: Bytes
    stride: int  # elements
    adding: bool  # to what it holds


class Prefetch(Record):
    """What a tile asks for while it works: from `start` on, `pace` bytes a turn, in lines that are `gap` apart."""

    start: Bytes
    stride: int  # for each next panel
    gap: int
    pace: int


class Multiply(Closure):
    """`c = a @ b` for one block of K. It may write sums up to a tile's size past the last row and column."""

    def __call__(self, a: Strip, b: Panels, c: Block, ahead: Prefetch) -> None: ...


class Lines(Record):
    """The same place in each of some rows of A, or panels of B."""

    starts: Registers
    offset: int

    def __getitem__(self, line: int) -> Pointer:
        return self.starts[line] + self.offset

    def after(self, nbytes: Any) -> Lines:
        return Lines(self.starts, self.offset + nbytes)


class Cursor(Record):
    """It reads its lines side by side, so they share one index register."""

    starts: Registers
    offset: Registers

    @property
    def position(self) -> int:
        return self.offset[0]

    def take(self, nbytes: Any) -> Lines:
        """The next bytes of each line."""
        taken = Lines(self.starts, self.offset[0])
        self.offset[0] = taken.offset + nbytes
        return taken


def cursor(starts: list[Pointer], offset: Any = 0) -> Cursor:
    return Cursor(registers_of(starts), registers(offset, 1))
