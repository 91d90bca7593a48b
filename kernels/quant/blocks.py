"""Walking an array by the blocks that share a scale.

The blocks form a grid. A grid row is the blocks along the last axis, and its members are the array's rows in them.
"""

from __future__ import annotations

from .. import simd
from ..legacy import Closure, Kernel, Rows, Table, call, generator, kernel, routine, row_address
from ..simd import Pointer, Target

# An `Axes` table describes the leading axes: the size and the block of the outermost, the number of others, and the
# size, the block and the number of blocks of each, innermost first.
Axes = Table


@routine
def _member(axes: Axes, grid_row: int, member: int) -> int:
    """The array's row, or -1 where a short last block has no such member."""
    row, rows_inside = 0, 1
    for axis in range(axes[2]):
        size, block, blocks = axes[3 + 3 * axis], axes[4 + 3 * axis], axes[5 + 3 * axis]
        at = grid_row % blocks * block + member % block
        if at >= size:
            return -1
        row, rows_inside = row + at * rows_inside, rows_inside * size
        grid_row, member = grid_row // blocks, member // block
    at = grid_row * axes[1] + member
    return row + at * rows_inside if at < axes[0] else -1


@routine
def grid_row_of(axes: Axes, row: int) -> int:
    grid_row, blocks_inside = 0, 1
    for axis in range(axes[2]):
        size, block, blocks = axes[3 + 3 * axis], axes[4 + 3 * axis], axes[5 + 3 * axis]
        grid_row, blocks_inside = grid_row + row % size // block * blocks_inside, blocks_inside * blocks
        row //= size
    return grid_row + row // axes[1] * blocks_inside


@generator
def one_row(target: Target) -> Kernel:
    """Decode a whole row into `out`."""

    @kernel()
    def decode_row(row: int, out: Pointer, *, axes: Axes, columns: int, convert: Closure) -> None:
        call(convert, out, row, grid_row_of(axes, row), 0, 0, columns)

    return decode_row


@generator
def each_piece(target: Target) -> Kernel:
    """A task that measures, solves and converts `batch` pieces, leaving out the steps that it has no closure for.

    A tile is `chunk` blocks of a grid row. It is cut into `down` x `across` pieces of `height` members by `width`
    columns. A piece's ranges are kept in `ranges` for a later phase or, without that, in the scratch memory.
    """

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        floats: Rows,
        itemsize: int,
        axes: Axes,
        members: int,
        columns: int,
        block: int,
        chunk: int,
        down: int,
        across: int,
        height: int,
        width: int,
        pieces: int,
        batch: int,
        ranges: Pointer,
        ranges_bytes: int,
        measure: Closure,
        solve: Closure,
        convert: Closure,
    ) -> None:
        groups = (columns + block - 1) // block
        chunks = (groups + chunk - 1) // chunk
        for piece in range(index * batch, min((index + 1) * batch, pieces)):
            tile, part = piece // (down * across), piece % (down * across)
            grid_row, group = tile // chunks, tile % chunks * chunk
            start, first = group * block + part % across * width, part // across * height
            end, last = min(start + width, min((group + chunk) * block, columns)), min(first + height, members)
            found = ranges + piece * ranges_bytes if simd.address(ranges) else scratch
            if simd.address(measure):
                call(measure, scratch, 0, found)
                for member in range(first, last):
                    row = _member(axes, grid_row, member)
                    if row >= 0:
                        call(measure, row_address(floats, row) + start * itemsize, end - start, found)
            if simd.address(solve):
                call(solve, found, grid_row, group, min(chunk, groups - group))
            if simd.address(convert):
                for member in range(first, last):
                    row = _member(axes, grid_row, member)
                    if row >= 0:
                        call(convert, row_address(floats, row), row, grid_row, group, start, end)

    return task
