"""What a mixture-of-experts layer needs beside its products: a gate, the weighted sum, and a loop over chunks."""

from __future__ import annotations

from .. import runtime, simd
from ..legacy import Closure, Kernel, Rows, Table, call, generator, kernel, row_address, row_at
from ..post_ops import sigmoid
from ..simd import Pointer, Target

_OAI_LIMIT, _OAI_SLOPE = 7.0, 1.702
_SUM_COLUMNS = 2048  # so that a token's sums stay in L1


@generator
def swiglu_oai(target: Target, compute: str, bias_type: str) -> Kernel:
    """The epilogue for columns that alternate gate and up: each pair becomes one column of `out`."""
    width, biased, added_type = 2 * target.lanes(compute), bool(bias_type), bias_type or compute

    def gate(out: Pointer, sums: Pointer, bias: Pointer, count: int) -> None:
        pairs = simd.load(sums, width, count)
        pairs = pairs + simd.load_as(compute, bias, width, count) if biased else pairs
        g, u = simd.at_most(pairs[0::2], _OAI_LIMIT), simd.clamp(pairs[1::2], -_OAI_LIMIT, _OAI_LIMIT)
        simd.store(out, (u + 1) * (g * sigmoid(g * _OAI_SLOPE)), count // 2)

    @kernel(block=compute)
    def finish(
        block: Pointer, stride: int, row: int, rows: int, column: int, columns: int, *, out: Rows, bias: Rows
    ) -> None:
        for i in range(rows):
            destination = row_at(out, row + i, compute) + column // 2
            added = row_at(bias, row + i, added_type) + column if biased else simd.pointer(block, added_type)
            for j in range(0, columns, width):
                gate(destination + j // 2, block + i * stride + j, added + j, columns - j)

    return finish


@generator
def weighted_sum(target: Target, compute: str) -> Kernel:
    """A task that adds up, in the order of the slots, the `top_k` rows of `values` of each of `height` outputs.

    A token has `outputs` of those. Without `weights` each counts once, and a slot whose place is negative not at all.
    """
    lanes = 4 * target.lanes(compute)

    @kernel(values=compute, weights=compute)
    def task(
        index: int,
        scratch: Pointer,
        *,
        values: Pointer,
        places: Table,
        weights: Pointer,
        cursor: Table,
        outputs: int,
        top_k: int,
        columns: int,
        height: int,
        finish: Closure,
    ) -> None:
        block, first = simd.pointer(scratch, compute), cursor[0] * outputs
        for row in range(index * height, min(index * height + height, cursor[1] * outputs)):
            for start in range(0, columns, _SUM_COLUMNS):
                width = min(_SUM_COLUMNS, columns - start)
                for j in range(0, width, lanes):
                    total = simd.zeros(compute, lanes)
                    for slot in range(row * top_k, row * top_k + top_k):
                        if places[slot] >= 0:
                            share = weights[first * top_k + slot] if simd.address(weights) else simd.convert(1, compute)
                            value = simd.load(values + places[slot] * columns + start + j, lanes, width - j)
                            total = simd.fma(simd.splat(share, compute, lanes), value, total)
                    simd.store(block + j, total)
                call(finish, block, 0, first + row, 1, start, width)

    return task


@generator
def chunk_rows(target: Target) -> Kernel:
    """A task that feeds `finish` `height` rows of the chunk in hand, numbered from the chunk's start."""

    @kernel()
    def task(
        index: int, scratch: Pointer, *, x: Rows, cursor: Table, columns: int, height: int, finish: Closure
    ) -> None:
        for row in range(index * height, min(index * height + height, cursor[1])):
            call(finish, row_address(x, cursor[0] + row), 0, row, 1, 0, columns)

    return task


@generator
def each_chunk(target: Target) -> Kernel:
    """A lone task that moves the cursor over all tokens, and runs `count` phases on the pool for each chunk."""

    @kernel()
    def task(
        index: int, scratch: Pointer, *, pool: Table, phases: Table, count: int, cursor: Table, tokens: int, chunk: int
    ) -> None:
        for first in range(0, tokens, chunk):
            cursor[0], cursor[1] = first, min(chunk, tokens - first)
            for i in range(count):
                phase = phases + 3 * i
                tasks = simd.pointer(phase[1], "int64")[0]
                runtime.run_phase(pool, simd.pointer(phase[0], "int64"), tasks, phase[2], scratch)

    return task
