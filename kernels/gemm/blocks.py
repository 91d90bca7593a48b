"""The loops around the tile: blocks that fit the caches, and the tasks of a plain product.

A *product* is a closure `(table, rows, matrix, column, columns, finish, first_row, scratch)`. It multiplies the rows
of A whose addresses are in `table` (`taps` to a row) by some columns of the weight at `matrix`, and hands the sums to
the epilogue `finish`, numbering rows from `first_row`. Convolutions and experts differ only in how they fill the table.
"""

from __future__ import annotations

from .. import simd
from ..rows import Rows, row_address
from ..simd import Closure, Kernel, Pointer, Table, Target, Value, generator, kernel

MAX_ROWS = 1024  # of one call of a product; with a block's width, it bounds the sums in scratch
PRODUCT_SCRATCH = 7 << 18  # bytes that a product may use, which leaves a task 256 KiB of its own
SPARE = 1 << 16  # the last of those bytes, for `fetch` to work in


@simd.staged
def _spacing(table: Table, rows: int) -> Value:
    """Bytes from each of these rows to the next, or 0 if they seem to lie unevenly."""
    step = table[1] - table[0]
    return simd.where(table[rows - 1] - table[0] == (rows - 1) * step, step, 0)


@generator
def blocked(target: Target) -> Kernel:
    """A product over blocks of `block_depth` x `block_width` of B, which stay in L2 while all rows pass by.

    With `fetch`, each block is first packed or decoded into scratch. Up to `few` rows go to `direct` instead.
    Sums are finished `piece_panels` at a time, so that their stores drain while the next tile runs. The last `sharers`
    strips prefetch the next block of B between them, and each earlier one the next strip of A, `a_pace` bytes a turn.
    A lone strip uses nothing twice, so it streams `lone_width` columns at a time, prefetching `lone_ahead` bytes on.
    """

    @kernel()
    def product(
        table: Table,
        rows: int,
        matrix: Pointer,
        column: int,
        columns: int,
        finish: Closure,
        first_row: int,
        scratch: Pointer,
        *,
        few: int,
        direct: Closure,
        fetch: Closure,
        strip: Closure,
        height: int,
        step: int,
        itemsize: int,
        taps: int,
        depth: int,
        block_taps: int,
        block_depth: int,
        block_width: int,
        panel_width: int,
        a_block_bytes: int,
        block_bytes: int,
        tap_bytes: int,
        fetched_bytes: int,
        piece_panels: int,
        sharers: int,
        a_pace: int,
        lone_width: int,
        lone_ahead: int,
    ) -> None:
        if rows <= few:
            simd.call(direct, table, rows, matrix, column, columns, finish, first_row, scratch)
            return
        strips, panel_bytes = (rows + height - 1) // height, taps * tap_bytes
        piece_width, sharing = piece_panels * panel_width, min(strips, sharers)
        if strips == 1 and not fetched_bytes:
            block_width = lone_width
        sums = scratch + fetched_bytes * block_taps * (block_width // panel_width)
        # With one block of K a strip's sums are final at once, so all strips share one place in L1.
        row_bytes = block_width * itemsize if depth > block_depth or taps > block_taps else 0
        for j in range(column, column + columns, block_width):
            width, adding = min(block_width, column + columns - j), 0
            first_panel = matrix + j // panel_width * panel_bytes
            for tap in range(0, taps, block_taps):
                count = min(block_taps, taps - tap)
                for block in range(max((depth + block_depth - 1) // block_depth, 1)):
                    k = block * block_depth
                    length = min(block_depth, depth - k)
                    last = tap + count == taps and k + length == depth
                    panel, stride = first_panel + tap * tap_bytes + block * block_bytes, panel_bytes
                    extent = min(count * block_bytes, panel_bytes - tap * tap_bytes - block * block_bytes)
                    ahead = first_panel + block_width // panel_width * panel_bytes if last else panel + extent
                    share = count * block_bytes // sharing
                    if strips == 1 and not fetched_bytes:
                        ahead, share = panel + lone_ahead, extent
                    pace = (share * step + count * length - 1) // max(count * length, 1)
                    if fetched_bytes:
                        panel, stride = scratch, fetched_bytes * block_taps
                        for t in range(count):
                            into, spare = panel + t * fetched_bytes, scratch + (PRODUCT_SCRATCH - SPARE)
                            simd.call(fetch, matrix, tap + t, k, length, j, width, into, stride, spare)
                    following = simd.address(ahead if tap_bytes else panel)
                    offset = block * a_block_bytes
                    rows_to_a_panel = (height * panel_width + width - 1) // width
                    for i in range(0, rows, height):
                        tall, own = min(height, rows - i), table + i * taps + tap
                        # What to prefetch: its start, and the bytes to the next panel's, line's and turn's.
                        wanted = following, panel_bytes or stride, simd.CACHE_LINE, pace
                        if i >= (strips - sharing) * height:
                            following += share
                        elif _spacing(own + height, height) != 0:
                            spacing = own[height + 1] - own[height]
                            wanted = own[height] + offset, rows_to_a_panel * spacing, spacing, a_pace
                        # A shorter strip has a wider tile, which would write over the next piece's sums.
                        p, piece = 0, piece_width if last and strips > 1 and tall == height else width
                        for c in range(0, width, piece):
                            wide, place = min(piece, width - c), sums + i * row_bytes + c * itemsize
                            b = panel + p * stride
                            simd.call(
                                strip,
                                own,
                                taps,
                                tall,
                                offset,
                                count,
                                length,
                                b,
                                stride,
                                wide,
                                place,
                                block_width,
                                adding,
                                wanted[0] + p * wanted[1] - simd.address(b),
                                wanted[1],
                                wanted[2],
                                wanted[3],
                            )
                            if last:
                                simd.call(finish, place, block_width, first_row + i, tall, j + c, wide)
                            p += piece_panels
                    adding = 1

    return product


@generator
def product_task(target: Target) -> Kernel:
    """A task that computes `height` x `width` outputs of `together` products of a batch.

    Threads start on even runs of the tasks, so `by_columns` decides whether they part the columns or the rows.
    `upper`, unless 0, is a multiple of the panel width to which outputs left of the diagonal are left out.
    """

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        a: Rows,
        matrices: Rows,
        product: Closure,
        finish: Closure,
        rows: int,
        columns: int,
        height: int,
        width: int,
        by_columns: int,
        upper: int,
        batch: int,
        together: int,
    ) -> None:
        down, across = (rows + height - 1) // height, (columns + width - 1) // width
        first_matrix, part = index // (down * across) * together, index % (down * across)
        row = (part % down if by_columns else part // across) * height
        column = (part // down if by_columns else part % across) * width
        end = min(column + width, columns)
        if upper:
            column = max(column, row - row % upper)
        if column >= end:
            return
        table, count, wide = simd.pointer(scratch, "int64"), min(height, rows - row), end - column
        for matrix in range(first_matrix, min(first_matrix + together, batch)):
            first, weight = matrix * rows + row, row_address(matrices, matrix)
            for i in range(count):
                table[i] = row_address(a, first + i)
            simd.call(product, table, count, weight, column, wide, finish, first, scratch + 8 * MAX_ROWS)

    return task
