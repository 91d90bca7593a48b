"""Walking an array by the blocks that share a scale.

The blocks form a grid. A grid row is the blocks along the last axis, and its members are the array's rows in them.
"""

from __future__ import annotations

from .. import simd
from ..addresses import Addresses
from ..grids import Batches
from ..lang import Bytes, List, Record, Span, Task, kernel, nth_span, routine
from ..simd import Pointer, ceil_div
from .signatures import Convert, DecodeRow, Measure, Solve, Stretch


class BlockedAxis(Record):
    size: int
    block: int
    blocks: int


class Axes(Record):
    """An array's leading axes."""

    outermost: BlockedAxis
    inner_count: int
    inner: List[BlockedAxis]  # innermost first

    @routine
    def member(self, grid_row: int, member: int) -> int:
        """The array's row, or -1 where a short last block has no such member."""
        row, rows_inside = 0, 1
        for n in range(self.inner_count):
            axis = self.inner[n]
            at = grid_row % axis.blocks * axis.block + member % axis.block
            if at >= axis.size:
                return -1
            row, rows_inside = row + at * rows_inside, rows_inside * axis.size
            grid_row, member = grid_row // axis.blocks, member // axis.block
        at = grid_row * self.outermost.block + member
        return row + at * rows_inside if at < self.outermost.size else -1

    @routine
    def grid_row_of(self, row: int) -> int:
        grid_row, blocks_inside = 0, 1
        for n in range(self.inner_count):
            axis = self.inner[n]
            grid_row += row % axis.size // axis.block * blocks_inside
            row, blocks_inside = row // axis.size, blocks_inside * axis.blocks
        return grid_row + row // self.outermost.block * blocks_inside


class CodedRows(Record):
    """A quantized array, for a kernel that wants its values."""

    axes: Axes
    columns: int
    block: int  # along a row
    convert: Convert

    def decode(self, row: int, columns: Span, out: Pointer) -> None:
        at = Stretch(row, self.axes.grid_row_of(row), columns.start // self.block, columns.start, columns.stop)
        self.convert(out - columns.start, at)


@kernel(DecodeRow)
def one_row(row: int, out: Bytes, /, source: CodedRows) -> None:
    source.decode(row, Span(0, source.columns), out)


class Piece(Record):
    grid_row: int
    groups: Span  # of its whole tile
    members: Span
    columns: Span


class Tiling(Record):
    """A tile is `chunk` blocks of a grid row, cut into `down` x `across` pieces of `height` members by `width`."""

    members: int
    columns: int
    block: int
    chunk: int
    down: int
    across: int
    height: int
    width: int

    def __getitem__(self, piece: int) -> Piece:
        blocks = ceil_div(self.columns, self.block)
        tile, part = divmod(piece, self.down * self.across)
        grid_row, chunk = divmod(tile, ceil_div(blocks, self.chunk))
        down, across = divmod(part, self.across)
        groups = nth_span(chunk, self.chunk, blocks)
        start, end = groups.start * self.block + across * self.width, groups.stop * self.block
        columns = Span(start, simd.at_most(self.width, simd.at_most(end, self.columns) - start))
        return Piece(grid_row, groups, nth_span(down, self.height, self.members), columns)


@kernel(Task)
def each_piece(
    index: int,
    scratch: Bytes,
    /,
    floats: Addresses,
    itemsize: int,
    axes: Axes,
    tiling: Tiling,
    pieces: Batches,
    ranges: Bytes,
    ranges_bytes: int,
    measure: Measure,
    solve: Solve,
    convert: Convert,
) -> None:
    """Measure, solve and convert some pieces, leaving out the steps that have no closure.

    A piece's ranges are kept in `ranges` for a later phase or, without that, in the scratch memory.
    """
    for n in pieces[index]:
        piece = tiling[n]
        grid_row, members, columns = piece.grid_row, piece.members, piece.columns
        found = ranges + n * ranges_bytes if ranges else scratch
        if measure:
            measure(scratch, 0, found)
            for member in range(members.start, members.stop):
                row = axes.member(grid_row, member)
                if row >= 0:
                    measure(floats[row] + columns.start * itemsize, columns.size, found)
        if solve:
            solve(found, grid_row, piece.groups.start, piece.groups.size)
        if convert:
            for member in range(members.start, members.stop):
                row = axes.member(grid_row, member)
                if row >= 0:
                    convert(floats[row], Stretch(row, grid_row, piece.groups.start, columns.start, columns.stop))
