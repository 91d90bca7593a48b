"""Attention's two products for a few rows, with keys and values read where they lie: each is a panel of B."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from .. import simd
from ..gemm.in_place import InPlace, add_outer, dot_tile, listed_rows, spaced_rows
from ..gemm.operands import Block, Multiply, Panels, Prefetch, Strip
from ..lang import Bytes, Span, kernel, registers, spans
from .signatures import MixUnmasked, Patch
from .states import States

HEIGHT, WIDTH = 4, 4  # rows and vectors of the largest tile
RUN = 16  # keys whose values are summed in registers; their rows stay in L1 until all columns are done
_KEYS_AHEAD = 16  # 4 to 8 KiB, about what one core needs in flight from memory


def _on_fitting_tile(tiles: Callable[..., None], a: Strip, *arguments: Any, height: int = 1) -> None:
    """A tile's sums, one operand for each row and one more must fit the registers."""
    width = WIDTH if (WIDTH + 1) * height + 1 <= simd.target().registers else WIDTH // 2
    simd.branch(
        height == HEIGHT or a.rows == height,
        lambda: tiles(height, width, a, *arguments),
        lambda: _on_fitting_tile(tiles, a, *arguments, height=height + 1),
        likely=None,
    )


def _score_tiles(height: int, width: int, a: Strip, b: Panels, c: Block, types: InPlace) -> None:
    queries, spacing = listed_rows(a.table, types.a, height, height), b.stride // simd.itemsize(types.b)
    for j in simd.loop(0, b.columns, width):
        keys = spaced_rows(b.first.view(types.b) + j * spacing, spacing, b.columns - j, width)
        totals = dot_tile(types, queries, keys, Span(0, a.depth), _KEYS_AHEAD * b.stride)
        for r in range(height):
            simd.store(c.start.view(types.compute) + r * c.stride + j, totals[r])


@kernel(Multiply)
def score(a: Strip, b: Panels, c: Block, ahead: Prefetch, /, *, types: InPlace) -> None:
    """`c = queries @ keys.T`; it never adds."""
    _on_fitting_tile(_score_tiles, a, b, c, types)


def _mix_tiles(height: int, width: int, a: Strip, b: Panels, c: Block, run: Span, types: InPlace) -> None:
    lanes, weights = types.step, listed_rows(a.table, types.a, height, height)

    def add_key(sums: Any, key: Any, j: Any, left: Any) -> None:
        value = (b.first + key * b.stride).view(types.b) + j
        simd.prefetch(simd.advance(value, RUN * b.stride), 1, width * lanes)

        def vector(n: int) -> simd.Value:
            return types.weights(value + n * lanes, lanes, None if left is None else left - n * lanes).to(types.a)

        add_outer(types, sums, lambda r: weights[r][key], vector)

    def tile(j: Any, left: Any = None) -> None:
        sums = registers(simd.zeros(types.compute, lanes), height, width)
        for key in simd.loop(run.start, run.stop):
            add_key(sums, key, j, left)
        for r in range(height):
            for n in range(width):
                place = c.start.view(types.compute) + r * c.stride + j + n * lanes
                simd.store(place, simd.load(place, lanes) + sums[r, n])

    ragged = b.columns % (width * lanes)
    for j in simd.loop(0, b.columns - ragged, width * lanes):
        tile(j)
    simd.branch(ragged > 0, lambda: tile(b.columns - ragged, ragged), likely=False)


@kernel(Multiply)
def mix(a: Strip, b: Panels, c: Block, ahead: Prefetch, /, *, types: InPlace) -> None:
    """`c += weights @ values`; it always adds."""
    for run in spans(0, a.depth, RUN):
        _on_fitting_tile(_mix_tiles, a, b, c, run, types)


@kernel(MixUnmasked)
def mix_unmasked(patch: Patch, values: Bytes, /, spacing: int, states: States, run: int, *, types: InPlace) -> None:
    """It sums in the order of the fast kernels, `run` keys at a time."""
    compute, lanes = types.compute, WIDTH * types.step
    for i in range(patch.rows.size):
        scores, weights = patch.scores.view(compute) + i * patch.stride, patch.weights.view(compute) + i * patch.stride
        for keys in spans(0, patch.keys.size, run):
            for j in range(0, states.dim, lanes):
                total, place = simd.zeros(compute, lanes), states.at(patch.states, i).sums + j
                for key in range(keys.start, keys.stop):
                    if scores[key] != -math.inf:
                        value = types.weights(values.view(types.b) + key * spacing + j, lanes, states.dim - j)
                        total = simd.fma(weights[key], value.to(compute), total)
                simd.store(place, simd.load(place, lanes) + total)
