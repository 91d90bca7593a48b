"""What each row carries from one block of keys to the next: how that starts, merges, and becomes the result."""

from __future__ import annotations

import math
from typing import Any

from .. import simd
from ..addresses import Rows
from ..epilogue import Finish, Place
from ..gemm.rounding import EQUAL_NORM, norm_limit, row_rounding
from ..lang import Bytes, List, Record, Span, Table, Task, kernel, nth_span, registers
from ..simd import Pointer, Value, ceil_div
from .lengths import Extent
from .signatures import Start

VECTORS = 2  # registers to a step: a panel is a multiple of it, and it fills one register with 16-bit queries

_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, biased as an exponent
# The minimax polynomial for 2^x on [-1/2, 1/2] that is exact at 0, highest term first. It is off by under 1e-7.
_TWO_TO_THE: list[Any] = [0.00132647423, 0.00967151798, 0.0555073376, 0.24022242, 0.693146978, 1.0]


def weight(score: Value, peak: Value) -> Value:
    """`exp(score - peak)`, or 0 below the normal numbers. As it is at most 1, it takes a quarter fewer steps."""
    x = score - simd.where(peak == -math.inf, 0, peak)
    if x.dtype == "float64":
        return simd.exp_normal(x)
    x = simd.at_least(x, -127 / _LOG2_E)
    shifted = simd.fma(x, _LOG2_E, _ROUNDER)
    fraction, power = simd.fma(x, _LOG2_E, _ROUNDER - shifted), _TWO_TO_THE[0]
    for coefficient in _TWO_TO_THE[1:]:
        power = simd.fma(power, fraction, coefficient)
    return power * (simd.bits(shifted) << 23).view("float32")


class State(Record):
    """The weighted sum of the values so far, the peak score that the weights are relative to, and their total."""

    sums: Pointer
    dim: int
    peak: Pointer
    total: Pointer

    @property
    def lanes(self) -> int:
        return VECTORS * simd.lanes(self.sums.dtype)

    def scale(self, factor: Value) -> None:
        for j in simd.loop(0, self.dim, self.lanes):
            simd.store(self.sums + j, simd.load(self.sums + j, self.lanes) * factor)

    def merge(self, other: State) -> None:
        peak = simd.at_least(self.peak[0], other.peak[0])
        a, b = weight(self.peak[0], peak), weight(other.peak[0], peak)
        for j in simd.loop(0, self.dim, self.lanes):
            mine, theirs = simd.load(self.sums + j, self.lanes), simd.load(other.sums + j, self.lanes)
            simd.store(self.sums + j, mine * a + theirs * b)
        self.peak[0], self.total[0] = peak, self.total[0] * a + other.total[0] * b


class States(Record):
    """How states lie in memory. Each is `pitch` numbers: `dim` sums, room for a tile's overhang, peak and total."""

    dim: int
    pitch: int
    compute: str

    @property
    def lanes(self) -> int:
        return VECTORS * simd.lanes(self.compute)

    def after(self, first: Bytes, rows: Any) -> Bytes:
        return first + rows * self.pitch * simd.itemsize(self.compute)

    def at(self, first: Bytes, row: Any) -> State:
        sums = self.after(first, row).view(self.compute)
        return State(sums, self.dim, sums + (self.pitch - 2), sums + (self.pitch - 1))

    def all_finite(self, first: Bytes, rows: int) -> Value:
        zero = registers(simd.zeros(self.compute, self.lanes), 1)
        for i in simd.loop(0, rows):
            for j in simd.loop(0, self.dim, self.lanes):
                zero[0] += simd.load(self.at(first, i).sums + j, self.lanes, self.dim - j) * 0
        return simd.total(zero[0]) == 0


class Cuts(Record):
    """A task has `height` of a matrix's rows, and one of `parts` parts of its keys, each `span` long."""

    rows: int
    height: int
    parts: int
    span: int
    parted: Bytes  # the states of all tasks, if there are several parts
    extents: List[Extent] | None = None  # of each matrix, where they differ; `parts` is then the most

    def extent(self, matrix: Any, keys: Any = 0) -> Extent:
        return Extent(keys, self.span, self.parts) if self.extents is None else self.extents[matrix]

    def block(self, index: Any) -> tuple[Any, Span]:
        """The matrix and rows of a block. Late rows come first: under `causal` they take longest."""
        down = ceil_div(self.rows, self.height)
        return index // down, nth_span(down - 1 - index % down, self.height, self.rows)

    def own(self, task: Any, states: States, scratch: Bytes) -> Bytes:
        """A task's first state."""
        return simd.branch(self.parts > 1, lambda: states.after(self.parted, task * self.height), lambda: scratch)


def query_bytes(dim: Any, lanes: int, a: str) -> Any:
    """Of a query's copy."""
    return simd.round_up(dim, lanes) * simd.itemsize(a) + (4 if a == "int16" else 0)


@kernel(Start)
def start(
    rows: Span, table: Table, copies: Bytes, own: Bytes, /, q: Rows, dim: int, states: States, *, rounded: str, a: str
) -> None:
    """An int16 copy is led by its scale."""
    lanes = states.lanes
    for i in range(rows.size):
        query, copy, state = q[rows.start + i], copies + i * query_bytes(dim, lanes, a), states.at(own, i)
        table[i] = simd.address(copy)
        if a == "int16":
            rounding = row_rounding(query, dim, norm_limit(EQUAL_NORM))
            copy.view("float32")[0] = rounding.scale
            for j in range(0, dim, lanes):
                codes = rounding.codes(simd.load_as("float32", query + j, lanes, dim - j))
                simd.store((copy + 4).view(a) + j, codes)
        else:
            for j in range(0, dim, lanes):
                simd.store(copy.view(a) + j, simd.load_as(rounded, query + j, lanes, dim - j))
        for j in range(0, states.pitch, lanes):
            simd.store(state.sums + j, simd.zeros(states.compute, lanes))
        state.peak[0] = -math.inf


@kernel(Task)
def conclude(index: int, scratch: Bytes, /, cuts: Cuts, states: States, finish: Finish) -> None:
    """Merge the parts of each row of a block, and hand their weighted mean to the epilogue."""
    matrix, rows = cuts.block(index)
    own = cuts.own(index * cuts.parts, states, scratch)
    for i in range(rows.size):
        state = states.at(own, i)
        for part in range(1, cuts.extent(matrix).parts):
            state.merge(states.at(own, part * cuts.height + i))
        if state.total[0] != 0:
            state.scale(simd.convert(1, states.compute) / state.total[0])
    finish(own, states.pitch, Place(matrix * cuts.rows + rows.start, rows.size, 0, states.dim))
