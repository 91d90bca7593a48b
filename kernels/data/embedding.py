"""Looking up a table's rows, and reducing bags of them.

Ids and offsets are checked before a kernel runs. They are clamped here too, since another thread may change them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .. import simd
from ..legacy import Closure, Kernel, Rows, call, generator, kernel, row_at
from ..rows.sweeps import Sweep
from ..simd import Pointer, Target, Value

_AHEAD = 16  # ids between a row's prefetch and its use: enough misses in flight to cover the latency of memory
_PREFETCH_BYTES = 512  # of each row; the hardware takes over from there


@generator
def table_row(target: Target, source: str, destination: str, strided: bool) -> Kernel:
    """`decode(row, out)` for a plain table. `down` and `across` count elements."""
    sweep = Sweep(source, 2 * target.lanes())

    def move(row: Pointer, across: Value, out: Pointer, columns: Value) -> None:
        steps = simd.constant(range(sweep.width), "int64") * across
        if strided:
            sweep.fill(out, columns, lambda read: simd.gather(row + read.offset * across, steps, read.available))
        else:
            sweep.fill(out, columns, lambda read: read(row))

    @kernel(table=source, out=destination)
    def decode(row: int, out: Pointer, *, table: Pointer, down: int, across: int, columns: int) -> None:
        move(table + row * down, across, out, columns)

    return decode


def _id_at(ids: Pointer, i: Value, entries: Value) -> Value:
    return simd.clamp(ids[i].to("int64"), 0, entries - 1)


def _prefetch(start: Pointer, nbytes: Value) -> None:
    simd.fold(0, simd.at_most(nbytes, _PREFETCH_BYTES), simd.CACHE_LINE, lambda j: simd.prefetch(start + j))


@generator
def lookup(target: Target, id_type: str) -> Kernel:
    """A task that decodes the rows of `height` ids."""

    @kernel(ids=id_type)
    def task(
        index: int, scratch: Pointer, *, ids: Pointer, entries: int, decode: Closure, out: Rows, rows: int, height: int
    ) -> None:
        for i in range(index * height, min(index * height + height, rows)):
            call(decode, _id_at(ids, i, entries), row_at(out, i, "uint8"))

    return task


class BagSpec(NamedTuple):
    table: str | None  # None if rows come from `decode`
    ids: str
    offsets: str | None  # None if the bags are of one length
    weights: str | None
    out: str
    compute: str
    mode: str


def bag_room(columns: int) -> int:
    """The elements that `bags` needs for its running result, and again for a decoded row: whole vectors of any tier."""
    return (columns + 63) // 64 * 64


@generator
def bags(target: Target, spec: BagSpec) -> Kernel:
    """A task that reduces `height` bags. It works in scratch, or in `spare` if that is given. `down` counts bytes."""
    compute, out_type, decoded, ragged = spec.compute, spec.out, spec.table is None, spec.offsets is not None
    row_type, sweep = spec.table or compute, Sweep(compute, 4 * target.lanes(compute))
    width, itemsize = sweep.width, simd.itemsize(row_type)

    def clear(totals: Pointer, columns: Value, members: Value) -> None:
        start = simd.splat(simd.where(members > 0, -math.inf, 0.0) if spec.mode == "max" else 0, compute, width)
        simd.fold(0, columns, width, lambda j: simd.store(totals + j, start))

    def include(totals: Pointer, row: Pointer, columns: Value, weight: Pointer) -> None:
        factor = simd.splat(weight[0], spec.weights, width).to(compute) if spec.weights else None

        def step(j: Value, count: Value | None = None) -> None:
            total, x = sweep.load(totals + j), sweep.load(row + j, count)
            if spec.mode == "max":
                simd.store(totals + j, simd.maximum(total, x))
            else:
                simd.store(totals + j, total + x if factor is None else simd.fma(x, factor, total))

        whole = columns & -width
        simd.fold(0, whole, width, step)
        simd.branch(whole < columns, lambda: step(whole, columns - whole), likely=False)

    def finish(out: Pointer, totals: Pointer, columns: Value, members: Value) -> None:
        sweep.fill(out, columns, lambda read: read(totals) / (simd.at_least(members, 1) if spec.mode == "mean" else 1))

    @kernel(
        scratch=compute, spare=compute, ids=spec.ids, offsets=spec.offsets or "int64", weights=spec.weights or compute
    )
    def task(
        index: int,
        scratch: Pointer,
        *,
        table: Pointer,
        down: int,
        decode: Closure,
        entries: int,
        columns: int,
        ids: Pointer,
        count: int,
        offsets: Pointer,
        weights: Pointer,
        out: Rows,
        spare: Pointer,
        room: int,
        rows: int,
        height: int,
    ) -> None:
        totals = spare if simd.address(spare) else scratch
        for bag in range(index * height, min(index * height + height, rows)):
            if ragged:
                start = _id_at(offsets, bag, count + 1)
                end = _id_at(offsets, bag + 1, count + 1) if bag + 1 < rows else count
            else:
                start, end = bag * (count // rows), (bag + 1) * (count // rows)
            clear(totals, columns, end - start)
            for i in range(start, end):
                if decoded:
                    row = simd.pointer(totals + room, row_type)
                    call(decode, _id_at(ids, i, entries), row)
                else:
                    _prefetch(table + _id_at(ids, min(i + _AHEAD, count - 1), entries) * down, columns * itemsize)
                    row = simd.pointer(table + _id_at(ids, i, entries) * down, row_type)
                include(totals, row, columns, weights + i)
            finish(row_at(out, bag, out_type), totals, columns, end - start)

    return task
