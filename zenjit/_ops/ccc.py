"""The Custom Correlation Coefficient of local arrays, on the exact integer product."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks, _lookalikes
from .._call import Operator, call
from .._tensors.arrays import as_array
from ..dispatch.planners import elementwise
from ..dispatch.planners.elementwise import Chain
from ..dispatch.planners.gemm import splitting
from ..dispatch.planners.gemm.inputs import prepare
from ..dispatch.planners.gemm.methods import Input
from ..dispatch.planners.gemm.packs import Weight
from ..dispatch.planners.gemm.products import Product
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels import genomics as kernels
from ..kernels import legacy
from ..kernels.post_ops import Step
from ..kernels.simd import INTEGERS, ceil_div

_CHUNK_BYTES = 1 << 26  # of both sides' counts; with their packs, the workspace stays under three times that
_LEAST_CHUNK = 1024  # fields; each chunk costs a pass over the products


def _counts(plan: Plan, codes: Operand, totals: Operand, fields: int, packed: bool, missing: bool) -> Operand:
    counts = plan.temporary((codes.shape[0] * (1 + missing), fields), "uint4")
    task = legacy.Bound(
        kernels.count_bits(plan.target, codes.dtype, packed, missing),
        codes=elementwise.contiguous(plan, codes).rows(),
        out=counts,
        totals=totals,
        fields=fields,
    )
    plan.phase(task, codes.shape[0], plan.threads_for(counts.size / 10))
    return counts


def _plan_chunk(
    plan: Plan,
    fields: int,
    packed: bool,
    missing: bool,
    left: Operand,
    right: Operand | None,
    products: Operand,
    left_totals: Operand,
    right_totals: Operand,
) -> None:
    a = _counts(plan, left, left_totals, fields, packed, missing)
    b = _counts(plan, right, right_totals, fields, packed, missing) if right else a
    product = Product(plan, Input("uint4", "exact"), Weight(b.view((b.shape[0], 1, fields))), "int32")
    finish = elementwise.epilogue(plan, "int32", "int32", products, Chain((Step("add", 1),), (products,)))
    splitting.multiply(plan, product, prepare(product, a), product.weight.matrices, finish, upper=right is None)
    plan.shown = [(a.shape, a.dtype), (b.shape, b.dtype)]
    plan.dims = {"batch": 1, "m": a.shape[0], "n": b.shape[0], "k": fields}
    plan.flops = products.size * fields * (2 if right else 1)


def _plan_finish(
    plan: Plan, missing: bool, metric: bool, mirrored: bool, products: Operand, left: Operand, right: Operand
) -> None:
    out = plan.result((left.shape[0], right.shape[0], 2, 2), "float64" if metric else "int32", 0)
    task = legacy.Bound(
        kernels.finish_pairs(plan.target, missing, metric),
        products=products,
        left=left,
        right=right,
        out=out,
        columns=right.shape[0],
        mirrored=mirrored,
    )
    plan.phase(task, left.shape[0], plan.threads_for(out.size))
    plan.describe(task, "the tallies follow from the products and each vector's totals")


_CHUNK = Operator("ccc_tally", "left right products", _plan_chunk)
_FINISH = Operator("ccc_finish", "products", _plan_finish)


def checked_fields(left: Any, right: Any, fields: Any) -> int:
    """The number of fields, for anything with a shape and a dtype."""
    count = None if fields is None else _checks.integer(fields, "fields", 0)
    for name, codes in (("left", left), ("right", left if right is None else right)):
        if codes.ndim != 2:
            raise ValueError(f"{name} has shape {codes.shape}; it must be [vectors, fields]")
        if codes.dtype.name not in (INTEGERS if count is None else ("uint8", "int8")):
            wanted = "integer codes 0..3" if count is None else "packed codes as uint8"
            raise TypeError(f"{name} has dtype {codes.dtype}; it must hold {wanted}")
        if count is not None and codes.shape[1] != ceil_div(count, 4):
            raise ValueError(
                f"fields is {count}, which packs into {ceil_div(count, 4)} bytes, but {name} has shape {codes.shape}"
            )
        if codes.shape[1] != left.shape[1]:
            raise ValueError(f"left has shape {left.shape} and right has shape {codes.shape}; their fields must match")
    count = left.shape[1] if count is None else count
    if 4 * count >= 2**31:
        raise ValueError(f"there are {count} fields, whose tallies could overflow int32; the most is {2**29 - 1}")
    return count


def pairs(left: Any, right: Any, missing: bool, fields: Any, metric: bool) -> np.ndarray:
    left, right = as_array(left, "left"), None if right is None else as_array(right, "right")
    count, per_item = checked_fields(left, right, fields), 1 if fields is None else 4
    left_totals = np.zeros((len(left), kernels.TOTALS), np.int32)
    right_totals = left_totals if right is None else np.zeros((len(right), kernels.TOTALS), np.int32)
    products = np.zeros((len(left_totals) * (1 + missing), len(right_totals) * (1 + missing)), np.int32)
    chunk = min(max(_CHUNK_BYTES // max(sum(products.shape), 1) // _LEAST_CHUNK, 1) * _LEAST_CHUNK, kernels.MAX_CHUNK)
    for start in range(0, count if products.size else 0, chunk):
        part = np.s_[:, start // per_item : (start + chunk) // per_item]
        static = min(chunk, count - start), fields is not None, missing
        call(
            _CHUNK,
            static,
            None,
            left[part],
            None if right is None else right[part],
            products,
            left_totals,
            right_totals,
        )
        for name, totals in (("left", left_totals), ("right", right_totals)):
            if totals[:, kernels.BAD].any():
                row = np.flatnonzero(totals[:, kernels.BAD])[0]
                raise ValueError(
                    f"{name}[{row}] holds a code outside 0..3; if the codes are packed four to a byte, pass fields="
                )
    for name, codes in (("left", left), ("right", right)):
        if codes is not None:
            _lookalikes.genetic_codes(codes, name, fields is not None)
    return call(_FINISH, (missing, metric, right is None), None, products, left_totals, right_totals)
