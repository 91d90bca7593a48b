"""A row or two times a pack that comes from memory: the product of a decoded token.

Such a tile reads several panels side by side. Neighbouring panels would be so many streams that each end after a few
KiB, about when the hardware prefetcher has caught on. So the tile takes them from far apart, and each stream runs on
into the next panel. That reads a third more in the same time, and the sums are those of `blocked`.
"""

from __future__ import annotations

from .. import simd
from ..epilogue import Output
from ..lang import Bytes, Record, Span, Table, kernel, spans
from ..simd import CACHE_LINE, ceil_div
from .blocking import Depth, Source
from .operands import Block, Multiply, Panels, Prefetch
from .signatures import Product

WIDTH = 2048  # columns between calls of the epilogue, whose sums stay in L1
_COPIED = 32  # bytes; a panel's sums are a multiple of it


class Streams(Record):
    count: int  # the tile's panels
    height: int  # its rows
    widest: int  # columns that any tile may write
    itemsize: int  # of the sums
    ahead: int  # bytes
    pace: int  # bytes of a panel in a turn of the inner loop


@kernel(Product)
def streamed(
    table: Table,
    rows: int,
    matrix: Bytes,
    columns: Span,
    out: Output,
    scratch: Bytes,
    /,
    multiply: Multiply,
    weight: Source,
    depth: Depth,
    streams: Streams,
) -> None:
    panel_sums, tile_sums = weight.nr * streams.itemsize, streams.widest * streams.itemsize
    sums = scratch + streams.height * tile_sums
    for ic in spans(0, rows, streams.height):
        for jc in spans(columns.start, columns.stop, WIDTH):
            panels = ceil_div(jc.size, weight.nr)
            length = ceil_div(panels, streams.count)
            for first in range(length):
                count = ceil_div(panels - first, length)
                for pc in depth:
                    start = weight.stored(matrix, jc, pc).first + first * weight.panel_bytes
                    b = Panels(start, length * weight.panel_bytes, count * weight.nr)
                    ahead = Prefetch(start + streams.ahead, b.stride, CACHE_LINE, streams.pace)
                    multiply(depth.strip(table, ic, pc), b, Block(scratch, streams.widest, not pc.first), ahead)
                for i in range(ic.size):
                    for n in range(count):
                        own = scratch + i * tile_sums + n * panel_sums
                        place = sums + i * WIDTH * streams.itemsize + (first + n * length) * panel_sums
                        for j in range(0, panel_sums, _COPIED):
                            simd.store(place + j, simd.load(own + j, _COPIED))
            out.put(sums, streams.itemsize, WIDTH, ic, jc)
