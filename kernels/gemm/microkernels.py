"""A `Microkernel` owns a tile's shapes, the forms of its operands, its step and its cost. `tile.py` has the loops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .. import simd
from ..formats import Format, Scaling
from ..lang import Registers
from ..simd import Pointer, Target, Value
from .operands import Lines


class Shape(NamedTuple):
    rows: int  # MR
    panels: int  # of NR columns


@dataclass(frozen=True)
class Microkernel:
    """Floats, by FMA: an element of A, broadcast, times a row of B that is decoded to floats."""

    a: str
    b: Format
    sums: str  # the type of the block that the tile adds to
    shapes: tuple[Shape, ...]  # shortest first
    unroll: int = 1  # rows of B in one turn of the inner loop
    single_turn: bool = False  # a run is one turn
    # Integer rows of A come in runs, each led by these 32-bit fields; see `inputs.py`.
    fields: tuple[str, ...] = ()

    by_runs: ClassVar[bool] = False  # whether sums leave the registers after each run, to be scaled
    integer: ClassVar[bool] = False
    step_rows: ClassVar[int] = 1  # of A, in one step
    depth_factor: ClassVar[int] = 1  # narrower elements of A make a deeper block of the same bytes

    def __str__(self) -> str:
        tiles = " ".join(f"{rows}x{panels * self.b.columns}" for rows, panels in self.shapes)
        turn = f"{'one turn of' if self.single_turn else 'unroll'} {self.unroll}"
        return f"{type(self).__name__} {'+'.join((self.a, *self.fields))} x ({self.b}) -> {self.sums}, {tiles}, {turn}"

    @property
    def height(self) -> int:
        """MR of the tallest tile."""
        return self.shapes[-1].rows

    def shape_for(self, rows: int) -> Shape:
        return next((shape for shape in self.shapes if rows <= shape.rows), self.shapes[-1])

    @property
    def turn_depth(self) -> int:
        """Elements along K in one turn of the inner loop."""
        return self.unroll * self.b.unit

    @property
    def a_bytes(self) -> int:
        """Of a row of A, for each row of B."""
        return self.b.unit * simd.itemsize(self.a)

    @property
    def real(self) -> str:
        return "float64" if self.a == "float64" else "float32"

    def fmas(self, target: Target, rows: int, stored: Format) -> float:
        """The cost of one element of a weight that is stored in this format."""
        return (rows + stored.decoding_cost) / target.lanes(self.real)

    @property
    def steps(self) -> int:
        """Dot steps for each row of B."""
        return self.b.unit

    def zeros(self) -> Value:
        return simd.zeros(self.real, self.b.columns)

    def scaling(self, header: Pointer, part: Any = 0) -> Scaling:
        """What `right` needs of a segment's header."""
        return self.b.scaling(header, self.real, part)

    def left(self, row: Pointer, step: Any) -> Value:
        return simd.broadcast(row.view(self.a)[step], self.real, self.b.columns)

    def right(self, row: Value, step: Any, scaling: Scaling) -> Value:
        return self.b.values(row, step, self.real, scaling)

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_floats(sums, a, b)

    def advance(self, sums: Registers, r: Any, panel: Any, a: Lines, step: Any, weights: Value) -> None:
        """One step of a tile's row `r`, or of its r-th pair of rows."""
        sums[r, panel] = self.dot(sums[r, panel], self.left(a[r], step), weights)

    def row(self, sums: Registers, r: Any, panel: Any) -> Value:
        """With `by_runs`: a row's sums in the order of its columns."""
        return sums[r, panel]

    def start(self, fields: Pointer) -> Value:
        """With `by_runs`: what a row's sums of a run start from."""
        return self.zeros()

    def add_run(self, place: Pointer, sums: Value, fields: Pointer, header: Scaling) -> None:
        """With `by_runs`: add a run's sums to those in memory, with the parameters of both sides applied."""
        raise NotImplementedError


class ScaledSums(Microkernel):
    """Floats, where scales multiply each segment's sums. That saves a step on every weight."""

    by_runs = True

    def scaling(self, header: Pointer, part: Any = 0) -> Scaling:
        return super().scaling(header, part).replace(scale=None)

    def add_run(self, place: Pointer, sums: Value, fields: Pointer, header: Scaling) -> None:
        simd.store(place, simd.fma(sums, header.scale, simd.load(place, sums.lanes)))


class _DotStep(Microkernel):
    """Both sides stay narrow: a step takes 32 bits of each."""

    def fmas(self, target: Target, rows: int, stored: Format) -> float:
        return rows / target.lanes() / 2

    @property
    def steps(self) -> int:
        return self.b.steps

    def scaling(self, header: Pointer, part: Any = 0) -> Scaling:
        return Scaling()

    def left(self, row: Pointer, step: Any) -> Value:
        return simd.broadcast(row.view("int32")[step], "int32", self.b.columns)

    def right(self, row: Value, step: Any, scaling: Scaling) -> Value:
        return self.b.codes(row, step)


class Bfloat16Dot(_DotStep):
    depth_factor = 2

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_bfloat16(sums, a, b)


class _IntegerDot(_DotStep):
    """Summed in int32."""

    by_runs, integer, depth_factor = True, True, 4

    def zeros(self) -> Value:
        return simd.zeros("int32", self.b.columns)

    def _field(self, fields: Pointer, name: str) -> Value:
        return fields.view("float32")[self.fields.index(name)]

    def start(self, fields: Pointer) -> Value:
        """What cancels the weights' zero."""
        start = self._field(fields, "start").view("int32") if "start" in self.fields else 0
        return simd.splat(start, "int32", self.b.columns)

    def add_run(self, place: Pointer, sums: Value, fields: Pointer, header: Scaling) -> None:
        total, result = sums.to(self.sums), simd.load(place, sums.lanes)
        if header.sum is not None:
            total = simd.fma(header.sum, -self._field(fields, "zero"), total)
        if header.zero is not None:
            total = simd.fma(header.zero, -self._field(fields, "sum"), total)
        if header.offset is not None:
            result = simd.fma(header.offset, self._field(fields, "total"), result)
        if "scale" in self.fields:
            simd.store(place, self._scaled(total, header.scale, self._field(fields, "scale"), result))
        else:
            simd.store(place, result + total)

    def _scaled(self, total: Value, columns: Any, row: Value, result: Value) -> Value:
        return simd.dot_floats(result, total, columns * row)


class WordDot(_IntegerDot):
    """int16 by int16."""

    @property
    def steps(self) -> int:
        return self.b.unit // 2

    def start(self, fields: Pointer) -> Value:
        return super().start(fields) if self.b.zero else self.zeros()

    def right(self, row: Value, step: Any, scaling: Scaling) -> Value:
        return self.b.words(row, step)

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_words(sums, a, b)


class FullWordDot(WordDot):
    """The same, where A's codes use all 16 bits."""

    depth_factor = 2

    def _scaled(self, total: Value, columns: Any, row: Value, result: Value) -> Value:
        """One scale at a time, since the product of two such small ones would underflow too soon."""
        return simd.fma(total if columns is None else total * columns, row, result)


class ByteDot(_IntegerDot):
    """Unsigned by signed bytes."""

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_bytes(sums, *self._unsigned_first(a, b))

    def _unsigned_first(self, a: Value, b: Value) -> tuple[Value, Value]:
        return (a, b) if self.a == "uint8" else (b, a)


class AlikeByteDot(ByteDot):
    """Bytes of A's type by bytes that fit it."""

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_alike_bytes(sums, a, b, self.a)


class ByteBlocks(ByteDot):
    """The same, two rows by two columns at a time. A pair of rows keeps its blocks in both rows' registers: the first
    half of the columns in the even row's, and the second half in the odd row's."""

    step_rows = 2

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_byte_blocks(sums, a, b, self.a)

    def advance(self, sums: Registers, pair: Any, panel: Any, a: Lines, step: Any, weights: Value) -> None:
        rows = simd.join([simd.load(a[2 * pair + r].view("int64"), 1) for r in (0, 1)] * (self.b.columns // 4))
        for r, half in enumerate(simd.split(weights, self.b.columns // 2)):
            sums[2 * pair + r, panel] = self.dot(sums[2 * pair + r, panel], rows, half)

    def row(self, sums: Registers, r: Any, panel: Any) -> Value:
        halves = simd.join([sums[r & -2, panel], sums[r | 1, panel]]).view("int64")
        return simd.where(r & 1 == 0, halves[0::2], halves[1::2]).view("int32")

    def start(self, fields: Pointer) -> Value:
        return self.zeros()

    def add_run(self, place: Pointer, sums: Value, fields: Pointer, header: Scaling) -> None:
        super().add_run(place, sums + super().start(fields), fields, header)


class ShortByteDot(ByteDot):
    """Bytes summed in int16 within a run. With no dot step on bytes that is twice as fast; small codes allow it."""

    def zeros(self) -> Value:
        return simd.zeros("int16", 2 * self.b.columns)

    def dot(self, sums: Value, a: Value, b: Value) -> Value:
        return simd.dot_small_bytes(sums, *self._unsigned_first(a, b))

    def start(self, fields: Pointer) -> Value:
        return self.zeros()

    def add_run(self, place: Pointer, sums: Value, fields: Pointer, header: Scaling) -> None:
        if "middle" in self.fields:  # the sums may have wrapped, but those of codes that lie around 0 fit
            sums += simd.splat(self._field(fields, "middle").view("int32"), "int32", self.b.columns).view("int16")
        widened = simd.dot_words(super().start(fields), sums, simd.splat(1, "int16", sums.lanes))
        super().add_run(place, widened, fields, header)
