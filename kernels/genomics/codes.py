"""Two-bit genetic codes: making them from dosages, and counting their bits."""

from __future__ import annotations

from typing import NamedTuple

from .. import simd
from ..addresses import Rows
from ..grids import Batches
from ..lang import Bytes, Record, Task, kernel
from ..simd import Pointer, Value

ZEROS, ONES, BAD = range(3)  # rows of the totals: a vector's counted 0 bits and 1 bits, and whether a code was not 0..3
TOTALS = 3
MAX_CHUNK = 1 << 13  # fields in one call; each int16 lane then sums far less than it can hold
_LOW_BITS = 0x55


class Coding(NamedTuple):
    packed: bool  # four to a byte, low bits first
    missing: bool  # code 2 counts for nothing
    inverted: bool = False  # as in PLINK's files


class Counts(Record):
    """Of each field's bits."""

    zeros: Value
    ones: Value
    bad: Value


def _count(source: Pointer, k: int, left: int, coding: Coding) -> Counts:
    lanes = simd.lanes("int8")
    if coding.packed:
        codes = simd.load(source + k // 4, lanes // 4, (left + 3) // 4)[[i // 4 for i in range(lanes)]]
        codes = ~codes if coding.inverted else codes
        masks = (simd.constant([bit << 2 * (i % 4) for i in range(lanes)], source.dtype) for bit in (1, 2))
        (low, high), bad = (codes & mask != 0 for mask in masks), simd.zeros("int8", lanes)
    else:
        codes = simd.load(source + k, lanes, left)
        low, high, bad = codes & 1 != 0, codes & 2 != 0, (codes >> 2 != 0).to("int8")
    ones = low.to("int8") + high.to("int8")
    zeros, ones = (simd.where(high & ~low, 0, count) if coding.missing else count for count in (2 - ones, ones))
    return Counts(zeros, ones, bad)


def _added(sums: Value, counts: Value) -> Value:
    return simd.dot_small_bytes(sums, counts.view("uint8"), simd.splat(1, "int8", counts.lanes))


@kernel(Task)
def count_bits(
    index: int,
    scratch: Bytes,
    /,
    codes: Rows,
    out: Bytes,
    stride: int,
    totals: Rows,
    fields: int,
    rows: Batches,
    *,
    coding: Coding,
    both: bool,
) -> None:
    """Write each vector's count of 1 bits in each field; with `both`, a row of 0 counts before it.

    Rows of `out` have room for whole registers, and get zeros after the last field.
    """
    lanes = simd.lanes("int8")
    for i in rows[index]:
        source, zeros_row = codes[i], out.view("int8") + i * (2 if both else 1) * stride
        ones_row = zeros_row + stride if both else zeros_row
        all_zeros = all_ones = simd.zeros("int16", lanes // 2)
        bad = simd.zeros("int8", lanes)
        for k in range(0, simd.round_up(fields, simd.CACHE_LINE), lanes):
            counts = _count(source, k, fields - k, coding)
            zeros, ones = counts.zeros, counts.ones
            if fields - k < lanes:
                inside = simd.first_lanes(fields - k, lanes)
                zeros, ones = simd.where(inside, zeros, 0), simd.where(inside, ones, 0)
            if both:
                simd.store(zeros_row + k, zeros)
            simd.store(ones_row + k, ones)
            all_zeros, all_ones, bad = _added(all_zeros, zeros), _added(all_ones, ones), bad | counts.bad
        totals[ZEROS][i] += simd.total(all_zeros.to("int32"))
        totals[ONES][i] += simd.total(all_ones.to("int32"))
        totals[BAD][i] += simd.total(bad.to("int32"))


@kernel(Task)
def mark_missing(
    index: int, scratch: Bytes, /, codes: Rows, marks: Bytes, fields: int, flip: int, rows: Batches
) -> None:
    """Whether each packed vector holds a 2, once its bytes are XORed with `flip`."""
    lanes, whole = simd.lanes("uint8"), fields // 4
    for i in rows[index]:
        source, found = codes[i], simd.zeros("uint8", lanes)
        for k in range(0, whole, lanes):  # bytes past the end load as 0, which is four equal codes other than 2
            found |= _twos(simd.load(source + k, lanes, whole - k), flip)
        if fields % 4:
            found |= _twos(
                simd.load(source + whole, lanes, 1) & simd.convert((1 << 2 * (fields % 4)) - 1, "uint8"), flip
            )
        marks[i] = simd.any_lane(found != 0)


def _twos(packed: Value, flip: int) -> Value:
    packed = packed ^ simd.convert(flip, "uint8")
    return (packed >> 1) & ~packed & _LOW_BITS


def _widened(x: Value) -> Value:
    return x.to("float32") if x.dtype in ("float16", "bfloat16") else x


@kernel(Task)
def pack_dosages(
    index: int, scratch: Bytes, /, dosages: Rows, mask: Rows | None, out: Rows, bad: Bytes, fields: int, rows: Batches
) -> None:
    """Dosages 0, 1 and 2 become codes 0, 1 and 3, and those that are negative, NaN or masked become 2."""
    lanes = 32  # eight bytes of codes
    for i in rows[index]:
        source, wrong = dosages[i], simd.zeros("uint8", lanes)
        for k in range(0, fields, lanes):
            x = _widened(simd.load(source + k, lanes, fields - k))
            present = x >= 0
            if mask is not None:
                present &= simd.load(mask[i] + k, lanes, fields - k) == 0
            one, two = (x == 1).to("uint8"), (x == 2).to("uint8")
            wrong |= (present & (x != 0)).to("uint8") & ~(one | two)
            four = simd.where(present, one | two | two << 1, 2).view("uint32")
            simd.store(out[i] + k // 4, (four | four >> 6 | four >> 12 | four >> 18) & 255, (fields - k + 3) // 4)
        bad[i] = simd.any_lane(wrong != 0)
