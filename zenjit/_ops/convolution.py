"""`conv2d`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from .. import _chains, _checks
from .._call import Operator, call
from .._checks import chosen_precision
from .._keys import remembered
from .._tensors.arguments import Description, arguments, as_packed, filter_arguments, read
from .._tensors.arrays import as_array, as_destination, dtype_name
from .._tensors.filters import Wanted
from .._tensors.packed import PACKABLE, PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import settings
from ..dispatch.planners import elementwise, quantization
from ..dispatch.planners.conv import direct as convolution
from ..dispatch.planners.conv import windows, winograd
from ..dispatch.planners.conv.direct import LINES, POINTWISE, TAPS, WINOGRAD, Result, Source
from ..dispatch.planners.conv.windows import Convolution
from ..dispatch.planners.elementwise import Chain
from ..dispatch.planners.gemm import packs
from ..dispatch.planners.gemm.methods import rounded
from ..dispatch.planners.gemm.packs import Weight
from ..dispatch.planners.gemm.sides import has_static_codes
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.post_ops import Step
from ..kernels.simd import FLOAT8, FLOATS
from . import sliding
from .sides import quantizes_input


@dataclass(frozen=True, eq=False)
class _Route:
    """A call's checked geometry and its path, which decides the filter's pack. Equal routes share an object."""

    conv: Convolution
    wanted: Wanted
    dynamic: bool
    weight: tuple[tuple[int, ...], str, bool]  # as the caller sees it: shape, type, and whether it is quantized


_shared = lru_cache(maxsize=4096)(_Route)


def _against_winograd(conv: Convolution, real: str, quantized: bool) -> str:
    """Why Winograd's algorithm does not apply; empty if it does."""
    down, across = conv.down, conv.across
    faults = {
        f"the filter is {down.taps}x{across.taps}": (down.taps, across.taps) != (3, 3),
        f"stride is {down.stride, across.stride}": max(down.stride, across.stride) > 1,
        f"dilation is {down.dilation, across.dilation}": max(down.dilation, across.dilation) > 1,
        f"groups is {conv.groups}": conv.groups > 1,
        "the filter is empty": not conv.inputs * conv.outputs,
        "an operand is quantized": quantized,
        "the result is float64": real != "float32",
    }
    return " and ".join(fault for fault, found in faults.items() if found)


@remembered("stride", "padding", "dilation")
def _route(
    now: settings.Settings,
    x: tuple[tuple[int, ...], np.dtype, bool, bool],
    weight: tuple[tuple[int, ...], np.dtype, bool, bool],
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    algorithm: Any,
    precision: Any,
    quantize_input: Any,
    result: Any,
) -> _Route:
    """`x` and `weight` are a shape, a type, whether it is quantized, and whether it has a zero point or a pack."""
    (x_shape, x_type, x_quantized, zero_point), (shape, weight_type, quantized, packed) = x, weight
    conv = sliding.convolution(x_shape, shape, stride, padding, dilation, groups)
    left, precision = Tensor("x", x_shape, x_type.name, x_quantized), chosen_precision(now, precision)
    dynamic = quantizes_input(quantize_input, left, Tensor("weight", shape, weight_type.name, quantized))
    real = _checks.compute_type(left.float_type if result is None else dtype_name(result))
    fault = _against_winograd(conv, real, quantized or x_quantized)
    if _checks.one_of(algorithm, "algorithm", ("auto", "direct", "winograd")) == "winograd" and fault:
        raise ValueError(
            "algorithm='winograd' needs a 3x3 float filter, float32 sums, and a stride, dilation and groups of 1, "
            f"but {fault}; use 'auto' or 'direct'"
        )
    path, tile = convolution.direct_path(now.isa, conv), 0
    if not fault and algorithm != "direct":
        judged = conv._replace(batch=1) if now.batch_invariant else conv
        pairs = now.isa.bfloat16_dot and {rounded(t.name, precision) for t in (x_type, weight_type)} == {"bfloat16"}
        if algorithm == "winograd" or winograd.is_faster(judged, packed, 1 + pairs):
            path, tile = WINOGRAD, winograd.best_tile(judged, packed)
    if (conv.down.taps if path == LINES else conv.taps) > convolution.MAX_TAPS:
        raise ValueError(f"weight's filter has {conv.taps} taps; this convolution allows {convolution.MAX_TAPS}")
    unsigned = x_quantized and x_type == np.uint8
    wanted = Wanted(path, tile, (*shape[:2], conv.inputs, conv.channels), real, precision, unsigned, zero_point)
    return _shared(conv, wanted, dynamic, (shape, weight_type.name, quantized))


def _rounded(plan: Plan, x: Operand, precision: str) -> Operand:
    narrower = rounded(x.dtype, precision)
    return x if narrower == x.dtype else elementwise.converted(plan, x, x.dtype, Chain((Step(f"round_to_{narrower}"),)))


def _source(plan: Plan, route: _Route, x: Tensor, weight: Tensor) -> Source:
    """The input as codes, where the path has integer steps for them, or else as floats."""
    wanted, shape, q = route.wanted, sliding.image_shape(x.shape), x.codes
    on_tile = wanted.path in (TAPS, POINTWISE)
    if x.plain:
        plain = x.plain if x.dtype in (*FLOATS, *FLOAT8) else elementwise.converted(plan, x.plain, wanted.real)
        if on_tile and not route.dynamic:  # the product rounds for itself
            return Source(plain.view(shape), precision=wanted.precision)
        plain = _rounded(plan, plain.view(shape), wanted.precision)
        if not route.dynamic:
            return Source(plain)
        q = windows.quantized_by_image(plan, plain)
    assert q
    if on_tile and wanted.real == "float32" and has_static_codes(q, weight):
        scale, zero = (p and p.broadcast_to((*shape[:3], 1), "x") for p in (q.scale, q.zero_point))
        return Source(q.codes.view(shape), scale, zero)
    return Source(quantization.dequantized(plan, q, wanted.real).view(shape))


def _weight(plan: Plan, route: _Route, weight: Tensor) -> Weight:
    """The pack; or a plain filter, which the tile loop packs as it goes and other paths pack first."""
    if weight.pack:
        return weight.pack
    assert weight.plain
    wanted, plain = route.wanted, weight.plain
    if plain.dtype not in PACKABLE:
        plain = elementwise.converted(plan, plain, wanted.real)
    if wanted.path not in (TAPS, POINTWISE):
        plain = _rounded(plan, plain, wanted.precision)
    elif plain.dtype == "float32" and wanted.precision != "f32":  # whatever form the input takes
        plain = elementwise.converted(plan, plain, rounded(plain.dtype, wanted.precision))
    if wanted.path == WINOGRAD:
        points = plan.temporary(winograd.filter_shape(plan.target, wanted.tile, *wanted.shape[2:]), "float32")
        winograd.transform_filter(plan, wanted.tile, plain, points)
        matrices = points.mT.view((*points.mT.shape[:-1], 1, route.conv.inputs))
    else:
        shape = convolution.matrix_shape(wanted.path, wanted.shape, route.conv.groups)
        matrices = elementwise.reshaped(plan, plain, shape).transpose(*convolution.MATRIX_AXES)
    return Weight(matrices) if wanted.path in (TAPS, POINTWISE) else packs.packed_for_call(plan, matrices, wanted.real)


def _plan(
    plan: Plan,
    route: _Route,
    packed: Description,
    layout: Description,
    steps: _chains.Steps,
    dtype: Any,
    bias: Operand | None,
    *rest: Any,
) -> None:
    conv, wanted, operands = route.conv, route.wanted, iter(rest)
    x = read("x", layout, operands)
    weight = read("weight", packed, operands)
    full = conv.batch, conv.down.out, conv.across.out, conv.channels
    out, compute = _chains.result(plan, full[-len(x.shape) :], steps, dtype, x.float_type)
    chain = _chains.chain(out.shape, steps, list(operands), bias)
    plan.shown = [(x.shape, x.dtype), route.weight[:2]]
    plan.flops = 2 * conv.products
    plan.dims = {"groups": conv.groups}
    for name, axis in (("h", conv.down), ("w", conv.across)):
        plan.dims |= {f"stride_{name}": axis.stride, f"dilation_{name}": axis.dilation}
    if not out.size:
        return
    plan.allow_in_place(*chain.operands)
    result = Result(
        out.view(full), Chain(chain.steps, tuple(o.view(full) for o in chain.operands)), wanted.real, compute
    )
    source, matrices = _source(plan, route, x, weight), _weight(plan, route, weight)
    if wanted.path == WINOGRAD:
        winograd.convolve(plan, conv, wanted.tile, source, matrices, result)
    else:
        convolution.PLANNERS[wanted.path](plan, conv, source, matrices, result)
    if not plan.name.startswith(wanted.path):
        plan.name = f"{wanted.path}_{plan.name}"


_CONV2D = Operator("conv2d", "bias x weight", _plan)


def _filter(given: Any, const_weights: Any, x: tuple[int, ...], geometry: tuple[Any, ...]) -> tuple[Any, Any]:
    """The weight as something with a shape and a type, and its pack or None."""
    weight = given if isinstance(given, PackedWeight | QuantizedArray) else as_array(given, "weight")
    try:
        return weight, as_packed(given, "weight", "conv2d", const_weights, geometry[-1])
    except ValueError:  # with the input at hand there may be more to say
        if not isinstance(weight, PackedWeight):
            sliding.convolution(x, weight.shape, *geometry)
        raise


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    post_ops: Any = (),
    algorithm: str = "auto",
    precision: Any = None,
    quantize_input: bool = False,
    const_weights: bool = False,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    """`post_ops(x cross-correlated with weight + bias)`, for `x` [N, H, W, C] or [H, W, C].

    `weight` is [KH, KW, C / groups, C_out], or with `groups == C` also [KH, KW, C, multiplier]: plain, quantized or
    from `prepack(weight, "conv2d", groups=groups)`. `padding` is an integer, (h, w), ((top, bottom), (left, right)),
    "valid" or "same". `algorithm` is "auto", "direct" or "winograd". `quantize_input` uses one scale for each image.
    The other keywords are those of `linear`.
    """
    now = settings.current()
    if type(groups) is not int or groups < 1:
        groups = _checks.integer(groups, "groups", 1)
    if type(x) is not np.ndarray and type(x) is not QuantizedArray:
        x = as_array(x, "x")
    layout, arrays = arguments(x)
    seen = (x.shape, x.dtype, True, arrays[2] is not None) if layout else (x.shape, x.dtype, False, False)
    if type(weight) is PackedWeight and weight._op == "conv2d" and weight._groups == groups and const_weights is False:
        packed = weight
    else:
        weight, packed = _filter(weight, const_weights, x.shape, (stride, padding, dilation, groups))
    kind = weight.shape, weight.dtype, bool(packed and packed._quantization), packed is not None
    result = dtype if out is None else (out if type(out) is np.ndarray else as_destination(out, "out")).dtype
    route = _route(now, seen, kind, stride, padding, dilation, groups, algorithm, precision, quantize_input, result)
    described, weights = filter_arguments(packed, route.wanted, (now, route)) if packed else (None, (weight,))
    steps, operands = _chains.resolve(post_ops)
    return call(_CONV2D, (route, described, layout, steps, dtype), out, bias, *arrays, *weights, *operands)
