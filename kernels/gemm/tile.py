"""The tile loop: a few rows of A times some panels of B, summed in registers.

Every product runs through it. What varies is the dot step, how a row of B is decoded, and how sums leave registers.
"""

from __future__ import annotations

import itertools
from collections import namedtuple
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import simd
from ..simd import Kernel, Pointer, Table, Target, Value, generator, kernel, staged
from .layout import Layout

Tile = list[list[Value]]  # a vector of a panel's width for each row and panel
_GAPS = 3  # an address holds a register times 0, 1 or 2; another register would spill, at a cost of 7%


class TileSpec(NamedTuple):
    a: str
    b: Layout
    sums: str  # the type of the block that the tile adds to
    shapes: tuple[tuple[int, int], ...]  # (rows, panels) of each tile, shortest first
    unroll: int = 1  # rows of B in one turn of the inner loop
    # Integer rows of A come in runs, each led by these 32-bit fields; see `inputs.py`.
    fields: tuple[str, ...] = ()
    single_turn: bool = False  # a run is one turn of the inner loop
    scales_sums: bool = False  # scales multiply each segment's float sums, which saves a step on every weight

    def __repr__(self) -> str:
        tiles = " ".join(f"{rows}x{panels * self.b.columns}" for rows, panels in self.shapes)
        turn = f"unroll {self.unroll}{' once' * self.single_turn}{', sums scaled' * self.scales_sums}"
        return f"{self.a}{''.join('+' + field for field in self.fields)} x ({self.b}) -> {self.sums}, {tiles}, {turn}"

    @property
    def integer(self) -> bool:
        return not simd.is_float(self.a)

    @property
    def by_fma(self) -> bool:
        """Whether weights are decoded to floats, rather than fed to a dot step."""
        return not self.integer and not self.a == self.b.code == "bfloat16"

    @property
    def ragged(self) -> bool:
        """Whether a run may end between turns."""
        return self.unroll > 1 and not self.single_turn

    @property
    def step(self) -> int:
        """Elements along K in one turn of the inner loop."""
        return self.unroll * self.b.unit

    def lines(self, height: int) -> int:
        """Prefetched in a turn for each panel. A tall tile shares the work with other strips, so it asks for half."""
        return -(-self.unroll * self.b.row_bytes // simd.CACHE_LINE // (2 if height > 4 else 1))

    @property
    def prefetches_rows(self) -> bool:
        """Whether the tallest tile asks for so few lines that they can be of different rows."""
        height = self.shapes[-1][0]
        return height > 4 and self.lines(height) <= _GAPS + 1


def has_short_sums(target: Target, a: str) -> bool:
    """Whether sums are int16 within a run: without VNNI, that is twice as fast, and four-bit codes allow it."""
    return not target.vnni and a in ("int8", "uint8")


def _dot_step(target: Target, spec: TileSpec) -> Callable[[Value, Value, Value], Value]:
    """sums, a, b -> sums"""
    if spec.by_fma:
        return lambda sums, a, b: simd.fma(a, b, sums)
    if spec.a in ("bfloat16", "int16"):
        return simd.dot_bfloat16 if spec.a == "bfloat16" else simd.dot_words
    dot = simd.dot_small_bytes if has_short_sums(target, spec.a) else simd.dot_bytes
    return dot if spec.a == "uint8" else lambda sums, a, b: dot(sums, b, a)


# What `strip` is called with, by side.
_Rows = namedtuple("_Rows", "table pitch rows offset taps depth run")
_Panels = namedtuple("_Panels", "first stride columns segment ahead ahead_stride gap pace")
_Block = namedtuple("_Block", "start stride adding")


class _Tile:
    """Emits the loops of one tile, `height` rows by `panels` panels."""

    def __init__(self, target: Target, spec: TileSpec, height: int, panels: int) -> None:
        self.spec, self.dot, self.short = spec, _dot_step(target, spec), has_short_sums(target, spec.a)
        self.height, self.panels, self.width = height, panels, spec.b.columns
        self.real = "float64" if spec.a == "float64" else "float32"

    def zeros(self, dtype: str) -> Tile:
        return [[simd.zeros(dtype, self.width * (2 if dtype == "int16" else 1))] * self.panels] * self.height

    def run(self, a: _Rows, b: _Panels, out: _Block) -> None:
        spec, layout = self.spec, self.spec.b
        # Past the last row or panel a tile repeats an earlier one; those sums are never read.
        panels = [
            b.first + simd.where(p * self.width < b.columns, p * b.stride, 0) if p else b.first
            for p in range(self.panels)
        ]
        nothing = self.zeros("int16" if self.short else "int32" if spec.integer else self.real)
        sums, (i, j, ahead) = simd.Variable(nothing), map(simd.Variable, (0, 0, b.ahead))

        def turn(rows: list[Pointer], parameters: Any, count: int) -> None:
            gap = b.gap if spec.prefetches_rows and self.height == spec.shapes[-1][0] else simd.CACHE_LINE
            for panel, line in itertools.product(panels, range(spec.lines(self.height) * (count == spec.unroll))):
                simd.prefetch(panel + ahead.value + line * (gap if line < _GAPS else simd.CACHE_LINE), 2)
            here = [row + i.value for row in rows], [panel + j.value for panel in panels]
            sums.value = self.multiply(sums.value, *here, parameters, count)
            i.value += count * layout.unit * simd.itemsize(spec.a)
            j.value += count * layout.row_bytes
            ahead.value += b.pace

        by_runs = spec.integer or spec.scales_sums
        if by_runs:
            simd.branch(out.adding == 0, lambda: self.put(self.zeros(spec.sums), out, add=False), likely=None)
        for tap in simd.loop(0, a.taps):
            starts = (a.table[simd.at_most(r, a.rows - 1) * a.pitch + tap] + a.offset for r in range(self.height))
            rows, i.value = [simd.pointer(start, "uint8") for start in starts], 0
            segmented = spec.integer or layout.parameter_offset()
            for start in simd.loop(0, a.depth, b.segment) if segmented else [0]:
                end = simd.at_most(start + b.segment, a.depth) if segmented else a.depth
                heads = [panel + j.value for panel in panels]
                parameters = [layout.parameters(head, self.real) if spec.by_fma else [] for head in heads]
                parameters = [[None, *rest] for _, *rest in parameters] if spec.scales_sums else parameters
                j.value += layout.parameter_offset()
                for first in simd.loop(start, end, a.run) if spec.integer else [start]:
                    fields = [(row + i.value).view("float32") for row in rows]
                    i.value += 4 * len(spec.fields)
                    if by_runs:
                        sums.value = nothing if self.short else self.starts(fields, nothing)
                    last = simd.at_most(first + a.run, end) if spec.integer else end
                    whole = last - (last - first) % spec.step if spec.ragged else last
                    for _ in [first] if spec.single_turn else simd.loop(first, whole, spec.step):
                        turn(rows, parameters, spec.unroll)
                    for _ in simd.loop(whole, last, layout.unit) if spec.ragged else []:
                        turn(rows, parameters, 1)
                    if by_runs:
                        self.flush(sums.value, fields, heads, out)
        if not by_runs:
            done = sums.value
            simd.branch(
                out.adding != 0,
                lambda: self.put(done, out, add=True),
                lambda: self.put(done, out, add=False),
                likely=None,
            )

    def multiply(self, sums: Tile, a: list[Pointer], b: list[Pointer], parameters: Any, count: int) -> Tile:
        """Add the products with `count` rows of B."""
        spec, layout = self.spec, self.spec.b
        for p, panel in enumerate(b):
            rows = (panel + n * layout.row_bytes for n in range(count))
            decoded = (
                layout.values(row, self.real, parameters[p]) if spec.by_fma else layout.codes(row) for row in rows
            )
            for k, weights in enumerate(itertools.chain.from_iterable(decoded)):
                for r, row in enumerate(a):
                    x = row.view(spec.a)[k].to(self.real) if spec.by_fma else row.view("int32")[k]
                    sums[r][p] = self.dot(sums[r][p], simd.splat(x, x.dtype, self.width), weights)
        return sums

    def put(self, sums: Tile, out: _Block, *, add: bool) -> None:
        for r, p in itertools.product(range(self.height), range(self.panels)):
            place, value = out.start + r * out.stride + p * self.width, sums[r][p].to(self.spec.sums)
            simd.store(place, simd.load(place, self.width) + value if add else value)

    def starts(self, fields: list[Pointer], nothing: Tile) -> Tile:
        """What each row's sums of a run start from, to cancel the weights' zero."""
        if "start" not in self.spec.fields:
            return nothing
        at = self.spec.fields.index("start")
        return [[simd.splat(row[at].view("int32"), "int32", self.width)] * self.panels for row in fields]

    def flush(self, sums: Tile, fields: list[Pointer], heads: list[Pointer], out: _Block) -> None:
        """Add a run's sums to the block, with the zero points and scales of both sides applied."""
        starts = self.starts(fields, self.zeros("int32"))
        for p, head in enumerate(heads):
            scale, zero, offset, column_sum = self.spec.b.parameters(head, "float32")
            for r in range(self.height):
                field = {name: fields[r][n] for n, name in enumerate(self.spec.fields)}
                total, ones = sums[r][p], simd.splat(1, "int16", 2 * self.width)
                total = (simd.dot_words(starts[r][p], total, ones) if self.short else total).to(self.spec.sums)
                place = out.start + r * out.stride + p * self.width
                result = simd.load(place, self.width)
                if self.spec.scales_sums:
                    simd.store(place, simd.fma(total, scale, result))
                    continue
                if column_sum is not None:
                    total = simd.fma(column_sum, -field["zero"], total)
                if zero is not None:
                    total = simd.fma(zero, -field["sum"], total)
                if offset is not None:
                    result = simd.fma(offset, field["sum"] * field["scale"], result)
                exact = scale is None or "scale" not in field
                simd.store(place, result + total if exact else simd.fma(total, scale * field["scale"], result))


@generator
def strip(target: Target, spec: TileSpec) -> Kernel:
    """Sum one block of K for up to a tile's height of rows, across `columns`, into `block`.

    `table[row * pitch + tap] + offset` is the address of `depth` elements of A. While it works, the tile prefetches
    from `ahead` bytes past each panel's start onward, `pace` bytes a turn, in lines `gap` apart.
    """

    def across(a: _Rows, b: _Panels, out: _Block, height: int, panels: int) -> None:
        for p in simd.loop(0, (b.columns + spec.b.columns - 1) // spec.b.columns, panels):
            moved = b._replace(
                first=b.first + p * b.stride,
                columns=b.columns - p * spec.b.columns,
                ahead=b.ahead + p * (b.ahead_stride - b.stride),
            )
            _Tile(target, spec, height, panels).run(a, moved, out._replace(start=out.start + p * spec.b.columns))

    @staged
    def fitting_tile(a: list[Any], b: list[Any], out: list[Any], shapes: Any = spec.shapes) -> None:
        """Run the shortest tile that covers the rows."""
        shape, *taller = shapes
        simd.branch(
            not taller or _Rows(*a).rows <= shape[0],
            lambda: across(_Rows(*a), _Panels(*b), _Block(*out), *shape),
            lambda: fitting_tile(a, b, out, taller),
            likely=None,
        )

    @kernel(block=spec.sums)
    def multiply(
        table: Table,
        pitch: int,
        rows: int,
        offset: int,
        taps: int,
        depth: int,
        panel: Pointer,
        panel_stride: int,
        columns: int,
        block: Pointer,
        stride: int,
        adding: int,
        ahead: int,
        ahead_stride: int,
        gap: int,
        pace: int,
        *,
        segment: int,
        run: int,
    ) -> None:
        a, b = (
            (table, pitch, rows, offset, taps, depth, run),
            (panel, panel_stride, columns, segment, ahead, ahead_stride, gap, pace),
        )
        fitting_tile(a, b, (block, stride, adding))

    return multiply
