"""Choosing how attention reads its keys and values, and on which step."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ....kernels import simd
from ....kernels.attention import in_place, lengths, rounding
from ....kernels.formats import SCALED_INT16, Format
from ....kernels.gemm.in_place import InPlace
from ....kernels.gemm.microkernels import Microkernel
from ....kernels.gemm.rounding import LONGEST_BLOCK
from ....kernels.simd import Target, round_up
from ...program.operands import Operand
from ..gemm import methods as products
from ..gemm import packs
from ..gemm.methods import float_microkernel
from ..quantization import Quantized

_MAX_PACKED_DIM = 1024  # beyond it, one panel of keys and one of values would not fit L2
_ROWS_IN_PLACE = 16  # of a key head; beyond it, packing repays itself
# Keys to a block, and what bounds them. Blocks fix the order of the sums, so they must not depend on the caches found.
_BLOCK, _BLOCK_BYTES = rounding.LONGEST_BLOCK, 1 << 17
_DECODED_BYTES = 1 << 18  # of a block of quantized keys, and again of values: both stay in L2
_BLOCK_IN_PLACE = lengths.LEAST_PART
# For "fast": with less, rounding the keys or the softmax's weights costs more than the int16 step saves.
_ROWS_FOR_WORDS, _DIM_FOR_WORDS = 64, 32
ENDLESS = 1 << 60  # longer than any axis, with room to subtract it from an index


class Side(NamedTuple):
    """The keys, or the values."""

    x: Operand
    rounded: str  # the type that they pass through
    quantized: Quantized | None

    @property
    def dim(self) -> int:
        return self.x.shape[-1]

    @property
    def decoded_bytes(self) -> int:
        """Of one row, in scratch."""
        return self.dim * self.x.itemsize if self.quantized else 0

    def in_place(self, compute: str) -> InPlace:
        return InPlace(compute, self.x.dtype, compute, self.rounded)


class Problem(NamedTuple):
    matrices: int  # in the whole batch
    rows: int  # of each
    lag: int  # see `Sight`
    window: int
    q_type: str  # that queries pass through
    k: Side
    v: Side
    compute: str
    precision: str

    def scores(self, keys: int) -> float:
        """Roughly how many the call computes."""
        return self.matrices * self.rows * min(keys - max(min(self.lag, keys - 1), 0) / 2, self.window)

    def flops(self, keys: int) -> int:
        return round(2 * self.scores(keys) * (self.k.dim + self.v.dim))


class Method(NamedTuple):
    strip: int  # rows
    block: int  # keys
    overhang: int  # the widest run of sums that a tile may write
    a: str  # the type of the queries' copies
    scoring: Microkernel | None = None  # None where keys and values are read in place
    mixing: Microkernel | None = None


def _takes_pairs(target: Target, problem: Problem) -> bool:
    """Only queries and keys take the bfloat16 step: it would round the weights of the values to 8 bits."""
    return target.bfloat16_dot and problem.compute == "float32" and problem.q_type == problem.k.rounded == "bfloat16"


def _takes_words(target: Target, problem: Problem, batch_invariant: bool) -> bool:
    k, v = problem.k, problem.v
    roundable = {problem.q_type, k.rounded, v.rounded} <= {*products.ROUNDABLE} and problem.compute == "float32"
    if not roundable or max(k.dim, v.dim) > LONGEST_BLOCK:
        return False
    if problem.precision != "fast" or _takes_pairs(target, problem):
        return problem.precision == "int16"
    enough_rows = batch_invariant or problem.rows >= _ROWS_FOR_WORDS
    return target.word_dot and enough_rows and min(k.dim, v.dim) >= _DIM_FOR_WORDS


def _word_microkernel(target: Target, side: Side, form: Format, columns: int) -> Microkernel:
    """That of a product with a weight that is packed in this format. A shorter K might get a loop of fixed length."""
    weight = packs.Weight(side.x, packs.geometry(target, form, (columns, 1, _BLOCK)))
    rows = products.Input("float32", precision="int16")
    return products.choose(products.Problem(target, rows, weight, "float32", "float32", True)).main


def choose(target: Target, problem: Problem, batch_invariant: bool) -> Method:
    k, v, compute = problem.k, problem.v, problem.compute
    longest = max(k.dim, v.dim)
    if _takes_words(target, problem, batch_invariant):
        form = packs.format_for(target, SCALED_INT16)[0]
        scoring, mixing = (_word_microkernel(target, k, b, v.dim) for b in (form, replace(form, scales="")))
    elif longest > _MAX_PACKED_DIM or (problem.rows <= _ROWS_IN_PLACE and not batch_invariant):
        block = min(_BLOCK_IN_PLACE, _DECODED_BYTES // max(k.decoded_bytes, v.decoded_bytes, 1))
        return Method(in_place.HEIGHT, block, in_place.WIDTH * target.lanes(compute), compute)
    else:
        a = "bfloat16" if _takes_pairs(target, problem) else compute
        forms = (packs.fitted(target, packs.format_for(target, dtype)[0], v.dim) for dtype in (a, compute))
        scoring, mixing = (float_microkernel(target, b.code, b, compute) for b in forms)
    nr = scoring.b.columns
    assert (nr, scoring.height) == (mixing.b.columns, mixing.height)
    block = min(_BLOCK, round_up(_BLOCK_BYTES // (simd.itemsize(compute) * max(longest, 1)), nr))
    return Method(scoring.height, block, nr * scoring.shapes[0].panels, scoring.a, scoring, mixing)
