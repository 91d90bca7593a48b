"""Planning a convolution: getting both sides into the forms that its method reads, and handing them to its path."""

from __future__ import annotations

from itertools import cycle

from ....kernels.post_ops import Step
from ....kernels.quant.codes import LIMITS, SMALL_INTEGERS
from ....kernels.simd import FLOAT8, FLOATS
from ...program.operands import Operand, replace
from ...program.plans import Plan
from .. import elementwise, quantization
from ..elementwise import Chain
from ..gemm import packs
from ..gemm.methods import rounded
from ..gemm.packs import Weight
from ..gemm.sides import has_static_codes
from ..tensors import Tensor
from . import direct, stencil, transposed, windows, winograd
from .direct import Result, Source
from .methods import (
    DEPTHWISE,
    LINES,
    MATRIX_AXES,
    POINTWISE,
    STENCIL,
    TAPS,
    WINOGRAD,
    Method,
    Transposition,
    matrix_shape,
)

_DIRECT = {
    POINTWISE: direct.pointwise,
    TAPS: direct.over_taps,
    LINES: direct.over_lines,
    DEPTHWISE: direct.depthwise,
    STENCIL: stencil.convolve,
}


def _rounded(plan: Plan, x: Operand, precision: str) -> Operand:
    narrower = rounded(x.dtype, precision)
    return x if narrower == x.dtype else elementwise.converted(plan, x, x.dtype, Chain((Step(f"round_to_{narrower}"),)))


def _source(plan: Plan, method: Method, x: Tensor, weight: Tensor) -> Source:
    """The input as codes, where the path has integer steps for them, or else as floats."""
    problem, conv, q = method.problem, method.problem.conv, x.codes
    shape = conv.batch, conv.down.size, conv.across.size, x.shape[-1]
    if x.plain:
        plain = x.plain if x.dtype in (*FLOATS, *FLOAT8) else elementwise.converted(plan, x.plain, problem.real)
        if method.on_tile and not problem.dynamic:  # the product rounds for itself
            return Source(plain.view(shape), precision=problem.precision)
        plain = _rounded(plan, plain.view(shape), problem.precision)
        if not problem.dynamic:
            return Source(plain)
        q = windows.quantized_by_image(plan, plain)
    assert q
    if method.on_codes or (method.on_tile and problem.real == "float32" and has_static_codes(q, weight)):
        scale, zero = (
            p and p.broadcast_to((*q.codes.shape[:-1], 1), "x").view((*shape[:3], 1)) for p in (q.scale, q.zero_point)
        )
        return Source(q.codes.view(shape), scale, zero)
    precision = "int16" if problem.precision == "int16" else "f32"  # a quantized operand is not rounded to other floats
    return Source(quantization.dequantized(plan, q, problem.real).view(shape), precision=precision)


def _weight(plan: Plan, method: Method, weight: Tensor) -> Weight:
    """The pack; or a plain filter, which the tile loop packs as it goes and other paths pack first."""
    if weight.pack:
        return weight.pack
    assert weight.plain
    problem, conv, plain = method.problem, method.problem.conv, weight.plain
    if problem.combs:
        offset, sizes, strides = transposed.filter_view(plain.shape, plain.strides, conv.groups, *problem.combs)
        own = replace(plain, shape=sizes, strides=strides, offset=plain.offset + offset)
        plain = elementwise.reshaped(plan, own, conv.filter_shape)
    if plain.dtype not in (*FLOATS, *LIMITS, *SMALL_INTEGERS):
        plain = elementwise.converted(plan, plain, problem.real)
    if not method.on_tile:
        plain = _rounded(plan, plain, problem.precision)
    elif rounded(plain.dtype, problem.precision) != plain.dtype:  # whatever form the input takes
        plain = elementwise.converted(plan, plain, rounded(plain.dtype, problem.precision))
    if method.path == WINOGRAD:
        points = plan.temporary(winograd.filter_shape(plan.target, method.tile, conv.inputs, conv.channels), "float32")
        winograd.transform_filter(plan, method.tile, plain, points)
        matrices = points.mT.view((*points.mT.shape[:-1], 1, conv.inputs))
    else:
        shape = matrix_shape(method.path, conv.filter_shape, conv.groups)
        matrices = elementwise.reshaped(plan, plain, shape).transpose(*MATRIX_AXES)
    return Weight(matrices) if method.on_tile else packs.packed_for_call(plan, matrices, problem.real)


def _on_path(plan: Plan, method: Method, source: Source, weight: Tensor, result: Result) -> None:
    conv, matrices = method.problem.conv, _weight(plan, method, weight)
    if method.path == WINOGRAD:
        winograd.convolve(plan, conv, method.tile, source, matrices, result)
    else:
        _DIRECT[method.path](plan, conv, source, matrices, result)
    if not plan.name.startswith(method.path):
        plan.name = f"{method.path}_{plan.name}"


def convolve(plan: Plan, method: Method, x: Tensor, weight: Tensor, result: Result) -> None:
    _on_path(plan, method, _source(plan, method, x, weight), weight, result)


def transpose(plan: Plan, method: Transposition, x: Tensor, weights: list[Tensor], result: Result) -> None:
    """`weights` has each part's pack, or the one plain weight."""
    whole, out, chain = method.problem.conv, result.out, result.chain
    if transposed.leaves_gaps(whole):
        zeros = windows.zeros(plan, 4 * whole.channels).sliced(2, 0, whole.channels).view((whole.channels,))
        filled = elementwise.apply(plan, zeros.broadcast_to(out.shape, ""), out, result.compute, chain)
        plan.describe(filled, "no tap lands on the result")
    else:
        plan.allow_in_place(*chain.operands)
    sources: dict[tuple[bool, str], Source] = {}
    for (part, own), weight in zip(method.parts, cycle(weights)):
        if (form := (own.on_tile, own.problem.precision)) not in sources:
            sources[form] = _source(plan, own, x, weight)
        views = zip(*(transposed.outputs_of(whole, part, array) for array in (out, *chain.operands)), strict=True)
        first, *others = (result._replace(out=o, chain=Chain(chain.steps, tuple(rest))) for o, *rest in views)
        _on_path(plan, own, sources[form], weight, first._replace(others=tuple(others)))
    plan.why = f"{len(method.parts)} plain convolutions fill the result in turn; {plan.why}"
