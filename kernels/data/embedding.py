"""Looking up a table's rows, and reducing bags of them.

Ids and offsets are checked in earlier phases. They are clamped here too, since another thread may change them.
"""

from __future__ import annotations

import math
from typing import Any

from .. import simd
from ..addresses import Addresses, Rows
from ..grids import Batches
from ..lang import Bytes, Record, Span, Task, kernel
from ..quant.signatures import DecodeRow
from ..rows.sweeps import Sweep
from ..simd import Pointer

_AHEAD = 16  # ids between a row's prefetch and its use: enough misses in flight to cover the latency of memory
_PREFETCH_BYTES = 512  # of each row; the hardware takes over from there


def _copy(row: Pointer, across: int | None, out: Pointer, columns: int) -> None:
    sweep = Sweep(row.dtype, 2 * simd.lanes())
    if across is None:
        sweep.fill(out, columns, lambda read: read(row))
    else:
        steps = simd.constant(range(sweep.width), "int64") * across
        sweep.fill(out, columns, lambda read: simd.gather(row + read.offset * across, steps, read.available))


@kernel(DecodeRow)
def table_row(
    row: int, out: Bytes, /, table: Pointer, down: int, across: int | None, columns: int, *, floats: str
) -> None:
    """For a plain table. `down` and `across` count elements, and contiguous rows have no `across`."""
    _copy(table + row * down, across, out.view(floats), columns)


class Ids(Record):
    """`count` numbers below `limit`."""

    first: Pointer
    count: int
    limit: int

    def __getitem__(self, i: int) -> Any:
        return simd.clamp(self.first[i].to("int64"), 0, self.limit - 1)


@kernel(Task)
def lookup(index: int, scratch: Bytes, /, ids: Ids, decode: DecodeRow, out: Addresses, rows: Batches) -> None:
    for i in rows[index]:
        decode(ids[i], out[i])


def bag_room(columns: int) -> int:
    """The elements that `bags` needs for its running result, and again for a decoded row: whole vectors of any tier."""
    return simd.round_up(columns, 64)


class _Totals(Record):
    """A bag's running result."""

    first: Pointer
    columns: int
    members: int
    mode: str

    @property
    def sweep(self) -> Sweep:
        return Sweep.over(self.first.dtype, 4)

    def clear(self) -> None:
        start = simd.where(self.members > 0, -math.inf, 0.0) if self.mode == "max" else 0
        for j in simd.loop(0, self.columns, self.sweep.width):
            simd.store(self.first + j, simd.splat(start, self.sweep.dtype, self.sweep.width))

    def include(self, row: Pointer, weights: Pointer | None, i: int) -> None:
        sweep = self.sweep
        factor = None if weights is None else simd.splat(weights[i], weights.dtype, sweep.width).to(sweep.dtype)

        def step(j: Any, count: Any = None) -> None:
            total, x = sweep.load(self.first + j), sweep.load(row + j, count)
            if self.mode == "max":
                simd.store(self.first + j, simd.maximum(total, x))
            else:
                simd.store(self.first + j, total + x if factor is None else simd.fma(x, factor, total))

        whole = self.columns & -sweep.width
        simd.fold(0, whole, sweep.width, step)
        simd.branch(whole < self.columns, lambda: step(whole, self.columns - whole), likely=False)

    def finish(self, out: Pointer) -> None:
        divisor = simd.at_least(self.members, 1) if self.mode == "mean" else 1
        self.sweep.fill(out, self.columns, lambda read: read(self.first) / divisor)


def _members(bag: int, bags: int, ids: Ids, offsets: Ids | None) -> Span:
    """Without offsets, the bags are of one length."""
    if offsets is None:
        return Span(bag * (ids.count // bags), ids.count // bags)
    end = simd.branch(bag + 1 < bags, lambda: offsets[bag + 1], lambda: ids.count, likely=None)
    return Span(start := offsets[bag], end - start)


@kernel(Task)
def bags(
    index: int,
    scratch: Bytes,
    /,
    table: Pointer | None,
    down: int,
    decode: DecodeRow,
    columns: int,
    ids: Ids,
    offsets: Ids | None,
    weights: Pointer | None,
    out: Rows,
    spare: Bytes,
    rows: Batches,
    *,
    compute: str,
    mode: str,
) -> None:
    """Rows lie `down` bytes apart in `table`, or come from `decode`. `spare`, if given, stands in for scratch."""
    room = (spare if spare else scratch).view(compute)
    for bag in rows[index]:
        members = _members(bag, rows.count, ids, offsets)
        totals = _Totals(room, columns, members.size, mode)
        totals.clear()
        for i in range(members.start, members.stop):
            if table is None:
                row = room + bag_room(columns)
                decode(ids[i], row)
            else:
                ahead = table.view("uint8") + ids[min(i + _AHEAD, ids.count - 1)] * down
                for line in range(0, min(columns * simd.itemsize(table.dtype), _PREFETCH_BYTES), simd.CACHE_LINE):
                    simd.prefetch(ahead + line)
                row = simd.advance(table, ids[i] * down)
            totals.include(row, weights, i)
        totals.finish(out[bag])
