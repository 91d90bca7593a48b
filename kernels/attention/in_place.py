"""Attention's two products for a few rows, with keys and values read where they lie. `attention.py` calls them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from .. import simd
from ..gemm.in_place import InPlace
from ..legacy import Kernel, Table, generator, kernel
from ..simd import Pointer, Target, Value

HEIGHT = 4  # rows of the tallest tile
RUN = 16  # keys whose values are summed in registers; their rows stay in L1 until all columns are done
_KEYS_AHEAD = 16  # 4 to 8 KiB, about what one core needs in flight from memory


def _width(target: Target, height: int) -> int:
    """Vectors across a tile: its sums, one operand for each row and one more must fit the registers."""
    return 4 if 5 * height + 1 <= target.registers else 2


def _for_height(rows: Value, tile: Callable[[int], None], height: int = 1) -> None:
    if height == HEIGHT:
        return tile(height)
    return simd.branch(rows == height, lambda: tile(height), lambda: _for_height(rows, tile, height + 1), likely=None)


def _outer(sums: Sequence[Value], rows: Sequence[Value], column: Callable[[int], Value]) -> list[Value]:
    """Add each row's operand times each column's to a tile, which is stored row after row."""
    result, width = list(sums), len(sums) // len(rows)
    for c in range(width):
        operand = column(c)
        for r, factor in enumerate(rows):
            result[r * width + c] = simd.fma(factor, operand, sums[r * width + c])
    return result


@generator
def scoring(target: Target, spec: InPlace) -> Kernel:
    """Dot products of queries, which are padded to whole vectors, with `count` keys. `spacing` counts elements."""
    compute, lanes = spec.compute, target.lanes(spec.compute)

    def dots(
        table: Table, rows: Value, keys: Pointer, count: Value, out: Pointer, stride: Value, dim: Value, spacing: Value
    ) -> None:
        whole = dim // lanes * lanes

        def tiles(height: int) -> None:
            width = _width(target, height)
            queries = [simd.pointer(table[r], compute) for r in range(height)]

            def tile(j: Value) -> None:
                starts = [keys + simd.at_most(j + c, count - 1) * spacing for c in range(width)]

                def step(at: Value, sums: Sequence[Value], tail: Any = None) -> list[Value]:
                    for start in starts:
                        simd.prefetch(start + _KEYS_AHEAD * spacing + at)
                    x = [simd.load(query + at, lanes) for query in queries]
                    return _outer(sums, x, lambda c: spec.weights(starts[c] + at, lanes, tail).to(compute))

                zeros = [simd.zeros(compute, lanes)] * (height * width)
                body = simd.fold(0, whole, lanes, lambda at, *sums: step(at, sums), zeros)
                sums = simd.branch(whole == dim, lambda: body, lambda: step(whole, body, dim - whole))
                totals = [
                    row for n in range(0, len(sums), 8) for row in simd.split(simd.totals(sums[n : n + 8]), width)
                ]
                for r, total in enumerate(totals):
                    simd.store(out + r * stride + j, total)

            simd.fold(0, count, width, tile)

        _for_height(rows, tiles)

    @kernel(keys=spec.b, scores=compute)
    def score(
        table: Table, rows: int, keys: Pointer, count: int, scores: Pointer, stride: int, *, dim: int, spacing: int
    ) -> None:
        dots(table, rows, keys, count, scores, stride, dim, spacing)

    return score


@generator
def mixing(target: Target, spec: InPlace) -> Kernel:
    """Add `count` values, each times a row's weight for it, to the row's state."""
    compute, lanes = spec.compute, target.lanes(spec.compute)

    def add_run(
        weights: Pointer,
        stride: Value,
        rows: Value,
        values: Pointer,
        count: Value,
        states: Pointer,
        dim: Value,
        spacing: Value,
        pitch: Value,
    ) -> None:
        def tiles(height: int) -> None:
            width = _width(target, height)

            def tile(j: Value, ragged: bool) -> None:
                def step(key: Value, *sums: Value) -> list[Value]:
                    row = values + key * spacing + j
                    for line in range(0, width * lanes, simd.CACHE_LINE // simd.itemsize(spec.b)):
                        simd.prefetch(row + RUN * spacing + line)

                    def column(c: int) -> Value:
                        return spec.weights(row + c * lanes, lanes, dim - j - c * lanes if ragged else None).to(compute)

                    return _outer(sums, [weights[r * stride + key] for r in range(height)], column)

                for n, total in enumerate(
                    simd.fold(0, count, 1, step, [simd.zeros(compute, lanes)] * (height * width))
                ):
                    place = states + n // width * pitch + j + n % width * lanes
                    simd.store(place, simd.load(place, lanes) + total)

            whole = dim // (width * lanes) * (width * lanes)
            simd.fold(0, whole, width * lanes, lambda j: tile(j, False))
            simd.branch(whole < dim, lambda: tile(whole, True), likely=False)

        _for_height(rows, tiles)

    @kernel(weights=compute, values=spec.b, states=compute)
    def mix(
        weights: Pointer,
        stride: int,
        rows: int,
        values: Pointer,
        count: int,
        states: Pointer,
        *,
        dim: int,
        spacing: int,
        pitch: int,
    ) -> None:
        for key in range(0, count, RUN):
            add_run(
                weights + key, stride, rows, values + key * spacing, min(RUN, count - key), states, dim, spacing, pitch
            )

    return mix


@generator
def mixing_unmasked(target: Target, spec: InPlace) -> Kernel:
    """`mix` that never reads a masked key's value. It sums in the order of the fast kernels, `run` keys at a time."""
    compute, width = spec.compute, 4 * target.lanes(spec.compute)

    def added(total: Value, weight: Value, value: Pointer, count: int) -> Value:
        return simd.fma(weight, spec.weights(value, width, count).to(compute), total)

    @kernel(weights=compute, values=spec.b, states=compute, scores=compute)
    def mix(
        weights: Pointer,
        stride: int,
        rows: int,
        values: Pointer,
        count: int,
        states: Pointer,
        scores: Pointer,
        *,
        dim: int,
        spacing: int,
        pitch: int,
        run: int,
    ) -> None:
        for i in range(rows):
            for first in range(0, count, run):
                for j in range(0, dim, width):
                    total, place = simd.zeros(compute, width), states + i * pitch + j
                    for key in range(first, min(first + run, count)):
                        if scores[i * stride + key] != -math.inf:
                            total = added(total, weights[i * stride + key], values + key * spacing + j, dim - j)
                    simd.store(place, simd.load(place, width) + total)

    return mix
