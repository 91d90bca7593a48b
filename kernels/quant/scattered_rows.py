"""Decoding one row of a quantized array whose elements do not lie side by side, as in a transpose."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import simd
from ..legacy import Kernel, Table, generator, kernel
from ..simd import Pointer, Target, Value
from .codes import FOUR_BIT, from_top_nibble, storage_type
from .quantization import decode

# The words that describe an axis. STEPS are in elements: of the codes, the scale, the zero point and the offset.
SIZE, BLOCK, STEPS, WORDS = 0, 1, 2, 6


class ScatteredSpec(NamedTuple):
    floats: str
    code: str
    parameters: tuple[str | None, ...]  # the types of the scale, the zero point and the offset
    rank: int
    axis: int  # along which four-bit codes share bytes and a group index runs
    indexed: bool
    lookup: str  # without a group index along it, a row has "one" block, one for "each" element, or must "divide"


@generator
def scattered_row(target: Target, spec: ScatteredSpec) -> Kernel:
    """`decode(row, out)`, where rows count through all but the last axis. `axes` holds WORDS words for each."""
    compute = "float64" if spec.floats == "float64" else "float32"
    lanes, last, paired = target.lanes(), spec.rank - 1, spec.axis if spec.code in FOUR_BIT else None

    def column_groups(at: Value, block: Value, index: Pointer, count: Any) -> Value | None:
        if spec.indexed and spec.axis == last:
            return simd.gather(index, at, count).to("int64")
        return None if spec.lookup == "one" else at if spec.lookup == "each" else at // block

    def decode_row(row: Value, out: Pointer, axes: Table, index: Pointer, codes: Pointer, *given: Pointer) -> None:
        parameters = {n: p for n, p in enumerate(given, STEPS + 1) if spec.parameters[n - STEPS - 1]}
        places = {}
        for axis in reversed(range(last)):
            words = axes + axis * WORDS
            places[axis], row = row % words[SIZE], row // words[SIZE]
            group = index[places[axis]] if spec.indexed and axis == spec.axis else places[axis] // words[BLOCK]
            codes += (places[axis] >> int(axis == paired)) * words[STEPS]
            parameters = {n: p + group.to("int64") * words[n] for n, p in parameters.items()}
        size, block, *steps = (axes[last * WORDS + n] for n in range(WORDS))

        def step(column: Value) -> None:
            at, count = simd.constant(range(lanes), "int64") + column, size - column
            code = simd.gather(codes, (at >> int(last == paired)) * steps[0], count)
            if paired is not None:
                odd = (places.get(paired, at) & 1).to("uint32")
                code = from_top_nibble(code.to("uint32") << (28 - 4 * odd), spec.code)
            groups = column_groups(at, block, index, count)
            found = {
                n: (p[0] if groups is None else simd.gather(p, groups * steps[n - STEPS], count)).to(compute)
                for n, p in parameters.items()
            }
            simd.store(out + column, decode(code.to(compute), *map(found.get, range(STEPS + 1, WORDS))), count)

        simd.fold(0, size, lanes, step)

    types = {name: t or "uint8" for name, t in zip(("scale", "zero_point", "offset"), spec.parameters, strict=True)}

    @kernel(out=spec.floats, index="int32", codes=storage_type(spec.code), **types)
    def decode_scattered(
        row: int,
        out: Pointer,
        *,
        axes: Table,
        index: Pointer,
        codes: Pointer,
        scale: Pointer,
        zero_point: Pointer,
        offset: Pointer,
    ) -> None:
        decode_row(row, out, axes, index, codes, scale, zero_point, offset)

    return decode_scattered
