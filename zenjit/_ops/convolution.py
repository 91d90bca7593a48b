"""`conv2d` and `conv1d`, and what `conv_transpose2d` shares with them."""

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
from ..dispatch.planners.conv.methods import Method, Problem
from ..dispatch.planners.conv.windows import Convolution
from ..dispatch.planners.elementwise import Chain
from ..dispatch.planners.tensors import Tensor
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.quant.codes import LIMITS
from . import sliding
from .sides import quantizes_input

# A shape and a type; whether it is quantized; whether it has a zero point, or a pack; and its half of `scaled_once`.
Kind = tuple[tuple[int, ...], np.dtype, bool, bool, bool]


def sides(op: str, x: Any, weight: Any, groups: int, const_weights: Any, dtype: Any, out: Any) -> tuple[Any, ...]:
    """The description and arrays of `x`; the weight, and its pack or None; both kinds, and the result's given type."""
    if type(x) is not np.ndarray and type(x) is not QuantizedArray:
        x = as_array(x, "x")
    layout, arrays = arguments(x)
    seen = (
        x.shape,
        x.dtype,
        bool(layout),
        bool(layout) and arrays[2] is not None,
        bool(layout) and _is_even(layout.code, *arrays[1:4]),
    )
    if type(weight) is PackedWeight and weight._op == op and weight._groups == groups and const_weights is False:
        packed = weight
    else:
        weight, packed = _filter(op, weight, const_weights, x, groups)
    kind = (
        weight.shape,
        weight.dtype,
        bool(packed and packed._quantization),
        packed is not None,
        bool(packed and packed._by_column),
    )
    result = dtype if out is None else (out if type(out) is np.ndarray else as_destination(out, "out")).dtype
    return layout, arrays, weight, packed, (seen, kind, result)


def _is_even(code: str, scale: Any, zero: Any, offset: Any) -> bool:
    """Whether an input is bytes with one scale, and a code that is known to stand for 0."""
    if code not in ("int8", "uint8") or scale.size != 1 or offset is not None:
        return False
    if type(zero) is not np.ndarray:
        return zero is None
    return zero.dtype.kind in "iu" and LIMITS[code][0] <= zero.item() <= LIMITS[code][1]


def _filter(op: str, given: Any, const_weights: Any, x: Any, groups: int) -> tuple[Any, Any]:
    """The weight as something with a shape and a type, and its pack or None."""
    weight = given if isinstance(given, PackedWeight | QuantizedArray) else as_array(given, "weight")
    try:
        packed = as_packed(given, "weight", op, const_weights, groups, x)
    except ValueError:  # with the input at hand there may be more to say
        if op == "conv2d" and not isinstance(weight, PackedWeight):
            sliding.convolution(x.shape, weight.shape, 1, "same", 1, groups)
        raise
    return weight if packed else as_array(weight, "weight"), packed


def problem_of(
    now: settings.Settings, conv: Convolution, x: Kind, weight: Kind, result: Any, precision: Any, quantize_input: Any
) -> Problem:
    (x_shape, x_type, x_quantized, zero_point, even), (shape, weight_type, quantized, packed, by_column) = x, weight
    left, precision = Tensor("x", x_shape, x_type.name, x_quantized), chosen_precision(now, precision)
    dynamic = quantizes_input(quantize_input, left, Tensor("weight", shape, weight_type.name, quantized))
    real = _checks.compute_type(left.float_type if result is None else dtype_name(result))
    return Problem(
        conv,
        x_type.name,
        weight_type.name,
        real,
        precision,
        x_quantized,
        zero_point,
        dynamic,
        quantized,
        packed,
        by_column and (even or dynamic),
    )


def checked_algorithm(algorithm: Any) -> str:
    return _checks.one_of(algorithm, "algorithm", ("auto", "direct", "winograd"))


def declare(
    plan: Plan,
    problem: Problem,
    x: Tensor,
    shape: tuple[int, ...],
    steps: _chains.Steps,
    dtype: Any,
    bias: Operand | None,
    operands: list[Operand],
) -> Result:
    """The result, of this shape to the caller."""
    conv = problem.conv
    out, compute = _chains.result(plan, shape, steps, dtype, x.float_type)
    chain = _chains.chain(shape, steps, operands, bias)
    plan.shown, plan.dims = [(x.shape, x.dtype)], {"groups": conv.groups}
    for name, axis in (("h", conv.down), ("w", conv.across)):
        plan.dims |= {f"stride_{name}": axis.stride, f"dilation_{name}": axis.dilation}
    full = conv.batch, conv.down.out, conv.across.out, conv.channels
    return Result(
        out.view(full), Chain(chain.steps, tuple(o.view(full) for o in chain.operands)), problem.real, compute
    )


@remembered("stride", "padding", "dilation")
def _method(
    now: settings.Settings,
    x: Kind,
    weight: Kind,
    result: Any,
    op: str,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    algorithm: Any,
    precision: Any,
    quantize_input: Any,
) -> Method:
    geometry = sliding.convolution if op == "conv2d" else sliding.convolution_1d
    conv = geometry(x[0], weight[0], stride, padding, dilation, groups)
    problem = problem_of(now, conv, x, weight, result, precision, quantize_input)
    return methods.choose(now.isa, problem, checked_algorithm(algorithm), now.batch_invariant)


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
    x, weight = read("x", layout, operands), read("weight", packed, operands)
    sizes = (conv.down.out, conv.across.out, conv.channels)[plan.op == "conv1d" :]
    result = declare(plan, method.problem, x, (*x.shape[: -len(sizes)], *sizes), steps, dtype, bias, list(operands))
    plan.shown.append((weight.shape, method.problem.weight))
    plan.flops = 2 * conv.products
    if result.out.size:
        plan.allow_in_place(*result.chain.operands)
        convolution.convolve(plan, method, x, weight, result)


_OPERATORS = {op: Operator(op, "bias x weight", _plan) for op in ("conv1d", "conv2d")}


def _convolve(
    op: str,
    x: Any,
    weight: Any,
    bias: Any,
    window: tuple[Any, Any, Any],
    groups: int,
    post_ops: Any,
    how: tuple[Any, Any, Any],
    const_weights: Any,
    dtype: Any,
    out: Any,
) -> Any:
    now = settings.current()
    if type(groups) is not int or groups < 1:
        groups = _checks.integer(groups, "groups", 1)
    layout, arrays, weight, packed, kinds = sides(op, x, weight, groups, const_weights, dtype, out)
    method = _method(now, *kinds, op, *window, groups, *how)
    described, weights = filter_arguments(packed, method, (now, method)) if packed else (None, (weight,))
    steps, operands = _chains.resolve(post_ops)
    return call(_OPERATORS[op], (method, described, layout, steps, dtype), out, bias, *arrays, *weights, *operands)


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
    """`post_ops(x cross-correlated with weight + bias)`, as [N, H', W', C_out] or [H', W', C_out].

    - `x`: [N, H, W, C] or [H, W, C], plain or quantized. `quantize_input` gives each image one scale.
    - `weight`: [KH, KW, C / groups, C_out], or with `groups == C` also [KH, KW, C, multiplier]: plain, quantized or
      from `prepack(weight, "conv2d", groups=groups)`.
    - `bias`: [C_out].
    - `stride`, `dilation`: the steps between windows and between a window's taps: an integer or (h, w).
    - `padding`: zeros around `x`: an integer, (h, w), ((top, bottom), (left, right)), "valid" or "same".
    - `groups`: how many runs of channels are convolved apart. C is depthwise.
    - `algorithm`: "auto", "direct", or "winograd", which raises where it does not apply.

    For the shared keywords, see `help(zenjit)`.
    """
    window, how = (stride, padding, dilation), (algorithm, precision, quantize_input)
    return _convolve("conv2d", x, weight, bias, window, groups, post_ops, how, const_weights, dtype, out)


def conv1d(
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
    """`conv2d` along one axis, for `x` [N, L, C] or [L, C] and `weight` [K, C / groups, C_out].

    `padding` is an integer, (left, right), "valid" or "same". A packed weight is from `prepack(weight, "conv1d")`.
    The other parameters are those of `conv2d`.

    For the shared keywords, see `help(zenjit)`.
    """
    window, how = (stride, padding, dilation), (algorithm, precision, quantize_input)
    return _convolve("conv1d", x, weight, bias, window, groups, post_ops, how, const_weights, dtype, out)
