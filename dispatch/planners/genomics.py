"""Planning the Custom Correlation Coefficient, on the exact integer product."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...kernels import genomics as kernels
from ...kernels.post_ops import Step
from ..program.operands import Operand
from ..program.plans import Plan
from . import checks, elementwise
from .elementwise import Chain
from .gemm import splitting
from .gemm.inputs import prepare
from .gemm.methods import Input
from .gemm.packs import Weight
from .gemm.products import Product

_CHUNK_BYTES = 1 << 26  # of both sides' counts; with their packs, the workspace stays under three times that
_LEAST_CHUNK = 1024  # fields; each chunk costs a pass over the products


class Fields(NamedTuple):
    length: int
    packed: bool  # four to a byte
    missing: bool


def chunk_fields(rows: int) -> int:
    """How many fields one call of `tally` should take, for this many rows of counts on both sides."""
    return min(max(_CHUNK_BYTES // max(rows, 1) // _LEAST_CHUNK, 1) * _LEAST_CHUNK, kernels.MAX_CHUNK)


def _counts(plan: Plan, name: str, codes: Operand, totals: Operand, fields: Fields) -> Operand:
    counts = plan.temporary((codes.shape[0] * kernels.rows_per_vector(fields.missing), fields.length), "uint4")
    task = kernels.count_bits.bind(
        codes=elementwise.contiguous(plan, codes).rows(),
        out=counts,
        totals=totals,
        fields=fields.length,
        packed=fields.packed,
        missing=fields.missing,
    )
    plan.phase(task, codes.shape[0], plan.threads_for(counts.size / 10))
    advice = "if the codes are packed four to a byte, pass fields="
    bad = totals.sliced(1, kernels.BAD, kernels.BAD + 1).view(totals.shape[:1])
    checks.require_unmarked(plan, bad, lambda row: ValueError(f"{name}[{row}] holds a code outside 0..3; {advice}"))
    return counts


def tally(
    plan: Plan,
    fields: Fields,
    left: Operand,
    right: Operand | None,
    products: Operand,
    left_totals: Operand,
    right_totals: Operand,
) -> None:
    """Add a chunk of fields to the products and the totals."""
    a = _counts(plan, "left", left, left_totals, fields)
    b = _counts(plan, "right", right, right_totals, fields) if right else a
    product = Product(plan, Input("uint4", "exact"), Weight(b.view((b.shape[0], 1, fields.length))), "int32")
    add = elementwise.epilogue(plan, "int32", "int32", products, Chain((Step("add", 1),), (products,)))
    splitting.multiply(plan, product, prepare(product, a), product.weight.matrices, add, upper=right is None)
    plan.shown = [(a.shape, a.dtype), (b.shape, b.dtype)]
    plan.dims = {"batch": 1, "m": a.shape[0], "n": b.shape[0], "k": fields.length}
    plan.flops = products.size * fields.length * (2 if right else 1)


def finish(plan: Plan, missing: bool, metric: bool, mirrored: bool, products: Any, left: Any, right: Any) -> None:
    """Make the result of the products and of both sides' totals."""
    out = plan.result((left.shape[0], right.shape[0], 2, 2), "float64" if metric else "int32", 0)
    pairs = kernels.Pairs(products, left, right, right.shape[0], mirrored, missing)
    task = kernels.finish_pairs.bind(pairs=pairs, out=out, metric=metric)
    plan.phase(task, left.shape[0], plan.threads_for(out.size))
    plan.describe(task, "the tallies follow from the products and each vector's totals")
