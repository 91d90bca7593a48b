"""A `fetch` (see `packing.py`) for quantized weights whose scales change too often along K for a pack to hold them."""

from __future__ import annotations

from .. import simd
from ..legacy import Closure, Kernel, call, generator, kernel
from ..quant.blocks import Axes, grid_row_of
from ..simd import Pointer, Target
from .signatures import SPARE

# A piece is decoded in spare scratch, within L1; a thread's stack may be too small.
# Its sides are (stored rows, elements of each).
PIECE = {False: (16, 512), True: (32, 256)}


@generator
def dequantize_block(target: Target, dtype: str, turned: bool, panel_columns: int) -> Kernel:
    """Decode pieces with `convert` and hand each to `pack`. A `turned` weight is stored as [K, N].

    Matrices are told apart by their number, which is how many bytes `matrix` lies past `first`.
    """
    height, width = PIECE[turned]
    size = simd.itemsize(dtype)
    assert height * width * size <= SPARE

    @kernel(piece=dtype)
    def fetch(
        matrix: int,
        tap: int,
        k: int,
        depth: int,
        column: int,
        columns: int,
        panels: Pointer,
        stride: int,
        piece: Pointer,
        *,
        first: int,
        stored_rows: int,
        axes: Axes,
        block: int,
        convert: Closure,
        pack: Closure,
    ) -> None:
        top, rows, left, length = (k, depth, column, columns) if turned else (column, columns, k, depth)
        for i in range(0, rows, height):
            for j in range(0, length, width):
                tall, wide, start = min(height, rows - i), min(width, length - j), left + j
                for r in range(tall):
                    row = (matrix - first) * stored_rows + top + i + r
                    call(
                        convert,
                        piece + r * width - start,
                        row,
                        grid_row_of(axes, row),
                        start // block,
                        start,
                        start + wide,
                    )
                down, deep, across, count = (i, tall, j, wide) if turned else (j, wide, i, tall)
                place = (
                    panels + across // panel_columns * stride + (down * panel_columns + across % panel_columns) * size
                )
                call(pack, piece, 0, 0, deep, 0, count, place, stride)

    return fetch
