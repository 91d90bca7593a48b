"""Choosing how a product is computed: a pure function from its two sides and the tier to microkernels."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from typing import NamedTuple

from ....kernels.formats import SCALED_INT16, SHORT_RUN, ByteOctets, Format, Geometry, WholeWordPairs
from ....kernels.gemm.in_place import InPlace
from ....kernels.gemm.microkernels import (
    AlikeByteDot,
    Bfloat16Dot,
    ByteBlocks,
    ByteDot,
    FullWordDot,
    Microkernel,
    ScaledSums,
    Shape,
    ShortByteDot,
    WordDot,
)
from ....kernels.quant.codes import SMALL_INTEGERS
from ....kernels.simd import CACHE_LINE, Target, ceil_div
from . import packs
from .packs import Weight

ROUNDABLE = ("float32", "bfloat16", "float16")  # to int16; float64 keeps its precision
_ROUNDED = {"bf16": "bfloat16", "f16": "float16"}
# For "fast": with less, rounding the input or scaling the sums costs more than the int16 step saves.
_LEAST_DEPTH, _LEAST_COLUMNS = 48, 48
_ROWS_TO_REPAY_ROUNDING = 96  # of a weight that has no pack
_RUN_OF_WHOLE_WORDS = 32  # the input's codes then keep 12 bits, for the usual error


def rounded(dtype: str, precision: str) -> str:
    """The float type that an operand's values have once `precision` has had its way."""
    return _ROUNDED.get(precision, dtype) if dtype == "float32" else dtype


def settled(target: Target, precision: str, dtype: str, columns: int, depth: int) -> str:
    """What "fast" means for a weight of this type and shape. Other precisions mean themselves."""
    if precision != "fast":
        return precision
    if dtype == "bfloat16" and target.bfloat16_dot:
        return "bf16"
    return "int16" if target.word_dot and columns >= _LEAST_COLUMNS and depth >= _LEAST_DEPTH else "f32"


def for_rows(precision: str, packed: bool, rows: int, invariant: bool) -> str:
    """Where too few rows use a plain weight to repay rounding it in each call, "fast" is float32."""
    return "f32" if precision == "fast" and not (packed or invariant or rows >= _ROWS_TO_REPAY_ROUNDING) else precision


def packed_type(dtype: str, precision: str) -> str:
    """What a weight of this type is packed as, for a settled precision."""
    return SCALED_INT16 if precision == "int16" and dtype in ROUNDABLE else rounded(dtype, precision)


class Input(NamedTuple):
    """What a product needs to know of its left side."""

    dtype: str
    # "float"; "dynamic", floats quantized on the fly; "static", codes with a scale for each row; "exact", integers
    kind: str = "float"
    precision: str = "f32"


class Problem(NamedTuple):
    target: Target
    a: Input
    weight: Weight
    sums: str  # the type that the epilogue gets: float32 or float64, or for exact products an integer
    real: str  # of float arithmetic
    invariant: bool  # a row's bits must not depend on the number of rows

    @property
    def takes_words(self) -> bool:
        """Whether float rows are rounded to int16."""
        wanted = self.a.kind == "float" and self.a.precision == "int16" and self.real == "float32"
        packed = self.weight.packed
        return wanted and (bool(packed.format.partner) if packed else self.weight.data.dtype in ROUNDABLE)

    @property
    def takes_pairs(self) -> bool:
        bfloat16 = rounded(self.a.dtype, self.a.precision) == "bfloat16" and self.a.kind == "float"
        return bfloat16 and self.real == "float32" and self.target.bfloat16_dot


class Method(NamedTuple):
    geometry: Geometry  # of the pack, or of the blocks that a weight without one is packed to
    main: Microkernel  # if its format is not the pack's, each block is first decoded into scratch
    why: str
    # For up to `few` rows, which read the weight as it is stored.
    direct: Microkernel | InPlace | None = None
    few: int = 0
    same_bits: bool = True  # else the choice must go by the whole matrix's rows, and not by one task's
    run: int = 0  # elements whose integer sums are scaled together


def for_call(target: Target, a: Input, weight: Weight, rows: int, invariant: bool) -> Input:
    """The input with its precision settled. `rows` is how many use each matrix."""
    *_, columns, _, depth = weight.shape
    precision = for_rows(a.precision, bool(weight.packed), rows, invariant)
    stored = weight.packed.format.code if weight.packed else weight.data.dtype
    return a._replace(precision=settled(target, precision, stored, columns, depth))


def choose(problem: Problem) -> Method:
    packed = problem.weight.packed
    if problem.weight.quantized:
        why = "scales change along K too often to pack, so the weight is decoded a block at a time into L2"
        return _fetching(problem, problem.real, why)
    if not packed and problem.takes_words:
        geometry = packs.geometry(
            problem.target, packs.format_for(problem.target, SCALED_INT16)[0], problem.weight.shape
        )
        return _for_integers(problem, geometry)._replace(
            why="both sides are rounded to int16, the weight a block at a time"
        )
    if not packed:
        return _for_plain(problem)
    if problem.takes_words:
        return _for_integers(problem, packed)
    if problem.a.kind != "float" and problem.real == "float32" and packed.format.partner:
        return _for_integers(problem, packed)
    return _for_floats(problem, packed)


def _shapes(target: Target, b: Format, real: str, mr: int, scaling: bool = False) -> tuple[Shape, ...]:
    """Other heights run on the next tile. `scaling` keeps each panel's scales in registers too."""
    tiling, vectors = packs.tiling_for(target, b), b.columns // target.lanes(real)
    if vectors > tiling.panel_vectors:  # float64 sums for a narrower weight's panels
        mr = 2
    sums = tiling.sums_in_flight // 2 if scaling else tiling.sums_in_flight
    # A few rows of a float weight wait for memory, but those of a quantized one for arithmetic, so none may be idle.
    heights = (1, 2, 3, 4, 5) if b.scales else (1, 2, 4)
    return tuple(Shape(rows, max(1, sums // (rows * vectors))) for rows in (*(n for n in heights if n < mr), mr))


def float_microkernel(
    target: Target, a: str, b: Format, sums: str, mr: int = 0, scales_sums: bool = False
) -> Microkernel:
    """For rows of this type, which is bfloat16 only for the dot step. By default it is as tall as registers allow."""
    tiling, real = packs.tiling_for(target, b), "float64" if a == "float64" else "float32"
    shapes = _shapes(target, b, real, mr or tiling.mr, scaling=bool(b.scales) and not scales_sums)
    kind = ScaledSums if scales_sums else Bfloat16Dot if a == b.code == "bfloat16" else Microkernel
    return kind(a, b, sums, shapes, tiling.unroll if a == b.code else max(tiling.unroll // b.unit, 1))


def _fetching(problem: Problem, a: str, why: str) -> Method:
    """For a weight that has no pack."""
    geometry = packs.geometry(problem.target, packs.format_for(problem.target, a)[0], problem.weight.shape)
    return Method(geometry, float_microkernel(problem.target, a, geometry.format, problem.sums), why)


def _for_plain(problem: Problem) -> Method:
    matrices = problem.weight.data
    values = rounded(matrices.dtype, problem.a.precision)
    a = "bfloat16" if values == "bfloat16" and problem.takes_pairs else problem.real
    method = _fetching(problem, a, "the weight is packed a block at a time into L2")
    if method.geometry.taps != 1 or problem.a.kind == "exact" or problem.invariant:
        return method
    tiling = packs.tiling_for(problem.target, method.main.b)
    few = tiling.rows_in_place
    if matrices.is_contiguous(-1):
        few = min(few, ceil_div(matrices.shape[-1], tiling.depth_for_a_dot))
    types = InPlace(a, matrices.dtype, problem.real, values if values != matrices.dtype else "")
    return method._replace(direct=types, few=few, same_bits=False)


def _unpacking(packed: Geometry, main: Microkernel, why: str) -> Method:
    return Method(packed, main, f"{why}, and decoded to {main.b.code} a block at a time into L2")


def _for_floats(problem: Problem, packed: Geometry) -> Method:
    target, stored, sums, why = problem.target, packed.format, problem.sums, "the weight is packed"
    pairs = problem.takes_pairs and (stored.code == "bfloat16" or (stored.unit > 1 and bool(stored.scales)))
    a = "bfloat16" if pairs else problem.real
    if stored.code in (a, "float16") or problem.real == "float64":
        return Method(packed, float_microkernel(target, a, stored, sums), why)
    wide = replace(packs.format_for(target, a)[0], columns=stored.columns)
    method, tiling = _unpacking(packed, float_microkernel(target, a, wide, sums), why), packs.tiling_for(target, stored)
    if pairs and problem.invariant:
        return method
    mr, few = tiling.decoding_mr, tiling.rows_for_decoding
    if stored.code == "bfloat16":
        mr, few = tiling.widening_mr, tiling.rows_for_bfloat16
    scales_sums = (
        target.float_lookup
        and bool(stored.scales)
        and not (stored.offsets or stored.multipliers or pairs or problem.invariant)
    )
    if scales_sums and stored.bits == 4:
        few = tiling.rows_for_scaled_sums
    direct = float_microkernel(target, a, stored, sums, mr, scales_sums)
    return method._replace(direct=direct, few=few, same_bits=not pairs and not scales_sums)


def _short_run(largest: int, stretch: int) -> int:
    """For products up to this size, summed in int16. A lane adds two in each step, and a step takes four elements."""
    steps = (2**15 - 1) // (2 * largest)
    return steps and min(stretch, 2 ** int(math.log2(4 * steps)))


def _is_whole(packed: Geometry, run: int) -> bool:
    return packed.stretch % run == 0 == packed.depth % run


def _integer_step(problem: Problem, packed: Geometry) -> tuple[type[Microkernel], str, int, int]:
    """The kind of microkernel, the type of A's codes, the longest run whose sums cannot overflow, and the weight's
    code that those count from."""
    a, stored, stretch = problem.a, packed.format, packed.stretch
    if a.kind == "float":  # its rounding sees to that
        whole = isinstance(stored, WholeWordPairs)
        return FullWordDot, "int16", math.gcd(stretch, _RUN_OF_WHOLE_WORDS) if whole else stretch, 0
    largest = SMALL_INTEGERS["int8" if a.kind == "dynamic" else a.dtype] * stored.largest_code
    safe = min(stretch, 2 ** int(math.log2((2**31 - 1) // largest)))
    if a.kind == "static" and a.dtype == "int16":
        return FullWordDot, "int16", safe, 0
    code = "uint8" if a.dtype == "uint8" and a.kind != "dynamic" else "int8"
    words = WordDot, "int16", safe, 0
    if problem.target.alike_bytes and stored.partner == "int8" and (stored.code == code or stored.largest_code < 128):
        return AlikeByteDot, code, stretch, 0
    if stored.partner == "int16" or (code == "uint8" and stored.largest_code > 128):  # neither side is signed
        return words
    if problem.target.byte_dot:
        return ByteDot, code, stretch, 0
    run, middle = _short_run(largest, stretch), 0
    if 0 < run < stretch and stored.middle and a.kind == "dynamic":  # whose codes stop at -127
        longer = _short_run(127 * stored.middle, stretch)
        if run < SHORT_RUN or _is_whole(packed, longer):  # else whole short runs are faster
            run, middle = longer, stored.middle
    return words if run < (stretch if stored.parts > 1 else stored.unit) else (ShortByteDot, code, run, middle)


def _for_integers(problem: Problem, packed: Geometry) -> Method:
    target, a, stored = problem.target, problem.a, packed.format
    why = f"{'the input is rounded to int16' if a.kind == 'float' else 'both sides are integers'}; the weight is packed"
    tiling, (kind, code, run, middle) = packs.tiling_for(target, stored), _integer_step(problem, packed)
    wanted = {
        "scale": a.kind != "exact",
        "zero": stored.sums,
        "sum": stored.zeros,
        "total": stored.offsets,
        "start": stored.zero != middle,
        "middle": middle,
    }
    fields, wide = tuple(name for name, used in wanted.items() if used), stored.widened(code)
    # Short runs end so often that their loop is worth unrolling whole.
    short = run in (16, SHORT_RUN) or (kind is ShortByteDot and run == 2 * SHORT_RUN)
    whole = short and _is_whole(packed, run)
    tallest = tiling.short_run_mr if whole else tiling.mr

    def microkernel(b: Format, mr: int, kind: type[Microkernel] = kind) -> Microkernel:
        m = kind(code, b, problem.sums, _shapes(target, b, "float32", mr), 1, whole, fields)
        return replace(m, unroll=run // b.unit if whole else max(tiling.unroll // m.steps, 1))

    if kind is AlikeByteDot and target.byte_blocks and _is_whole(packed, ByteOctets.unit):
        main, few = microkernel(ByteOctets(**asdict(wide)), tiling.decoding_mr, ByteBlocks), tiling.rows_for_decoding
    elif wide == stored:
        return Method(packed, microkernel(stored, tallest), why, run=run)
    elif whole and kind is ByteDot and target.vector_bytes == CACHE_LINE and stored.bits == 4:
        # Unpacked, this tile would wait for L2.
        return Method(packed, microkernel(stored, tiling.decoding_mr), f"{why}, and decoded in registers", run=run)
    else:
        # Words have room for a sign, so they lose their zero as they are unpacked, which saves a step in each run.
        main = microkernel(replace(wide, zero=0) if code == "int16" else wide, tallest)
        one_plane = stored.bits.bit_count() == 1  # two take three times the steps to decode
        few = tiling.rows_for_nibbles if one_plane else tiling.rows_for_decoding
    # It serves many rows, so only a last strip is short, and tiles for that would not repay their compiling.
    shapes = tuple(dict.fromkeys(map(main.shape_for, (2, 4, main.height))))
    method = _unpacking(packed, replace(main, shapes=shapes), why)
    return method._replace(direct=microkernel(stored, tiling.decoding_mr), few=few, run=run)
