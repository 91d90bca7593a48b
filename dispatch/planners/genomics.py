"""Planning the Custom Correlation Coefficient, on the exact integer product."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...kernels.genomics import codes as coding_kernels
from ...kernels.genomics import pairs as pair_kernels
from ...kernels.genomics.codes import BAD, MAX_CHUNK, Coding
from ...kernels.post_ops import Step
from ...kernels.simd import CACHE_LINE, ceil_div, round_up
from ..program.operands import Operand, replace
from ..program.plans import Plan
from . import checks, elementwise
from .elementwise import Chain, contiguous
from .gemm import splitting
from .gemm.methods import Input
from .gemm.packs import Weight
from .gemm.products import Product
from .rowwise import each_row

_CHUNK_BYTES = 1 << 26  # of both sides' counts; with their pack, the workspace stays under twice that
_LEAST_CHUNK = 1024  # fields; each chunk costs a pass over the products
_NANOSECONDS_PER_FIELD, _NANOSECONDS_PER_PAIR = 0.1, 2


class Side(NamedTuple):
    name: str
    coding: Coding
    start: int = 0  # the number of its first vector, for errors


class Chunk(NamedTuple):
    fields: int
    first: bool  # its products are stored, and later ones added
    both: bool  # see `Pairs`


def chunk_fields(rows: int) -> int:
    """How many fields one call of `tally` should take, for this many rows of counts on both sides."""
    return min(max(_CHUNK_BYTES // max(rows, 1) // _LEAST_CHUNK, 1) * _LEAST_CHUNK, MAX_CHUNK)


def _counts(plan: Plan, chunk: Chunk, side: Side, codes: Operand, totals: Operand) -> Operand:
    """Rows that the product reads as they are: of whole runs, and an odd number of cache lines apart."""
    vectors, stride = codes.shape[0], round_up(chunk.fields, CACHE_LINE) | CACHE_LINE
    counts = plan.temporary((vectors * (1 + chunk.both), stride), "uint4")
    each_row(
        plan,
        coding_kernels.count_bits,
        vectors,
        chunk.fields * _NANOSECONDS_PER_FIELD,
        codes=contiguous(plan, codes).rows(),
        out=counts,
        stride=stride,
        totals=totals.rows(),
        fields=chunk.fields,
        coding=side.coding,
        both=chunk.both,
    )
    if not side.coding.packed:
        problem = "holds a code outside 0..3; if the codes are packed four to a byte, pass fields="
        bad = totals.sliced(0, BAD, BAD + 1)
        checks.require_unmarked(plan, bad, lambda row: ValueError(f"{side.name}[{side.start + row}] {problem}"))
    return counts.sliced(1, 0, round_up(chunk.fields, 32))


def tally(
    plan: Plan,
    chunk: Chunk,
    sides: tuple[Side, Side],
    left: Operand,
    right: Operand | None,
    products: Operand,
    left_totals: Operand,
    right_totals: Operand,
) -> None:
    """Add a chunk of fields to the products and the totals."""
    a = _counts(plan, chunk, sides[0], left, left_totals)
    b = _counts(plan, chunk, sides[1], right, right_totals) if right else a
    product = Product(plan, Input("uint4", "exact"), Weight(b.view((b.shape[0], 1, b.shape[1]))), "int32")
    assert product.row_bytes(product.geometry.depth) == a.shape[1]
    chain = Chain() if chunk.first else Chain((Step("add", 1),), (products,))
    finish = elementwise.epilogue(plan, "int32", "int32", products, chain)
    splitting.multiply(plan, product, a, product.weight.matrices, finish, upper=right is None)
    plan.shown = [((side.shape[0], chunk.fields), side.dtype) for side in (a, b)]
    plan.dims = {"batch": 1, "m": a.shape[0], "n": b.shape[0], "k": chunk.fields}
    plan.flops = products.size * chunk.fields * (2 if right else 1)


def _pairs(products: Any, left: Operand, right: Operand, both: bool, mirrored: bool = False) -> pair_kernels.Pairs:
    return pair_kernels.Pairs(products, left.rows(), right.rows(), right.shape[1], both, mirrored)


def finish(plan: Plan, both: bool, metric: bool, mirrored: bool, products: Any, left: Any, right: Any) -> None:
    """Make the result of the products and of both sides' totals."""
    out = plan.result((left.shape[1], right.shape[1], 2, 2), "float64" if metric else "int32", 0)
    task = pair_kernels.finish_pairs.bind(pairs=_pairs(products, left, right, both, mirrored), out=out, metric=metric)
    plan.phase(task, left.shape[1], plan.threads_for(out.size))
    plan.describe(task, "the tallies follow from the products and each vector's totals")


def hits(plan: Plan, both: bool, threshold: float, upper: bool, *arrays: Any) -> None:
    """See `find_hits`, whose last three arrays may be None."""
    products, left, right, counts, ends, places, values = arrays
    task = each_row(
        plan,
        pair_kernels.find_hits,
        left.shape[1],
        right.shape[1] * _NANOSECONDS_PER_PAIR,
        pairs=_pairs(products, left, right, both),
        threshold=threshold,
        upper=upper,
        counts=counts,
        ends=ends,
        places=places,
        values=values,
    )
    plan.describe(task, "each pair's metrics are compared in registers")


def missing_marks(plan: Plan, fields: int, inverted: bool, codes: Operand) -> None:
    """For each packed vector, whether it has a missing field."""
    marks, nanoseconds = plan.result(codes.shape[:1], "bool"), fields * _NANOSECONDS_PER_FIELD / 4
    arguments = {"codes": contiguous(plan, codes).rows(), "marks": marks, "fields": fields, "flip": 255 * inverted}
    plan.describe(each_row(plan, coding_kernels.mark_missing, marks.size, nanoseconds, **arguments), "one pass")


def dosages(plan: Plan, array: Operand, mask: Operand | None, bad: Operand) -> None:
    """Packed codes. `bad` marks the rows that hold something other than a dosage."""
    markers, fields = array.shape
    task = each_row(
        plan,
        coding_kernels.pack_dosages,
        markers,
        fields * _NANOSECONDS_PER_FIELD,
        dosages=contiguous(plan, array).rows(),
        mask=mask and contiguous(plan, replace(mask, dtype="uint8")).rows(),
        out=plan.result((markers, ceil_div(fields, 4)), "uint8").rows(),
        bad=bad,
        fields=fields,
    )
    plan.describe(task, "one pass")
