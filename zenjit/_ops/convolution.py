"""`conv2d`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _chains, _checks
from .._call import Operator, call
from .._checks import chosen_precision
from .._keys import remembered
from .._tensors.arguments import Description, arguments, as_packed, filter_arguments, read
from .._tensors.arrays import as_array, as_destination, dtype_name
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.machine import settings
from ..dispatch.planners.conv import convolution, methods
from ..dispatch.planners.conv.direct import Result
from ..dispatch.planners.conv.methods import Method
from ..dispatch.planners.elementwise import Chain
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from . import sliding
from .sides import quantizes_input


@remembered("stride", "padding", "dilation")
def _method(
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
) -> Method:
    """`x` and `weight` are a shape, a type, whether it is quantized, and whether it has a zero point or a pack."""
    (x_shape, x_type, x_quantized, zero_point), (shape, weight_type, quantized, packed) = x, weight
    conv = sliding.convolution(x_shape, shape, stride, padding, dilation, groups)
    left, precision = Tensor("x", x_shape, x_type.name, x_quantized), chosen_precision(now, precision)
    dynamic = quantizes_input(quantize_input, left, Tensor("weight", shape, weight_type.name, quantized))
    real = _checks.compute_type(left.float_type if result is None else dtype_name(result))
    problem = methods.Problem(
        conv, x_type.name, weight_type.name, real, precision, x_quantized, zero_point, dynamic, quantized, packed
    )
    algorithm = _checks.one_of(algorithm, "algorithm", ("auto", "direct", "winograd"))
    return methods.choose(now.isa, problem, algorithm, now.batch_invariant)


def _plan(
    plan: Plan,
    method: Method,
    packed: Description,
    layout: Description,
    steps: _chains.Steps,
    dtype: Any,
    bias: Operand | None,
    *rest: Any,
) -> None:
    conv, operands = method.problem.conv, iter(rest)
    x = read("x", layout, operands)
    weight = read("weight", packed, operands)
    full = conv.batch, conv.down.out, conv.across.out, conv.channels
    out, compute = _chains.result(plan, full[-len(x.shape) :], steps, dtype, x.float_type)
    chain = _chains.chain(out.shape, steps, list(operands), bias)
    plan.shown = [(x.shape, x.dtype), (weight.shape, method.problem.weight)]
    plan.flops = 2 * conv.products
    plan.dims = {"groups": conv.groups}
    for name, axis in (("h", conv.down), ("w", conv.across)):
        plan.dims |= {f"stride_{name}": axis.stride, f"dilation_{name}": axis.dilation}
    if not out.size:
        return
    plan.allow_in_place(*chain.operands)
    chain = Chain(chain.steps, tuple(o.view(full) for o in chain.operands))
    convolution.convolve(plan, method, x, weight, Result(out.view(full), chain, method.problem.real, compute))


_CONV2D = Operator("conv2d", "bias x weight", _plan)


def _filter(given: Any, const_weights: Any, x: Any, geometry: tuple[Any, ...]) -> tuple[Any, Any]:
    """The weight as something with a shape and a type, and its pack or None."""
    weight = given if isinstance(given, PackedWeight | QuantizedArray) else as_array(given, "weight")
    try:
        packed = as_packed(given, "weight", "conv2d", const_weights, geometry[-1], x)
    except ValueError:  # with the input at hand there may be more to say
        if not isinstance(weight, PackedWeight):
            sliding.convolution(x.shape, weight.shape, *geometry)
        raise
    return weight if packed else as_array(weight, "weight"), packed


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
        weight, packed = _filter(weight, const_weights, x, (stride, padding, dilation, groups))
    kind = weight.shape, weight.dtype, bool(packed and packed._quantization), packed is not None
    result = dtype if out is None else (out if type(out) is np.ndarray else as_destination(out, "out")).dtype
    method = _method(now, seen, kind, stride, padding, dilation, groups, algorithm, precision, quantize_input, result)
    described, weights = filter_arguments(packed, method, (now, method)) if packed else (None, (weight,))
    steps, operands = _chains.resolve(post_ops)
    return call(_CONV2D, (method, described, layout, steps, dtype), out, bias, *arrays, *weights, *operands)
