"""Putting a product's left side in the form that its microkernel reads."""

from __future__ import annotations

import math

from ....kernels import simd
from ....kernels.formats import Geometry, WholeWordPairs
from ....kernels.gemm import inputs as kernels
from ....kernels.gemm import rounding
from ....kernels.gemm.microkernels import WordDot
from ....kernels.lang import Kernel
from ....kernels.post_ops import Step
from ....kernels.simd import ceil_div, round_up
from ...program.fragments import FIRST_SLOT
from ...program.operands import Operand
from ...program.plans import Rowwise
from .. import elementwise
from ..elementwise import Chain
from .methods import ROUNDABLE, rounded
from .products import Product

_ROUNDED_TOGETHER = 512  # elements to an int16 scale, where a weight's own groups are shorter
_TASK_ELEMENTS = 1 << 13  # about 2 us of coding


def prepare(product: Product, x: Operand, scale: Operand | None = None, zero: Operand | None = None) -> Operand:
    """Rows of the weight's `length`, with the leading axes of `x`.

    A static input gives `scale`, and `zero` if the pack has sums, in the shape of those axes.
    """
    plan, geometry, a, m = product.plan, product.geometry, product.input, product.main
    if (a.kind == "dynamic" or (a.kind == "float" and m.integer)) and x.dtype not in ROUNDABLE:
        x = elementwise.converted(plan, x, "float32")
    values = rounded(x.dtype, a.precision)
    narrowing = Chain((Step(f"round_to_{values}"),)) if values not in (x.dtype, m.a) else Chain()
    if narrowing.steps and a.kind == "dynamic":
        x, narrowing = elementwise.converted(plan, x, "float32", narrowing), Chain()
    if product.weight.order:
        x = _reordered(product, elementwise.contiguous(plan, x), product.weight.order)
    if m.integer or a.kind == "dynamic":
        x = _coded(product, elementwise.contiguous(plan, x), scale, zero)
        if m.integer:
            return x
    x = elementwise.converted(plan, x, m.a, narrowing)
    padding = geometry.depth - x.shape[-1]
    # Rows a multiple of 4 KiB apart share the same sets of L1, which costs a wide product more than a copy does.
    crowded = x.ndim > 1 and x.shape[-2] >= m.height and x.strides[-2] and x.strides[-2] % 4096 == 0
    if crowded and geometry.columns >= plan.tuning.columns_for_spreading:
        padding += simd.CACHE_LINE // x.itemsize
    return elementwise.copied(plan, x, padding) if padding else x


def _by_rows(product: Product, kernel: Kernel, x: Operand, **arguments: object) -> None:
    plan, rows, depth = product.plan, math.prod(x.shape[:-1]), product.geometry.depth
    height = ceil_div(_TASK_ELEMENTS, max(depth, 1))
    work = Rowwise(rows, height, lambda n: kernel.bind(x=x.rows(), rows=rows, height=n, **arguments), x)
    plan.phase_by_rows(work, plan.threads_for(rows * depth / 4))


def _reordered(product: Product, x: Operand, order: Operand) -> Operand:
    depth = product.geometry.depth
    out = product.plan.temporary((*x.shape[:-1], depth), x.dtype)
    _by_rows(product, kernels.reorder_rows, x, order=order, out=out, depth=depth, word=f"int{8 * x.itemsize}")
    return out


def _largest_norm(geometry: Geometry) -> float:
    """Of a segment of a column's codes."""
    if geometry.format.code == "int16":
        return rounding.EQUAL_NORM
    return geometry.format.largest_code * math.sqrt(geometry.stretch)


def _coded(product: Product, x: Operand, scale: Operand | None, zero: Operand | None) -> Operand:
    plan, geometry, m, quantized = product.plan, product.geometry, product.main, product.weight.quantized
    group = max(quantized.layout.block[-1], 1) if quantized else geometry.group
    sharing, limit = group if product.input.kind == "dynamic" else geometry.stretch, 0.0
    if product.input.kind == "float" and isinstance(geometry.format, WholeWordPairs):
        sharing = product.method.run
        limit = rounding.norm_limit((geometry.format.largest_code + geometry.format.zero) * math.sqrt(sharing))
    elif product.input.kind == "float":
        sharing *= max(_ROUNDED_TOGETHER // sharing, 1)
        limit = rounding.norm_limit(_largest_norm(geometry))
    stored, words = geometry.format, isinstance(m, WordDot)
    shape = kernels.Runs(x.shape[-1], geometry.depth, sharing, product.method.run or group, limit)
    coding = kernels.Coding(
        m.a if m.integer else m.real,
        m.fields,
        stored.zero,
        bool(limit),
        words and stored.interleaved,
        stored.middle if "middle" in m.fields else 0,
        16 if product.method.run == 16 else 64,
    )
    key = x, scale, zero, coding, *vars(shape).values()
    if x.slot >= FIRST_SLOT and key in plan.prepared:  # a temporary may have changed since
        return plan.prepared[key]
    if m.integer:  # a cache line more keeps rows of a power of two off the same sets of L1
        out = plan.temporary((*x.shape[:-1], round_up(product.row_bytes(geometry.depth), 64) | 64), "uint8")
    else:
        out = plan.temporary((*x.shape[:-1], geometry.depth), m.real)
    _by_rows(
        product,
        kernels.code_rows,
        x,
        scales=scale and scale.rows(None),
        zeros=zero and zero.rows(None),
        out=out,
        out_stride=out.shape[-1] * out.itemsize,
        shape=shape,
        coding=coding,
    )
    plan.prepared[key] = out
    return out
