"""The epilogue that ends every product, and the tasks that run it over a whole array or copy one."""

from __future__ import annotations

from typing import NamedTuple

from . import simd
from .post_ops import Step
from .rows import Rows, row_address, row_at
from .simd import Closure, Kernel, Pointer, Table, Target, Value, generator, kernel


class EpilogueSpec(NamedTuple):
    source: str
    compute: str
    out: str
    steps: tuple[Step, ...] = ()
    operands: tuple[tuple[str, bool], ...] = ()  # the type of each, and whether it varies along a row


@generator
def epilogue(target: Target, spec: EpilogueSpec) -> Kernel:
    """Put a block through the chain, and store it at (row, column) of `out`. `stride` counts elements of `block`."""
    width = 2 * target.lanes(spec.compute)  # two registers fill one with 16-bit results
    out_type = spec.out

    @simd.staged
    def locate(operands: Table, row: int, column: int) -> list[Pointer | Value]:
        """A pointer to each operand that varies along the row, and the value of each other one."""
        found = []
        for i, (dtype, varies) in enumerate(spec.operands):
            start = row_at(simd.pointer(operands[i], "int64"), row, dtype)
            found.append(start + column if varies else simd.splat(start[0], spec.compute, width))
        return found

    @simd.staged
    def chain(source: Pointer, operands: list[Pointer | Value], j: int, count: int | None) -> Value:
        x = simd.load_as(spec.compute, source + j, width, count)
        values = (o if isinstance(o, Value) else simd.load_as(spec.compute, o + j, width, count) for o in operands)
        for step in spec.steps:
            x = step(x, *(next(values) for _ in range(step.operands)))
        return x

    @kernel(block=spec.source)
    def finish(
        block: Pointer, stride: int, row: int, rows: int, column: int, columns: int, *, out: Rows, operands: Table
    ) -> None:
        for i in range(rows):
            destination = row_at(out, row + i, out_type) + column
            found = locate(operands, row + i, column)
            for j in range(0, columns, width):
                simd.prefetch(simd.advance(destination + j, rows * out[1]), 2)  # for the strip that comes next
                simd.store(destination + j, chain(block + i * stride, found, j, columns - j), columns - j)

    return finish


@generator
def each_block(target: Target) -> Kernel:
    """A task that feeds `finish` one block of `source`: `height` rows by `width` columns."""

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        source: Rows,
        itemsize: int,
        rows: int,
        columns: int,
        height: int,
        width: int,
        finish: Closure,
    ) -> None:
        across = (columns + width - 1) // width
        row, column = index // across * height, index % across * width
        end, count = min(row + height, rows), min(width, columns - column)
        together = 1 if source[2] else height  # evenly spaced rows go in one call
        while row < end:
            start = row_address(source, row) + column * itemsize
            simd.call(finish, start, source[1] // itemsize, row, min(together, end - row), column, count)
            row += together

    return task


@generator
def copy(target: Target, word: str, transposing: bool) -> Kernel:
    """A task that copies `height` x `width` of one matrix of a stack, whatever its strides, and zeroes `padding`.

    `transposing` is for a source whose columns are contiguous: square tiles then turn in registers.
    """
    lanes = min(target.lanes(word), 16)

    @simd.staged
    def move(source: Pointer, down: int, across: int, out: Pointer, stride: int, rows: int, columns: int) -> None:
        if transposing:
            tile = [simd.load(source + simd.at_most(j, columns - 1) * across, lanes, rows) for j in range(lanes)]
            tile = simd.transpose(tile)

            def put(count: int | None) -> None:
                for i in reversed(range(lanes)):  # the real last row is stored last
                    simd.store(out + simd.at_most(i, rows - 1) * stride, tile[i], count)

            for j in range(lanes):
                simd.prefetch(source + (line + j) * across, 2)
            simd.branch(columns >= lanes, lambda: put(None), lambda: put(columns))
        else:
            row = simd.branch(
                across == 1,
                lambda: simd.load(source, lanes, columns),
                lambda: simd.gather(source, simd.constant(range(lanes), "int64") * across, columns),
            )
            simd.store(out, row, columns)

    step, line = lanes if transposing else 1, max(simd.CACHE_LINE // simd.itemsize(word), lanes)

    @kernel(out=word)
    def task(
        index: int,
        scratch: Pointer,
        *,
        source: Rows,
        down: int,
        across: int,
        out: Pointer,
        rows: int,
        columns: int,
        padding: int,
        height: int,
        width: int,
    ) -> None:
        blocks, parts = (rows + height - 1) // height, (max(columns, 1) + width - 1) // width
        index, left, stride = index // parts, index % parts * width, columns + padding
        matrix, first = row_at(source, index // blocks, word), index % blocks * height
        out += index // blocks * rows * stride
        end, right = min(first + height, rows), min(left + width, columns)
        reach = line if transposing else width  # so that cache lines on both sides are used whole before they are left
        for start in range(left, right, reach):
            for i in range(first, end, step):
                for j in range(start, min(start + reach, right), lanes):
                    corner = matrix + i * down + j * across
                    move(corner, down, across, out + i * stride + j, stride, end - i, columns - j)
        for i in range(first, first if left else end):
            for j in range(columns, stride, lanes):
                simd.store(out + i * stride + j, simd.zeros(word, lanes), stride - j)

    return task
