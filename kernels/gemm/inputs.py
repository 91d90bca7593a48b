"""Preparing the rows of A for quantized weights: putting K in the pack's order, and coding it for integer steps.

A coded row is a series of runs: some 32-bit fields, then the run's codes. The fields are `scale`; `zero`, the code
of 0; `sum`, of the codes less their zero; `total`, of their values; and `start`, the int32 that cancels the weights'
zero. Short sums may count from the weights' middle code: `middle` has the two int16 for that, and `start` the rest.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from .. import simd
from ..addresses import Addresses, Rows
from ..lang import Bytes, Record, Task, kernel, nth_span, routine, spans
from ..quant.symmetric import int8_scale, larger_magnitudes
from ..simd import Pointer, Value
from .rounding import row_rounding


class Coding(NamedTuple):
    code: str  # a float type gives the quantized values themselves, for weights that have no integer step
    fields: tuple[str, ...]
    weight_zero: int = 0
    full: bool = False  # floats are rounded to all 16 bits, and not to 8
    interleaved: bool = False  # see `Format`
    weight_middle: int = 0
    most_lanes: int = 64  # a run that is shorter than a vector would take masks

    def __str__(self) -> str:
        zero = f" for zero {self.weight_zero}" if self.weight_zero else ""
        return ("full " if self.full else "") + "+".join((self.code, *self.fields)) + zero

    @property
    def lanes(self) -> int:
        """They fill a register with codes, up to one short run."""
        return min(max(2 * simd.lanes(), 32 // simd.itemsize(self.code)), self.most_lanes)

    def ordered(self, codes: Value) -> Value:
        return codes[[i + (0, 1, -1, 0)[i % 4] for i in range(codes.lanes)]] if self.interleaved else codes

    def put_fields(self, out: Pointer, codes: Value, count: int, scale: Value, zero: Value) -> None:
        # Padding holds code 0 on both sides, so it adds nothing to any sum.
        total = simd.total(codes)
        start = (total * (self.weight_middle - self.weight_zero)).view("float32")
        fields = {"scale": scale, "zero": zero, "sum": simd.fma(zero, -count, total), "start": start}
        fields["total"] = fields["sum"] * scale
        if self.weight_middle:  # each half of a lane sums two of a step's four elements
            quad = functools.reduce(operator.add, simd.split(codes, 4))
            pairs = ((quad[0::2] + quad[1::2]) * -self.weight_middle).to("int16")
            fields["middle"] = pairs.view("float32")[0]
        for n, name in enumerate(self.fields):
            out.view("float32")[n] = fields[name]


class Runs(Record):
    """A row of `length` elements, padded with zeros to `depth`. A `group` shares a scale."""

    length: int
    depth: int
    group: int
    run: int
    limit: float = 0  # of the norm of a group's full codes


def _given(parameters: Rows | None, row: int, default: int) -> Value:
    return simd.convert(default if parameters is None else parameters[row][0], "float32")


@routine
def _scale(row: Pointer, start: int, shape: Runs, *, lanes: int) -> Value:
    """Of the group that starts here, which may be past the last."""
    top, end = simd.zeros("int32", lanes), min(start + shape.group, shape.length)
    for k in range(start, end, lanes):
        top = larger_magnitudes(top, row + k, end - k)
    return int8_scale(top)


@kernel(Task)
def code_rows(
    index: int,
    scratch: Bytes,
    /,
    x: Rows,
    scales: Rows | None,
    zeros: Rows | None,
    out: Bytes,
    out_stride: int,
    rows: int,
    height: int,
    shape: Runs,
    *,
    coding: Coding,
) -> None:
    """Code `height` rows. Floats are quantized; integers are taken as they are."""
    lanes = coding.lanes
    dynamic, own = simd.is_float(x.dtype), nth_span(index, height, rows)
    for row in range(own.start, own.stop):
        source, place = x[row], out + row * out_stride
        if dynamic and not coding.full:
            upcoming = _scale(source, 0, shape, lanes=lanes)
        for group in spans(0, shape.depth, shape.group):
            scale, zero = _given(scales, row, 1), _given(zeros, row, 0)
            if dynamic and coding.full:
                rounding = row_rounding(source + group.start, min(group.stop, shape.length) - group.start, shape.limit)
                scale = rounding.scale
            elif dynamic:  # a group ahead, so that the codes do not wait for it
                scale, upcoming = upcoming, _scale(source, group.stop, shape, lanes=lanes)
            for run in spans(group.start, group.stop, shape.run):
                total, count = simd.zeros("int32", lanes), min(run.stop, shape.length) - run.start
                codes = (place + 4 * len(coding.fields)).view(coding.code)
                for k in range(0, run.size, lanes):
                    x_part = simd.load(source + run.start + k, lanes, count - k)
                    if dynamic and coding.full:
                        found = rounding.codes(x_part.to("float32"))
                    else:
                        found = _coded(x_part, scale, coding.code)
                    simd.store(codes + k, coding.ordered(found), run.size - k)
                    if coding.fields:
                        total += found
                coding.put_fields(place, total, max(count, 0), scale, zero)
                place = (codes + run.size).view("uint8")


def _coded(x: Value, scale: Value, code: str) -> Value:
    if not simd.is_float(x.dtype):
        return x.to("int32")
    whole = simd.rint(x.to("float32") / scale)
    if simd.is_float(code):
        return whole.to(code) * scale.to(code)
    return simd.at_most(simd.at_least(-127.0, whole), 127).to("int32")  # NaN too becomes a code


@kernel(Task)
def reorder_rows(
    index: int,
    scratch: Bytes,
    /,
    x: Addresses,
    order: Pointer,
    out: Bytes,
    rows: int,
    height: int,
    depth: int,
    *,
    word: str,
) -> None:
    """Write `x[row, order]` for `height` rows, with zero where `order` is negative."""
    lanes, own = simd.lanes(), nth_span(index, height, rows)
    for row in range(own.start, own.stop):
        source = x[row].view(word)
        for k in range(0, depth, lanes):
            picks = simd.load(order + k, lanes, depth - k)
            picked = simd.where(picks < 0, 0, simd.gather(source, simd.at_least(picks, 0)))
            simd.store(out.view(word) + row * depth + k, picked, depth - k)
