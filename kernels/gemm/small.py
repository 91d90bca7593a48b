"""Products with small results, where both sides are read as they lie: nothing is used often enough to repay a pack.

A task has several whole matrices of a batch, or some rows of one. Where K is long, it has one piece of K.
"""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Rows
from ..epilogue import Finish, Place
from ..lang import Bytes, Record, Span, Task, kernel, nth_span, registers, routine, spans
from ..simd import Pointer, Value, ceil_div

HEIGHT = (
    4  # of the tile: with two vectors across, enough sums to hide the FMA's latency, and little to waste at an edge
)
_TALL = 6  # its loop has fewer instructions for each FMA; two of them replace three of the others
_DEPTH = 256  # of a block of K, whose panel of B takes half of L1
_ROWS_TO_COPY = 32  # they repay a copy of B that is aligned, and spread over all sets of L1
_PANEL_BYTES = _DEPTH * 2 * simd.CACHE_LINE  # at the start of scratch; no tile is wider than two lines


class Matrix(Record):
    start: Pointer
    down: int  # elements from a row to the next
    across: int

    def at(self, row: Any, column: Any) -> Matrix:
        return self.replace(start=self.start + row * self.down + column * self.across)

    def row(self, index: Any, count: Any) -> Pointer:
        """Past the last of `count` rows, that one repeats."""
        return self.start + simd.at_most(index, count - 1) * self.down


class Stack(Record):
    starts: Rows
    down: int
    across: int

    def __getitem__(self, index: Any) -> Matrix:
        return Matrix(self.starts[index], self.down, self.across)


class Panels(Record):
    """The columns of B come in panels of `columns`, `stride` elements apart. A plain matrix is one panel."""

    shift: int  # log2 of `columns`
    stride: int

    def corner(self, b: Matrix, k: Any, column: Any) -> Matrix:
        panel = column >> self.shift
        return b.replace(start=b.start + panel * self.stride).at(k, column - (panel << self.shift))


class Cuts(Record):
    """`batch` products of `rows` x `depth` x `columns`. A task has `together` of them, `height` rows and a `piece`."""

    batch: int
    rows: int
    depth: int
    columns: int
    together: int
    height: int
    piece: int

    @property
    def pieces(self) -> int:
        return ceil_div(self.depth, self.piece)

    @property
    def tasks(self) -> int:
        return ceil_div(self.batch, self.together) * ceil_div(self.rows, self.height) * self.pieces

    def __getitem__(self, index: Any) -> tuple[Span, Span, Span]:
        """A task's matrices, rows and piece of K."""
        rest, piece = divmod(index, self.pieces)
        matrices, rows = divmod(rest, ceil_div(self.rows, self.height))
        return (
            nth_span(matrices, self.together, self.batch),
            nth_span(rows, self.height, self.rows),
            nth_span(piece, self.piece, self.depth),
        )


def _tile(a: Matrix, b: Matrix, c: Matrix, rows: Any, block: Span, columns: Any, height: int, width: int) -> None:
    """`c = a @ b` for a block of K, or `+=` after the first. All `width` columns of B are read."""
    dtype = c.start.dtype
    left, sums = [a.row(r, rows) for r in range(height)], registers(simd.zeros(dtype, width), height)
    for k in simd.loop(0, block.size):
        right = simd.load(b.start + k * b.down, width)
        for r in range(height):
            sums[r] = simd.fma(simd.splat(left[r][k * a.across], dtype, width), right, sums[r])
    places, found = [c.row(r, rows) for r in range(height)], [sums[r] for r in range(height)]

    def added() -> list[Value]:
        return [value + simd.load(place, width, columns) for place, value in zip(places, found, strict=True)]

    for place, value in zip(places, simd.branch(block.index > 0, added, lambda: found, likely=None), strict=True):
        simd.store(place, value, columns)


def _down(a: Matrix, b: Matrix, c: Matrix, rows: Any, k: Span, columns: Any, width: int) -> None:
    """The tiles of some columns. Whole ones have loops of their own, as minding edges costs as much as 10 of K."""
    whole = simd.where(columns == width, rows // HEIGHT * HEIGHT, 0)
    tall = whole // (2 * _TALL) * (2 * _TALL) if width > simd.lanes(c.start.dtype) else 0
    for height, start, stop in (_TALL, 0, tall), (HEIGHT, tall, whole):
        for i in simd.loop(start, stop, height):
            _tile(a.at(i, 0), b, c.at(i, 0), height, k, None, height, width)
    for i in simd.loop(whole, rows, HEIGHT):
        _tile(a.at(i, 0), b, c.at(i, 0), rows - i, k, columns, HEIGHT, width)


def _copy(b: Matrix, panel: Pointer, depth: Any, columns: Any, width: int) -> None:
    for k in simd.loop(0, depth):
        simd.store(panel + k * width, simd.load(b.start + k * b.down, width, columns))


def _turn(b: Matrix, panel: Pointer, depth: Any, columns: Any, width: int) -> None:
    """`_copy` for a matrix that is contiguous along K. It writes whole squares."""
    side = min(width, simd.lanes(panel.dtype))
    for j in simd.loop(0, width, side):
        starts = [b.start + simd.at_most(j + n, columns - 1) * b.across for n in range(side)]
        for k in simd.loop(0, depth, side):
            square = [simd.load_as(panel.dtype, start + k, side, depth - k) for start in starts]
            for n, row in enumerate(simd.transpose(square)):
                simd.store(panel + (k + n) * width + j, row)


@routine
def _readable(b: Matrix, panel: Pointer, rows: int, depth: int, columns: int, *, width: int, turned: bool) -> Matrix:
    """Whole rows of the tile's type and width: those of `b` itself, or else of a copy in `panel`."""
    if turned:
        _turn(b, panel, depth, columns, width)
    elif b.start.dtype == panel.dtype and columns == width and (rows < _ROWS_TO_COPY or b.down == width):
        return Matrix(b.start.view(panel.dtype), b.down, 1)
    else:
        _copy(b, panel, depth, columns, width)
    return Matrix(panel, width, 1)


@kernel(Task)
def small_products(
    index: int,
    scratch: Bytes,
    /,
    a: Stack,
    b: Stack,
    panels: Panels,
    out: Stack,
    finish: Finish | None,
    cuts: Cuts,
    *,
    width: int,
    turned: bool,
) -> None:
    """With no `finish`, sums go straight to `out`, which has a matrix for each piece. Else it gives only their type."""
    matrices, rows, piece = cuts[index]
    panel, pieces = scratch.view(out.starts.dtype), cuts.pieces
    block = Matrix(simd.advance(panel, _PANEL_BYTES), cuts.columns, 1)
    for matrix in range(matrices.start, matrices.stop):
        left, right = a[matrix].at(rows.start, 0), b[matrix]
        if finish:
            sums = block.at((matrix - matrices.start) * rows.size, 0)
        else:
            sums = out[matrix * pieces + piece.index].at(rows.start, 0)
        for k in spans(piece.start, piece.stop, _DEPTH):
            for j in spans(0, cuts.columns, width):
                corner = panels.corner(right, k.start, j.start)
                part = _readable(corner, panel, rows.size, k.size, j.size, width=width, turned=turned)
                _down(left.at(0, k.start), part, sums.at(0, j.start), rows.size, k, j.size, width)
    if finish:
        at = Place(matrices.start * cuts.rows + rows.start, matrices.size * rows.size, 0, cuts.columns)
        finish(block.start.view("uint8"), cuts.columns, at)


@kernel(Task)
def add_pieces(index: int, scratch: Bytes, /, sums: Pointer, finish: Finish, cuts: Cuts) -> None:
    """Add up the pieces of one matrix's result, in order."""
    size, lanes = cuts.rows * cuts.columns, 2 * simd.lanes(sums.dtype)
    first = sums + index * cuts.pieces * size
    for piece in range(1, cuts.pieces):
        for j in range(0, size, lanes):
            total = simd.load(first + j, lanes, size - j) + simd.load(first + piece * size + j, lanes, size - j)
            simd.store(first + j, total, size - j)
    finish(first.view("uint8"), cuts.columns, Place(index * cuts.rows, cuts.rows, 0, cuts.columns))
