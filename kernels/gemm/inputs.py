"""Preparing the rows of A for quantized weights: putting K in the pack's order, and coding it for integer steps.

A coded row is a series of runs: some 32-bit fields, then the run's codes. The fields are `scale`; `zero`, the code
of 0; `sum`, of the codes less their zero; and `start`, the int32 that cancels the weights' zero.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..rows import Rows, row_at
from ..simd import Kernel, Pointer, Target, Value, generator, kernel, staged

_SMALLEST_NORMAL = 2.0**-126


class InputSpec(NamedTuple):
    source: str  # floats are quantized; integers are taken as they are
    code: str  # float32 gives the quantized values themselves, for weights that have no integer step
    fields: tuple[str, ...]
    weight_zero: int = 0
    scale: str = ""  # the types of given parameters
    zero: str = ""


@generator
def code_rows(target: Target, spec: InputSpec) -> Kernel:
    """A task that codes `height` rows of `length` elements, padded with zeros to `depth`. A `group` shares a scale."""
    lanes = max(2 * target.lanes(), 32 // simd.itemsize(spec.code))  # fills a register with codes, up to one short run
    dynamic, source_type, code_type = simd.is_float(spec.source), spec.source, spec.code
    field_bytes = 4 * len(spec.fields)

    @staged
    def magnitudes(top: Value, source: Pointer, count: int) -> Value:
        """As integers, NaN and infinity order above every number."""
        return simd.at_least(top, simd.bits(abs(simd.load_as("float32", source, lanes, count))))

    @staged
    def parameters(top: Value, scales: Rows, zeros: Rows, row: int) -> list[Value]:
        if dynamic:
            largest = simd.largest(top).view("float32")
            scale = simd.where(largest == 0, 1, simd.at_least(largest / 127, _SMALLEST_NORMAL)) + (largest - largest)
            return [scale, simd.constant(0, "float32")]
        return [
            row_at(table, row, dtype)[0].to("float32") if dtype else simd.constant(default, "float32")
            for table, dtype, default in ((scales, spec.scale, 1), (zeros, spec.zero, 0))
        ]

    @staged
    def put_codes(total: Value, source: Pointer, count: int, scale: Value, out: Pointer, room: int) -> Value:
        if dynamic:
            whole = simd.rint(simd.load_as("float32", source, lanes, count) / scale)
            if code_type == "float32":
                simd.store(out, whole * scale, room)
                return total
            codes = simd.at_most(simd.at_least(-127.0, whole), 127).to("int32")  # NaN too becomes a code
        else:
            codes = simd.load_as("int32", source, lanes, count)
        simd.store(out, codes, room)
        return total + codes

    @staged
    def put_fields(out: Pointer, total: Value, count: int, scale: Value, zero: Value) -> None:
        # Padding holds code 0 on both sides, so it adds nothing to any sum.
        codes = simd.total(total)
        fields: dict[str, Any] = {
            "scale": scale,
            "zero": zero,
            "sum": simd.fma(zero, -count, codes),
            "start": (codes * -spec.weight_zero).view("float32"),
        }
        for n, name in enumerate(spec.fields):
            out.view("float32")[n] = fields[name]

    @kernel()
    def task(
        index: int,
        scratch: Pointer,
        *,
        x: Rows,
        scales: Rows,
        zeros: Rows,
        out: Pointer,
        out_stride: int,
        rows: int,
        height: int,
        length: int,
        depth: int,
        group: int,
        run: int,
    ) -> None:
        for row in range(index * height, min(index * height + height, rows)):
            source, place = row_at(x, row, source_type), out + row * out_stride
            for first in range(0, depth, group):
                end, top = min(first + group, depth), simd.zeros("int32", lanes)
                valid = min(end, length)
                for k in range(first, valid if dynamic else first, lanes):
                    top = magnitudes(top, source + k, valid - k)
                scale, zero = parameters(top, scales, zeros, row)
                for start in range(first, end, run):
                    stop, total = min(start + run, end), simd.zeros("int32", lanes)
                    codes = simd.pointer(place + field_bytes, code_type)
                    for k in range(start, stop, lanes):
                        total = put_codes(total, source + k, min(stop, length) - k, scale, codes + k - start, stop - k)
                    put_fields(place, total, max(min(stop, length) - start, 0), scale, zero)
                    place = simd.pointer(codes + stop - start, "uint8")

    return task


@generator
def reorder_rows(target: Target, word: str) -> Kernel:
    """A task that writes `x[row, order]` for `height` rows, with zero where `order` is negative."""
    lanes = target.lanes()

    @staged
    def picked(source: Pointer, order: Value) -> Value:
        return simd.where(order < 0, 0, simd.gather(source, simd.at_least(order, 0)))

    @kernel(order="int32", out=word)
    def task(
        index: int, scratch: Pointer, *, x: Rows, order: Pointer, out: Pointer, rows: int, height: int, depth: int
    ) -> None:
        for row in range(index * height, min(index * height + height, rows)):
            source = row_at(x, row, word)
            for k in range(0, depth, lanes):
                simd.store(out + row * depth + k, picked(source, simd.load(order + k, lanes, depth - k)), depth - k)

    return task
