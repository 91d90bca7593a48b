"""`max_pool2d` and `avg_pool2d`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks, _lookalikes
from .._call import Operator, call
from .._keys import remembered
from .._tensors.arguments import arguments
from .._tensors.arrays import as_array
from .._tensors.nibbles import pack_nibbles
from .._tensors.quantized import QuantizedArray
from .._tensors.values import number, vector
from ..dispatch.planners.conv import pooling
from ..dispatch.planners.conv.windows import Axis
from ..dispatch.planners.quantization import Layout
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.quant.codes import FOUR_BIT
from . import sliding
from .quantization import dequantize

_ndarray = np.ndarray


@remembered("kernel_size", "stride", "padding", "dilation")
def _axes(
    shape: tuple[int, ...], kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> tuple[Axis, ...]:
    shape, taps = sliding.image_shape(shape), sliding.pair(kernel_size, "kernel_size")
    stride, ceil_mode = taps if stride is None else stride, _checks.flag(ceil_mode, "ceil_mode")
    if not shape[1] or not shape[2]:
        raise ValueError(f"x is an image of {shape[1]}x{shape[2]}; a pool needs at least one pixel")
    axes = sliding.axes(shape, taps, stride, padding, dilation, "kernel_size", ceil_mode=ceil_mode)
    # PyTorch's limit holds for its own forms of padding. ONNX's, with four sides, only needs a pixel in each window.
    four_sides = _checks.is_sequence(padding) and any(map(_checks.is_sequence, padding))
    for axis in axes:
        reach = (axis.taps - 1) * axis.dilation + 1
        if max(axis.before, axis.after) > (reach - 1 if four_sides else reach // 2):
            limit = "less than" if four_sides else "at most half of"
            raise ValueError(f"padding is {padding!r}; it must be {limit} kernel_size, which is {kernel_size!r}")
    return tuple(axes)


def _plan(plan: Plan, kind: str, axes: tuple[Axis, ...], counting: bool, x: Operand, zero: Operand | None) -> None:
    """With `zero`, `x` holds codes, and so does the result."""
    x, (down, across) = x if zero else _checks.numbers(x, "x"), axes
    dtype = x.dtype if zero else _checks.result_type(plan, None, _checks.implied_type(x.dtype))
    out = plan.result((*x.shape[:-3], down.out, across.out, x.shape[-1]), dtype, 0)
    plan.shown = plan.shown[:1]
    if out.size:
        pooling.pool(plan, kind, down, across, counting, x.view(sliding.image_shape(x.shape)), zero, out)


_OPERATORS = {kind: Operator(f"{name}_pool2d", "x", _plan) for kind, name in (("max", "max"), ("mean", "avg"))}


def _pool(kind: str, x: Any, window: tuple[Any, ...], counting: bool, out: Any) -> Any:
    if type(x) is not _ndarray and type(x) is not QuantizedArray:
        _lookalikes.pooled_image(x)
        x = as_array(x, "x")
    operator, axes = _OPERATORS[kind], _axes(x.shape, *window)
    if type(x) is not QuantizedArray:
        return call(operator, (kind, axes, counting), out, x, None)
    if x.scale.size != 1 or out is not None:
        return call(operator, (kind, axes, counting), out, dequantize(x), None)
    layout, (_, *parameters, _) = arguments(x)
    scale, zero_point, offset = (0.0 if p is None else number(p) for p in parameters)
    sign = 1.0 - 2.0 * (scale < 0)  # under a negative scale the lowest code is the largest value
    zero = sign if kind == "max" else zero_point - offset / (scale + (scale == 0)) * (scale != 0)
    codes = call(operator, (kind, axes, counting), None, x.codes, vector(zero))
    layout = Layout(layout.code, codes.shape, tuple(max(n, 1) for n in codes.shape), codes.ndim - 1)
    return QuantizedArray._wrap(layout, (pack_nibbles(codes) if layout.code in FOUR_BIT else codes, *parameters, None))


def max_pool2d(
    x: Any,
    kernel_size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    out: Any = None,
) -> Any:
    """The largest value of each window of `x`, by PyTorch's rules.

    - `x`: [N, H, W, C] or [H, W, C]. A `QuantizedArray` with one scale stays quantized, unless `out` is given.
    - `kernel_size`: the window, an integer or (h, w).
    - `stride`, `padding`, `dilation`: as in `conv2d`, but `stride` defaults to `kernel_size`, and padding never wins.
    - `ceil_mode`: round the result's size up, which keeps a last window that runs over the edge.

    For the shared keywords, see `help(zenjit)`.
    """
    return _pool("max", x, (kernel_size, stride, padding, dilation, ceil_mode), False, out)


def avg_pool2d(
    x: Any,
    kernel_size: Any,
    *,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    out: Any = None,
) -> Any:
    """The mean of each window of `x`. With `count_include_pad`, padding counts as zeros.

    The other parameters are those of `max_pool2d`.

    For the shared keywords, see `help(zenjit)`.
    """
    counting = _checks.flag(count_include_pad, "count_include_pad")
    return _pool("mean", x, (kernel_size, stride, padding, 1, ceil_mode), counting, out)
