"""The tile loop: a few rows of A times some panels of B, summed in registers.

Every product runs through it. What varies is the dot step, how a row of B is decoded, and how sums leave registers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .. import simd
from ..simd import Kernel, Pointer, Table, Target, Value, generator, kernel, routine, staged
from .layout import Layout

Tile = list[list[Value]]  # a vector of a panel's width for each row and panel


class TileSpec(NamedTuple):
    a: str
    b: Layout
    sums: str  # the type of the block that the tile adds to
    shapes: tuple[tuple[int, int], ...]  # (rows, panels) of each tile, shortest first
    unroll: int = 1  # rows of B in one turn of the inner loop
    # Integer rows of A come in runs, each led by these 32-bit fields; see `inputs.py`.
    fields: tuple[str, ...] = ()
    single_turn: bool = False  # a run is one turn of the inner loop

    def __repr__(self) -> str:
        tiles = " ".join(f"{rows}x{panels * self.b.columns}" for rows, panels in self.shapes)
        turn = f"unroll {self.unroll}{' once' * self.single_turn}"
        return f"{self.a}{''.join('+' + field for field in self.fields)} x ({self.b}) -> {self.sums}, {tiles}, {turn}"

    @property
    def integer(self) -> bool:
        return not simd.is_float(self.a)

    @property
    def by_fma(self) -> bool:
        """Whether weights are decoded to floats, rather than fed to a dot step."""
        return not self.integer and not self.a == self.b.code == "bfloat16"

    @property
    def step(self) -> int:
        """Elements along K in one turn of the inner loop."""
        return self.unroll * self.b.unit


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


def _tile(target: Target, spec: TileSpec, height: int, panels: int) -> Callable[..., Any]:
    layout, width, dot = spec.b, spec.b.columns, _dot_step(target, spec)
    by_fma = spec.by_fma
    short = has_short_sums(target, spec.a)
    real = "float64" if spec.a == "float64" else "float32"
    integer, single_turn, step = spec.integer, spec.single_turn, spec.step
    parameter_bytes, field_bytes = layout.parameter_offset(), 4 * len(spec.fields)
    a_bytes, b_bytes = step * simd.itemsize(spec.a), spec.unroll * layout.row_bytes

    @staged
    def rows_of(table: Table, pitch: int, rows: int, offset: int) -> list[Pointer]:
        """A tile taller than what is left repeats the last row; those sums are never read."""
        return [simd.pointer(table[simd.at_most(i, rows - 1) * pitch] + offset, "uint8") for i in range(height)]

    @staged
    def panels_of(first: Pointer, stride: int, columns: int) -> list[Pointer]:
        return [first + simd.where(p * width < columns, p * stride, 0) if p else first for p in range(panels)]

    @staged
    def zeros() -> Tile:
        zero = simd.zeros("int16", 2 * width) if short else simd.zeros("int32" if integer else real, width)
        return [[zero] * panels] * height

    @staged
    def parameters_at(b: list[Pointer], at: int) -> list[list[Value | None]]:
        return [layout.parameters(panel + at, real) for panel in b]

    @staged
    def multiply(sums: Tile, a: list[Pointer], i: int, b: list[Pointer], j: int, parameters: Any, ahead: int) -> Tile:
        for p, panel in enumerate(b):
            for line in range(0, b_bytes, simd.CACHE_LINE):
                simd.prefetch(panel + ahead + line, 2)
            place = 0
            for row in (panel + j + turn * layout.row_bytes for turn in range(spec.unroll)):
                for weights in layout.values(row, real, parameters[p]) if by_fma else layout.codes(row):
                    for r in range(height):
                        element = (a[r] + i).view(spec.a)[place].to(real) if by_fma else (a[r] + i).view("int32")[place]
                        sums[r][p] = dot(sums[r][p], simd.splat(element, element.dtype, width), weights)
                    place += 1
        return sums

    @staged
    def put(sums: Tile, block: Pointer, stride: int, adding: Any) -> None:
        if sums[0][0].lanes != width:  # short sums leave through `flush` alone
            return
        places = [(block + r * stride + p * width, sums[r][p]) for r in range(height) for p in range(panels)]

        def write(add: bool) -> None:
            for place, value in places:
                simd.store(place, simd.load(place, width) + value.to(spec.sums) if add else value)

        simd.branch(adding != 0, lambda: write(True), lambda: write(False))

    @staged
    def clear(block: Pointer, stride: int) -> None:
        put([[simd.zeros(spec.sums, width)] * panels] * height, block, stride, 0)

    @staged
    def flush(sums: Tile, a: list[Pointer], i: int, b: list[Pointer], j: int, block: Pointer, stride: int) -> None:
        """Add a run's integer sums to the block, with the zero points and scales of both sides applied."""
        for p, (scale, zero, offset, column_sum) in enumerate(parameters_at(b, j) if integer else []):
            for r in range(height):
                field = {name: (a[r] + i).view("float32")[n] for n, name in enumerate(spec.fields)}
                total, place = sums[r][p], block + r * stride + p * width
                start = simd.splat(field["start"].view("int32") if "start" in field else 0, "int32", width)
                total = simd.dot_words(start, total, simd.splat(1, "int16", 2 * width)) if short else total + start
                total = total.to(spec.sums)
                if column_sum is not None:
                    total = simd.fma(column_sum, -field["zero"], total)
                if zero is not None:
                    total = simd.fma(zero, -field["sum"], total)
                earlier = simd.load(place, width)
                if offset is not None:
                    earlier = simd.fma(offset, field["sum"] * field["scale"], earlier)
                if "scale" in field:
                    simd.store(
                        place, simd.fma(total, field["scale"] if scale is None else scale * field["scale"], earlier)
                    )
                else:
                    simd.store(place, earlier + total)

    @routine
    def tile(
        table: Table,
        pitch: int,
        rows: int,
        offset: int,
        taps: int,
        depth: int,
        segment: int,
        run: int,
        first_panel: Pointer,
        panel_stride: int,
        columns: int,
        block: Pointer,
        stride: int,
        adding: int,
        ahead: int,
        pace: int,
    ) -> None:
        b, j, sums = panels_of(first_panel, panel_stride, columns), 0, zeros()
        if integer and not adding:
            clear(block, stride)
        for tap in range(taps):
            a, i, left = rows_of(table + tap, pitch, rows, offset), 0, depth
            while left > 0:
                head, parameters = j, parameters_at(b, j)
                j += parameter_bytes
                end = max(left - segment, 0)
                while left > end:
                    fields = i
                    i += field_bytes
                    stop = left - step if single_turn else max(left - run, end)
                    while left > stop:
                        sums = multiply(sums, a, i, b, j, parameters, ahead)
                        i, j, ahead, left = i + a_bytes, j + b_bytes, ahead + pace, left - step
                        if single_turn:
                            break
                    if integer:
                        flush(sums, a, fields, b, head, block, stride)
                        sums = zeros()
        if not integer:
            put(sums, block, stride, adding)

    return tile


@generator
def strip(target: Target, spec: TileSpec) -> Kernel:
    """Sum one block of K for up to a tile's height of rows, across `columns`, into `block`.

    `table[row * pitch + tap] + offset` is the address of `depth` elements of A. While it works, the tile prefetches
    from `ahead` bytes past each panel's start onward, `pace` bytes a turn.
    """
    tiles = [_tile(target, spec, *shape) for shape in spec.shapes]
    panel_width = spec.b.columns

    @staged
    def fitting_tile(*arguments: Any) -> int:
        """Run the shortest tile that covers the rows. Returns how many panels it took."""

        def choose(n: int) -> Any:
            def run() -> int:
                tiles[n](*arguments)
                return spec.shapes[n][1]

            if n == len(tiles) - 1:
                return run()
            return simd.branch(arguments[2] <= spec.shapes[n][0], run, lambda: choose(n + 1), likely=None)

        return choose(0)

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
        pace: int,
        *,
        segment: int,
        run: int,
    ) -> None:
        while columns > 0:
            done = fitting_tile(
                table,
                pitch,
                rows,
                offset,
                taps,
                depth,
                segment,
                run,
                panel,
                panel_stride,
                columns,
                block,
                stride,
                adding,
                ahead,
                pace,
            )
            panel += done * panel_stride
            ahead += done * (ahead_stride - panel_stride)
            block += done * panel_width
            columns -= done * panel_width

    return multiply
