"""The loop over blocks of keys and strips of rows. It is the same whether keys and values are packed or not."""

from __future__ import annotations

from typing import Any

from .. import simd
from ..addresses import Addresses
from ..gemm.operands import Block, Multiply, Panels, Prefetch, Strip
from ..gemm.signatures import Fetch, Part
from ..lang import Bytes, Record, Span, Table, Task, kernel, routine, spans
from ..quant.signatures import DecodeRow
from .signatures import MixUnmasked, Patch, RoundWeights, Sight, Start, Weigh
from .states import Cuts, States


class Fetched(Record):
    """A block of keys or of values: as plain rows, and as its product reads it."""

    rows: Bytes
    panels: Bytes


class Source(Record):
    """The keys, or the values, and the product that reads them. Each `_at` is a place in scratch."""

    matrices: Addresses  # if they are quantized, it counts rows and not bytes
    row_bytes: int
    decode: DecodeRow | None
    decoded_at: int
    product: Multiply
    key_bytes: int  # that the product's operand moves by for each key left out
    panel_bytes: int
    pack: Fetch | None = None
    packed_at: int = 0
    spare_at: int = 0

    @routine
    def fetch(self, matrix: int, keys: Span, part: Part, scratch: Bytes) -> Fetched:
        first = self.matrices[matrix]
        rows = first + keys.start * self.row_bytes
        if self.decode:
            rows = scratch + self.decoded_at
            for i in range(keys.size):
                self.decode(simd.address(first) + keys.start + i, rows + i * self.row_bytes)
        if not self.pack:
            return Fetched(rows, rows)
        self.pack(rows, part, scratch + self.packed_at, self.panel_bytes, scratch + self.spare_at)
        return Fetched(rows, scratch + self.packed_at)

    def multiply(self, table: Table, rows: int, depth: int, block: Fetched, skip: int, columns: int, c: Block) -> None:
        b = Panels(block.panels + skip * self.key_bytes, self.panel_bytes, columns)
        self.product(Strip(table, 1, rows, 0, 1, depth), b, c, Prefetch(b.first, b.stride, 0, 0))


class Blocks(Record):
    strip: int  # rows
    keys: int  # to a block
    unit: int  # keys to a panel; a strip skips only whole ones
    depth: int  # of a query, in whole lanes
    stride: int  # elements between rows of scores, and of weights


class Room(Record):
    """Places in scratch, which starts with the states."""

    weight_rows: int
    query_rows: int
    queries: int
    scores: int
    weights: int


class Steps(Record):
    start: Start
    weigh: Weigh
    round_weights: RoundWeights  # null unless the values are int16
    mix_unmasked: MixUnmasked  # null if no hidden key can reach a sum
    conclude: Task | None  # None if a later phase merges the parts


def _part(index: Any, span: int, sight: Sight, size: Blocks) -> Span:
    """Blocks start at multiples of their length, so a row's bits do not depend on the rows beside it."""
    start = simd.at_least(sight.start(0), 0) // size.keys * size.keys + index * span
    return Span(start, simd.at_most(span, sight.keys - start))


@kernel(Task)
def attend(
    index: int,
    scratch: Bytes,
    /,
    k: Source,
    v: Source,
    widest: Sight,
    cuts: Cuts,
    size: Blocks,
    room: Room,
    states: States,
    steps: Steps,
) -> None:
    """`softmax(q @ k.T) @ v` for some rows of a matrix and one part of its keys."""
    matrix, rows = cuts.block(index // cuts.parts)
    extent = cuts.extent(matrix, widest.keys)
    if index % cuts.parts >= extent.parts:
        return
    sight = widest.replace(keys=extent.keys)
    keys = sight.cut(_part(index % cuts.parts, extent.span, sight, size), rows, size.keys)
    first_row, own = matrix * cuts.rows, cuts.own(index, states, scratch)
    scores, weights = scratch + room.scores, scratch + room.weights
    query_rows, weight_rows = (scratch + room.query_rows).view("int64"), (scratch + room.weight_rows).view("int64")
    for i in range(size.strip):
        weight_rows[i] = simd.address(weights.view(states.compute) + i * size.stride)
    careful = False
    while True:
        steps.start(Span(first_row + rows.start, rows.size), query_rows, scratch + room.queries, own)
        for block in spans(keys.start, keys.stop, size.keys):
            k_block = k.fetch(matrix, block, Part(0, 0, size.depth, 0, block.size), scratch)
            v_block = v.fetch(matrix, block, Part(0, 0, block.size, 0, states.dim), scratch)
            for strip in spans(rows.start, rows.stop, size.strip):
                seen = sight.cut(block, strip, size.unit)
                if seen.size <= 0:
                    continue
                i, skip = strip.start - rows.start, seen.start - block.start
                patch = Patch(first_row, strip, seen, scores, weights, size.stride, states.after(own, i))
                products, sums = Block(scores, size.stride, False), Block(patch.states, states.pitch, True)
                k.multiply(query_rows + i, strip.size, size.depth, k_block, skip, seen.size, products)
                if not steps.weigh(patch, sight):
                    continue
                if steps.round_weights:
                    steps.round_weights(patch, scratch + v.spare_at + 4 * skip)
                if careful:
                    steps.mix_unmasked(patch, v_block.rows + skip * v.row_bytes)
                else:
                    v.multiply(weight_rows, strip.size, seen.size, v_block, skip, states.dim, sums)
        # A masked key has weight 0, which silences its value unless that is NaN or infinite. If so, start over.
        if careful or not steps.mix_unmasked or states.all_finite(own, rows.size):
            break
        careful = True
    if steps.conclude:
        steps.conclude(index, scratch)
