"""A `Fetch` for quantized weights whose scales change too often along K for a pack to hold them."""

from __future__ import annotations

from .. import simd
from ..lang import Bytes, Span, kernel, spans
from ..quant.blocks import CodedRows
from .signatures import SPARE, Fetch, Part

# A piece is decoded in spare scratch, within L1; a thread's stack may be too small.
# Its sides are (stored rows, elements of each).
PIECE = {False: (16, 512), True: (32, 256)}
assert all(height * width * simd.itemsize("float64") <= SPARE for height, width in PIECE.values())


@kernel(Fetch)
def dequantize_block(
    matrix: Bytes,
    part: Part,
    panels: Bytes,
    stride: int,
    spare: Bytes,
    /,
    first: Bytes,
    stored_rows: int,
    source: CodedRows,
    pack: Fetch,
    *,
    dtype: str,
    turned: bool,
    nr: int,
) -> None:
    """Decode pieces and hand each to `pack`. A `turned` weight is stored as [K, N].

    Matrices are told apart by their number, which is how many bytes `matrix` lies past `first`.
    """
    height, width = PIECE[turned]
    depths, columns = Span(part.k, part.depth), Span(part.column, part.columns)
    down, along = (depths, columns) if turned else (columns, depths)
    top = (simd.address(matrix) - simd.address(first)) * stored_rows + down.start
    for i in spans(0, down.size, height):
        for j in spans(0, along.size, width):
            for r in range(i.size):
                source.decode(top + i.start + r, Span(along.start + j.start, j.size), spare.view(dtype) + r * width)
            k, n = (i, j) if turned else (j, i)
            place = panels + n.start // nr * stride + (k.start * nr + n.start % nr) * simd.itemsize(dtype)
            pack(spare, Part(0, 0, k.size, 0, n.size), place, stride, spare)
