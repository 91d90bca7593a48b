"""Looking up a table's rows, and reducing bags of them.

Ids and offsets are checked in earlier phases. They are clamped here too, since another thread may change them.
"""

from __future__ import annotations

import math
from typing import Any

from .. import simd
from ..addresses import Addresses, Rows
from ..grids import Batches
from ..lang import Bytes, Record, Span, Table, Task, kernel, spans
from ..quant.signatures import DecodeRow
from ..rows.sweeps import Sweep
from ..simd import Pointer, Value

_AHEAD = 16  # ids between a row's prefetch and its use: enough misses in flight to cover the latency of memory
_TOGETHER = 64  # rows that are added while a stretch of the totals stays in registers
_WIDE, _NARROW = 8, 2  # registers in such a stretch, and at the end of a row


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
        return Sweep.over(self.first.dtype, _NARROW)

    def clear(self) -> None:
        start = simd.where(self.members > 0, -math.inf, 0.0) if self.mode == "max" else 0
        for j in simd.loop(0, self.columns, self.sweep.width):
            simd.store(self.first + j, simd.splat(start, self.sweep.dtype, self.sweep.width))

    def include(self, rows: Table, dtype: str, members: Span, weights: Pointer | None) -> None:
        """Add the members' rows, in order. `rows` has their addresses, and then those of `_AHEAD` more."""

        def stretch(sweep: Sweep, j: Any, count: Any = None) -> None:
            def add(i: Any, total: Value) -> list[Value]:
                # NumPy's rows seldom start on a cache line, so a stretch ends in one more.
                nbytes = sweep.width * simd.itemsize(dtype)
                for line in (*range(0, nbytes, simd.CACHE_LINE), nbytes - 1):
                    simd.prefetch(simd.advance(simd.pointer(rows[i + _AHEAD], dtype) + j, line))
                x = sweep.load(simd.pointer(rows[i], dtype) + j, count)
                if weights is None:
                    return [simd.maximum(total, x) if self.mode == "max" else total + x]
                factor = simd.splat(weights[members.start + i], weights.dtype, sweep.width).to(sweep.dtype)
                return [simd.fma(x, factor, total)]

            simd.store(self.first + j, *simd.fold(0, members.size, 1, add, [sweep.load(self.first + j)]))

        wide, narrow = Sweep.over(self.first.dtype, _WIDE), self.sweep
        most, whole = self.columns & -wide.width, self.columns & -narrow.width
        simd.fold(0, most, wide.width, lambda j: stretch(wide, j))
        simd.fold(most, whole, narrow.width, lambda j: stretch(narrow, j))
        simd.branch(whole < self.columns, lambda: stretch(narrow, whole, self.columns - whole), likely=False)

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
    room, addresses = (spare if spare else scratch).view(compute), simd.local("int64", _TOGETHER + _AHEAD)
    for bag in rows[index]:
        members = _members(bag, rows.count, ids, offsets)
        totals = _Totals(room, columns, members.size, mode)
        totals.clear()
        for some in spans(members.start, members.stop, 1 if table is None else _TOGETHER):
            if table is None:
                row = room + bag_room(columns)
                decode(ids[some.start], row)
                addresses[0] = addresses[_AHEAD] = simd.address(row)
                totals.include(addresses, compute, some, weights)
            else:
                for i in range(some.size + _AHEAD):
                    addresses[i] = simd.address(table) + ids[min(some.start + i, ids.count - 1)] * down
                totals.include(addresses, table.dtype, some, weights)
        totals.finish(out[bag])
