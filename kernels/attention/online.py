"""Attention with an online softmax: queries meet the keys a block at a time, so no whole row of scores ever exists.

A *matrix* is one key head with the rows that read it: all the heads of its group for the first query, then for the
second, and so on. Each row has a *state* of `pitch` numbers. It starts with the weighted sum of the values so far, and
ends with the peak score that the weights are relative to, and their total. A masked key has the score -inf.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .. import simd
from ..legacy import Closure, Kernel, Rows, Table, call, generator, kernel, routine, row_address, row_at
from ..simd import Pointer, Target, Value

PEAK, TOTAL = -2, -1  # from the end of a state
MAX_STRIP = 8  # rows whose scores exist at once

_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer in the low bits, biased as an exponent
# The minimax polynomial for 2^x on [-1/2, 1/2] that is exact at 0, highest term first. It is off by under 1e-7.
_TWO_TO_THE: list[Any] = [0.00132647423, 0.00967151798, 0.0555073376, 0.24022242, 0.693146978, 1.0]


def vector_width(target: Target, compute: str) -> int:
    """Two registers: a panel is a multiple of it, and it fills one register with 16-bit queries."""
    return 2 * target.lanes(compute)


def _visible(row: int, group: int, lead: int, window: int) -> list[int]:
    """The range of keys that a row may see, not yet cut to those that exist. The first query's ends at `lead`."""
    end = row // group + lead
    return [end - window, end]


def _weight(score: Value, peak: Value) -> Value:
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


@generator
def starting(target: Target, source: str, rounded: str, a: str, compute: str) -> Kernel:
    """Copy queries, padded with zeros to whole vectors, list the copies in `table`, and clear their states."""
    width = vector_width(target, compute)

    @kernel(copies=a, states=compute)
    def start(
        table: Table, copies: Pointer, row: int, rows: int, states: Pointer, *, q: Rows, dim: int, pitch: int
    ) -> None:
        spacing = (dim + width - 1) // width * width
        for i in range(rows):
            query, copy, state = row_at(q, row + i, source), copies + i * spacing, states + i * pitch
            table[i] = simd.address(copy)
            for j in range(0, dim, width):
                simd.store(copy + j, simd.load_as(rounded, query + j, width, dim - j))
            for j in range(0, pitch, width):
                simd.store(state + j, simd.zeros(compute, width))
            state[pitch + PEAK] = -math.inf

    return start


class WeighSpec(NamedTuple):
    compute: str
    mask: str = ""  # its type, if there is one
    mask_varies: bool = True  # from key to key


@generator
def weighing(target: Target, spec: WeighSpec) -> Kernel:
    """Scale and mask a strip's scores for keys `first` to `last`, and turn them into weights relative to new peaks.

    Returns whether any key was left unmasked.
    """
    compute, width = spec.compute, vector_width(target, spec.compute)

    def mask_of(mask: Rows, row: int) -> Any:
        return row_at(mask, row, "uint8" if spec.mask == "bool" else spec.mask) if spec.mask else None

    def masked(place: Pointer, scale: Value, mask: Pointer, key: int, low: int, high: int) -> Value:
        def given(count: Any) -> Value:
            score = simd.load(place, width) * scale.to(compute)
            if not spec.mask:
                return score
            entry = simd.load(mask + key, width, count) if spec.mask_varies else simd.splat(mask[0], mask.dtype, width)
            if spec.mask == "bool":
                return simd.where(entry.to("int32") == 0, -math.inf, score)
            return simd.where(entry.to(compute) == -math.inf, -math.inf, score + entry.to(compute))

        def at_edge() -> Value:
            seen = simd.first_lanes(high - key, width) & ~simd.first_lanes(low - key, width)
            return simd.where(seen, given(high - key), -math.inf)

        score = simd.branch((key >= low) & (key + width <= high), lambda: given(None), at_edge)
        simd.store(place, score)
        return score

    def put_weights(scores: Pointer, peak: Value, weights: Pointer) -> Value:
        weight = _weight(simd.load(scores, width), peak)
        simd.store(weights, weight)
        return weight

    @kernel(scores=compute, weights=compute, states=compute)
    def weigh(
        scores: Pointer,
        weights: Pointer,
        stride: int,
        base: int,
        row: int,
        rows: int,
        first: int,
        last: int,
        lead: int,
        states: Pointer,
        *,
        mask: Rows,
        scale: float,
        group: int,
        window: int,
        value_dim: int,
        pitch: int,
    ) -> int:
        peaks, live = simd.local(compute, MAX_STRIP), 0
        for i in range(rows):  # all peaks first, so that no exponential waits for a reduction
            low, high = _visible(row + i, group, lead, window)
            low, high = max(low, first), max(min(high, last), first)
            entries, top = mask_of(mask, base + row + i), simd.splat(-math.inf, compute, width)
            for key in range(first, last, width):
                top = simd.at_least(top, masked(scores + (i * stride + key - first), scale, entries, key, low, high))
            peaks[i] = simd.largest(top)
        for i in range(rows):
            state, total = states + i * pitch, simd.zeros(compute, width)
            earlier, peak = state[pitch + PEAK], max(state[pitch + PEAK], peaks[i])
            for j in range(i * stride, i * stride + last - first, width):
                total += put_weights(scores + j, peak, weights + j)
            if earlier != -math.inf:
                fade = _weight(earlier, peak)
                state[pitch + TOTAL] *= fade
                for j in range(0, value_dim, width):
                    simd.store(state + j, simd.load(state + j, width) * fade)
            state[pitch + PEAK] = peak
            state[pitch + TOTAL] += simd.total(total)
            live |= peaks[i] != -math.inf
        return live

    return weigh


@generator
def concluding(target: Target, compute: str) -> Kernel:
    """A task that merges the `parts` states of each row of a block, and hands their weighted mean to the epilogue."""
    width = vector_width(target, compute)

    @kernel(states=compute)
    def conclude(
        index: int,
        scratch: Pointer,
        *,
        states: Pointer,
        finish: Closure,
        rows: int,
        height: int,
        parts: int,
        value_dim: int,
        pitch: int,
    ) -> None:
        matrix, row = _block(index, rows, height)
        own = states + index * parts * height * pitch if parts > 1 else simd.pointer(scratch, compute)
        for i in range(min(height, rows - row)):
            state = own + i * pitch
            for part in range(1, parts):
                other = state + part * height * pitch
                peak = max(state[pitch + PEAK], other[pitch + PEAK])
                a, b = _weight(state[pitch + PEAK], peak), _weight(other[pitch + PEAK], peak)
                for j in range(0, value_dim, width):
                    simd.store(state + j, simd.load(state + j, width) * a + simd.load(other + j, width) * b)
                state[pitch + PEAK], state[pitch + TOTAL] = peak, state[pitch + TOTAL] * a + other[pitch + TOTAL] * b
            if state[pitch + TOTAL] != 0:
                share = simd.convert(1, compute) / state[pitch + TOTAL]
                for j in range(0, value_dim, width):
                    simd.store(state + j, simd.load(state + j, width) * share)
        call(finish, own, pitch, matrix * rows + row, min(height, rows - row), 0, value_dim)

    return conclude


def _block(index: int, rows: int, height: int) -> list[int]:
    """The matrix and first row of a block. Late rows come first: under `causal` they take longest."""
    down = (rows + height - 1) // height
    return [index // down, (down - 1 - index % down) * height]


@generator
def attention_task(target: Target, compute: str, a: str, panel: int) -> Kernel:
    """A task for `height` rows of a matrix and one part, `span` long, of the keys from the first block in sight on.

    With `panel` columns to a panel, each block of keys and of values is packed, and `score` and `mix` are the tile
    loop of `gemm/tile.py`. With 0 they are those of `attention_in_place.py`. The first query stands `lag` keys
    before the last key.
    Quantized keys or values come with a `decode(row, out)`: their tables then count rows, and each block is decoded
    into scratch, as float32. Scratch starts with the states; the `_at` arguments are offsets into it.
    """
    width, size, a_size = vector_width(target, compute), simd.itemsize(compute), simd.itemsize(a)
    unit, aligned = 2 if a == "bfloat16" else 1, panel or width

    @routine
    def all_finite(states: Pointer, rows: int, pitch: int, value_dim: int) -> bool:
        zero = simd.zeros(compute, width)
        for i in range(rows):
            for j in range(0, value_dim, width):
                zero += simd.load(states + i * pitch + j, width, value_dim - j) * 0
        return simd.total(zero) == 0

    def whole_lanes(depth: Any) -> Any:
        return (depth + unit - 1) // unit * unit

    def multiply(
        strip: Closure, table: Table, rows: int, depth: int, b: Pointer, gap: int, columns: int, *sums: Any
    ) -> None:
        call(strip, table, 1, rows, 0, 1, depth, b, gap, columns, *sums, b, gap, 0, 0)

    @routine
    def located(decode: Closure, matrix: int, spacing: int, key: int, count: int, room: Pointer) -> int:
        """The address of a block's first row. The others follow `spacing` bytes apart."""
        if not simd.address(decode):
            return matrix + key * spacing
        for i in range(count):
            call(decode, matrix + key + i, room + i * spacing)
        return simd.address(room)

    @kernel(parted=compute)
    def task(
        index: int,
        scratch: Pointer,
        *,
        keys: int,
        k: Rows,
        v: Rows,
        k_spacing: int,
        v_spacing: int,
        decode_keys: Closure,
        decode_values: Closure,
        start: Closure,
        pack_keys: Closure,
        pack_values: Closure,
        score: Closure,
        weigh: Closure,
        mix: Closure,
        mix_unmasked: Closure,
        conclude: Closure,
        parted: Pointer,
        rows: int,
        height: int,
        strip: int,
        block: int,
        span: int,
        parts: int,
        group: int,
        lag: int,
        window: int,
        dim: int,
        value_dim: int,
        pitch: int,
        stride: int,
        table_at: int,
        queries_at: int,
        scores_at: int,
        weights_at: int,
        keys_at: int,
        values_at: int,
        decoded_keys_at: int,
        decoded_values_at: int,
    ) -> None:
        matrix, row = _block(index // parts, rows, height)
        count, base, lead = min(height, rows - row), matrix * rows, keys - lag
        states = parted + index * height * pitch if parts > 1 else simd.pointer(scratch, compute)
        k_matrix, v_matrix = row_address(k, matrix), row_address(v, matrix)
        scores, weights = scratch + scores_at, scratch + weights_at
        weight_rows = simd.pointer(scratch + table_at, "int64")
        queries = weight_rows + MAX_STRIP
        for i in range(strip):
            weight_rows[i] = simd.address(weights) + i * stride * size
        k_gap, v_gap = whole_lanes(dim) * panel * a_size, block * panel * size + simd.CACHE_LINE
        # Blocks start at multiples of `block`, so a row's bits do not depend on the rows beside it.
        part = max(lead - window, 0) // block * block + index % parts * span
        begin = max(_visible(row, group, lead, window)[0] // block * block, part)
        end = min(_visible(row + count - 1, group, lead, window)[1], min(part + span, keys))
        for careful in range(2):
            call(start, queries, scratch + queries_at, base + row, count, states)
            for key in range(begin, end, block):
                length = min(block, end - key)
                k_block = located(decode_keys, k_matrix, k_spacing, key, length, scratch + decoded_keys_at)
                v_block = located(decode_values, v_matrix, v_spacing, key, length, scratch + decoded_values_at)
                if panel:
                    call(pack_keys, k_block, 0, 0, whole_lanes(dim), 0, length, scratch + keys_at, k_gap)
                    call(pack_values, v_block, 0, 0, length, 0, value_dim, scratch + values_at, v_gap)
                for i in range(0, count, strip):
                    tall, own = min(strip, count - i), states + i * pitch
                    skip = max(_visible(row + i, group, lead, window)[0] - key, 0) // aligned * aligned
                    first, last = key + skip, min(_visible(row + i + tall - 1, group, lead, window)[1], key + length)
                    if last <= first:
                        continue
                    if panel:
                        b = scratch + keys_at + skip * whole_lanes(dim) * a_size
                        multiply(score, queries + i, tall, whole_lanes(dim), b, k_gap, last - first, scores, stride, 0)
                    else:
                        call(score, queries + i, tall, k_block + skip * k_spacing, last - first, scores, stride)
                    if not call(weigh, scores, weights, stride, base, row + i, tall, first, last, lead, own):
                        continue
                    values = v_block + skip * v_spacing
                    if careful:
                        call(mix_unmasked, weights, stride, tall, values, last - first, own, scores)
                    elif panel:
                        b = scratch + values_at + skip * panel * size
                        multiply(mix, weight_rows, tall, last - first, b, v_gap, value_dim, own, pitch, 1)
                    else:
                        call(mix, weights, stride, tall, values, last - first, own)
            # A masked key has weight 0, which silences its value unless that is NaN or infinite. If so, start over.
            if not simd.address(mix_unmasked) or all_finite(states, count, pitch, value_dim):
                break
        if parts == 1:
            call(conclude, index, scratch)

    return task
