"""From the two sides of a product, of any kind, to the way it is computed.

`op` says how the weight's axes lie, and `dynamic` that the input is quantized on the fly.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ....kernels.quant.codes import SMALL_INTEGERS
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise, quantization
from ..elementwise import Chain
from ..quantization import Quantized
from ..tensors import Tensor
from . import narrow, small, splitting
from .inputs import prepare
from .methods import Input
from .products import Product


def has_static_codes(x: Quantized, weight: Tensor) -> bool:
    """Whether a quantized input's codes can go to the integer step as they are: it needs one scale to a row."""
    packed = weight.pack.packed if weight.pack else None
    if not (packed and weight.quantized and packed.format.partner and x.layout.code in ("int8", "uint8", "int16")):
        return False
    if x.layout.code == "int16" and x.zero_point:  # the pack's sums are of segments, which its runs would cut
        return False
    if x.layout.code == packed.format.code == "int16":  # even two such products can pass int32
        return False
    per_row = x.scale.shape[-1] == 1 and all(
        b == 1 or b >= n for b, n in zip(x.layout.block, x.layout.shape, strict=True)
    )
    return per_row and not x.offset and not x.group_index and (x.zero_point is None or bool(packed.format.sums))


def float_product(
    plan: Plan, x: Tensor, weight: Tensor, op: str, compute: str, precision: str, dynamic: bool, uses: int = 1
) -> tuple[Product, Operand]:
    """The product of these sides with sums of type `compute`, and the rows of `x` prepared for it.

    Each row meets `uses` of the weight's matrices.
    """
    if x.codes and compute == "float32" and has_static_codes(x.codes, weight):
        product = Product(plan, Input(x.dtype, "static"), weight.weight(op), compute)
        scale, zero = (
            p and replace(p, shape=p.shape[:-1], strides=p.strides[:-1]).broadcast_to(x.shape[:-1], x.name)
            for p in (x.codes.scale, x.codes.zero_point)
        )
        return product, prepare(product, x.codes.codes, scale, zero)
    rows = quantization.dequantized(plan, x.codes, compute) if x.codes else x.plain
    assert rows
    a, matrices = Input(rows.dtype, "dynamic" if dynamic else "float", precision), weight.weight(op)
    product = Product(plan, a, matrices, compute, uses * math.prod(rows.shape[:-1]) // max(matrices.matrices.size, 1))
    return product, prepare(product, rows)


def exact_sums(x: Tensor, weight: Tensor) -> str:
    """The type that holds any sum of products of two sides of small integers."""
    return "int32" if x.shape[-1] * SMALL_INTEGERS[x.dtype] * SMALL_INTEGERS[weight.dtype] < 2**31 else "int64"


def any_product(
    plan: Plan, x: Tensor, weight: Tensor, op: str, compute: str, precision: str, dynamic: bool
) -> tuple[Product, Operand]:
    """`float_product`, or the exact one if both sides are small integers."""
    if not (x.plain and x.is_small_integer and weight.is_small_integer):
        return float_product(plan, x, weight, op, compute, precision, dynamic)
    product = Product(plan, Input(x.dtype, "exact", precision), weight.weight(op), exact_sums(x, weight))
    return product, prepare(product, x.plain)


def _own_matrices(matrices: Operand, batch: tuple[int, ...]) -> Operand:
    """Without the trailing batch axes that share one matrix. Those join M, so that it is read once for all of them."""
    shape = (1,) * (len(batch) - matrices.ndim) + matrices.shape
    while shape and shape[-1] == 1:
        shape = shape[:-1]
    return matrices.view(shape).broadcast_to(batch[: len(shape)], "weight")


def multiply(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    op: str,
    out: Operand,
    chain: Chain,
    compute: str,
    precision: str,
    dynamic: bool,
) -> None:
    """A whole `linear` or `matmul`. `out` and the chain's operands are [..., M, N], and not empty."""
    if x.plain and weight.is_float and precision != "int16":
        matrices = weight.weight(op)
        if narrow.suits(plan, x.plain, matrices):
            narrow.multiply(plan, x.plain, matrices, out, compute, chain, "f32" if precision == "fast" else precision)
            return
        if small.suits(plan, x.plain, matrices, out, precision):
            small.multiply(plan, x.plain, matrices, out, compute, chain)
            return
    product, rows = any_product(plan, x, weight, op, compute, precision, dynamic)
    finish = elementwise.epilogue(plan, product.sums, compute, out, chain)
    rows = rows.view((1,) * (2 - rows.ndim) + rows.shape).broadcast_to((*out.shape[:-1], rows.shape[-1]), x.name)
    splitting.multiply(plan, product, rows, _own_matrices(product.weight.matrices, out.shape[:-2]), finish)
