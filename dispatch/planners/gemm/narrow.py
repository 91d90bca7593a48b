"""Float products with so few columns that the sides change places: the input streams past the weight, where it lies.

A matrix times a vector would otherwise fill one lane of each panel.
"""

from __future__ import annotations

import math

from ....kernels.simd import FLOATS, Target
from ...machine import tuning
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..elementwise import Chain
from . import packs, splitting
from .inputs import prepare
from .methods import Input
from .packs import Weight
from .products import Product


def narrow_columns(target: Target) -> int:
    """Up to this many columns, any input changes places: half of a slim panel, but no less than on AVX2."""
    return max(target.lanes(), 8)


def _stacked(x: Operand, weight: Weight) -> Operand:
    """[..., M, K], with all rows in one matrix if they share one weight and their strides allow it."""
    flat = math.prod(weight.shape[:-3]) == 1 and x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))
    return flat or x.view((1,) * (2 - x.ndim) + x.shape)


def suits(plan: Plan, x: Operand, weight: Weight) -> bool:
    stored = weight.packed.format.code if weight.packed else weight.data.dtype
    if plan.settings.batch_invariant or not x.size or x.dtype not in FLOATS or stored not in FLOATS:
        return False
    *stack, columns, _, depth = weight.shape
    x, tiling = _stacked(x, weight), tuning.tiling(plan.target)
    narrow = narrow_columns(plan.target)
    if x.is_contiguous(-1):
        most = min(narrow, depth // tiling.depth_for_a_dot)
    else:  # turning the sums then replaces turning a larger input
        most = min(tiling.narrow_if_turned, depth // 4) if x.step(-2) == 1 else 0
    if weight.packed:
        most = min(most, narrow) if math.prod(stack) == 1 else 0
    return 0 < columns <= min(most, x.shape[-2] // 4)


def _columns(plan: Plan, weight: Weight) -> Operand:
    """The weight as plain [..., N, K]."""
    packed = weight.packed
    if not packed:
        return weight.data.view((*weight.shape[:-2], weight.shape[-1]))
    return packs.unpacked(plan, weight, (packed.columns, packed.length), packed.format.code)


def multiply(plan: Plan, x: Operand, weight: Weight, out: Operand, compute: str, chain: Chain, precision: str) -> None:
    """`out` and the chain's operands are [..., M, N]."""
    x, columns = _stacked(x, weight), _columns(plan, weight)
    (m, k), n = x.shape[-2:], out.shape[-1]
    batch = out.shape[:-2] if m == out.shape[-2] else ()
    product = Product(plan, Input(columns.dtype, "float", precision), Weight(x.view((*x.shape[:-1], 1, k))), compute)
    rows = prepare(product, columns if batch else columns.view((n, k)))
    sums = plan.temporary((*batch, n, m), compute)
    finish = elementwise.epilogue(plan, compute, compute, sums)
    matrices = product.weight.matrices.broadcast_to(batch, "")
    splitting.multiply(plan, product, rows.broadcast_to((*batch, n, rows.shape[-1]), ""), matrices, finish)
    plan.why = f"few columns, so the sides change places: {plan.why}"
    elementwise.apply(plan, sums.mT.view(out.shape), out, compute, chain)
