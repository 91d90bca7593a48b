"""A convolution as a product that sums over taps, through a table of their addresses."""

from __future__ import annotations

from .. import simd
from ..epilogue import Finish, Output, Place
from ..gemm.signatures import PRODUCT_SCRATCH, Product
from ..grids import Grid
from ..lang import Bytes, Closure, List, Record, Span, Table, Task, kernel, nth_span
from ..runtime import SCRATCH_BYTES
from ..simd import CACHE_LINE, ceil_div, round_up
from .images import Images

TABLE_BYTES = SCRATCH_BYTES - PRODUCT_SCRATCH  # the start of a task's scratch


class Widen(Closure):
    """Copies the table's rows as float32 to just after the table, and points the table at the copies."""

    def __call__(self, table: Table, rows: int) -> None: ...


@kernel(Widen)
def widen(table: Table, rows: int, /, length: int, pitch: int, *, source: str) -> None:
    lanes, out = 2 * simd.lanes(), (table + round_up(rows, CACHE_LINE // 8)).view("float32")
    for i in range(rows):
        row = simd.pointer(table[i], source)
        for j in range(0, length, lanes):
            simd.store(out + i * pitch + j, simd.load(row + j, lanes, length - j))
        table[i] = simd.address(out + i * pitch)


@kernel(Finish)
def by_columns(sums: Bytes, stride: int, at: Place, /, finishes: List[Finish], width: int, itemsize: int) -> None:
    """Hand each `width` columns to an epilogue of their own."""
    which, column = divmod(at.column, width)
    done = 0
    while done < at.columns:
        own, finish = Place(at.row, at.rows, column, min(width - column, at.columns - done)), finishes[which]
        finish(sums + done * itemsize, stride, own)
        which, column, done = which + 1, 0, done + own.columns


class Groups(Record):
    """Each has a matrix of its own, whose `columns` fall into pieces of `width`."""

    matrices: Bytes
    matrix_bytes: int
    input_bytes: int  # of one group in a pixel
    columns: int
    width: int
    prefetched_bytes: int  # of the next group's inputs; the hardware cannot guess lines a whole pixel apart

    @property
    def pieces(self) -> int:
        return ceil_div(self.columns, self.width)


@kernel(Task)
def over_taps(
    index: int,
    scratch: Bytes,
    /,
    images: Images,
    groups: Groups,
    grid: Grid,
    widen: Widen | None,
    product: Product,
    finish: Finish,
) -> None:
    """One block of a grid of pixels by the pieces of all groups. A block of several pieces has whole groups."""
    pixels, pieces = grid[index]
    first, piece = divmod(pieces.start, groups.pieces)
    table, words = scratch.view("int64"), simd.lanes("int64")
    own, done = images.replace(first=images.first + first * groups.input_bytes), 0
    while done < pixels.size:
        line, x = divmod(pixels.start + done, images.across.out)
        outputs = Span(x, min(pixels.size - done, images.across.out - x))
        own.list_taps(table + done * images.taps, 1, images.taps, line, outputs, lanes=1)
        done += outputs.size
    if widen:
        widen(table, pixels.size)
    columns, entries = nth_span(piece, groups.width, groups.columns), pixels.size * images.taps
    for group in range(first, first + pieces.size):
        if group > first:
            for i in range(0, entries, words):
                simd.store(table + i, simd.load(table + i, words) + groups.input_bytes)
        if groups.prefetched_bytes:
            for i in range(entries):
                for j in range(0, groups.prefetched_bytes, CACHE_LINE):
                    simd.prefetch(simd.pointer(table[i] + groups.input_bytes + j, "uint8"), 2)
        out = Output(finish, pixels.start, group * groups.columns)
        product(table, pixels.size, groups.matrices + group * groups.matrix_bytes, columns, out, scratch + TABLE_BYTES)
