"""Convolutions. One of one axis is that of an image one pixel high."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from .._ops import convolution, transposed
from .._tensors.packed import PackedWeight, prepack
from .._tensors.quantized import QuantizedArray
from ._codes import Dequantized, per_tensor, quantize_linear
from ._layers import Ints, from_image, image, padding_for, pair
from ._products import ONE, Weight, coded_input, dequantized, is_packed, stored
from ._values import Array, plain

_FILTER_AXES = (2, 3, 1, 0)  # from ONNX's [C_out, C / groups, KH, KW]
_TRANSPOSED_AXES = (2, 3, 0, 1)  # from its [C, C_out / groups, KH, KW]


def _planar(weight: Any) -> Any:
    if isinstance(weight, Dequantized) and weight.codes.ndim == 3 and not weight.block_size and weight.axis in (0, 1):
        return Dequantized(weight.codes[:, :, None], weight.scale, weight.zero_point, weight.axis, 0, weight.dtype)
    return plain(weight)[:, :, None] if getattr(weight, "codes", weight).ndim == 3 else weight


def _pack(weight: Any, group: int, op: str, axes: tuple[int, ...]) -> PackedWeight | None:
    found = stored(_planar(weight))
    if found is None or found.ndim != 4:
        return None
    return prepack(
        found._transposed(axes) if type(found) is QuantizedArray else found.transpose(axes), op, groups=group
    )


def _pack_filter(weight: Any, *, group: int = 1, **_: Any) -> PackedWeight | None:
    return _pack(weight, group, "conv2d", _FILTER_AXES)


def _check_filter(x: Any, weight: Any, inputs: int, kernel_shape: Ints) -> None:
    if x.shape[3] != inputs or (kernel_shape and pair(kernel_shape) != weight.shape[:2]):
        raise ValueError(
            f"the filter is {weight.shape[0]}x{weight.shape[1]} on {inputs} channels, but kernel_shape is "
            f"{kernel_shape} and the input has {x.shape[3]} channels"
        )


def _convolve(
    x: Any,
    weight: Any,
    bias: Any,
    auto_pad: str,
    dilations: Ints,
    group: int,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
) -> Array:
    """Of an image, or of its codes."""
    weight = weight if is_packed(weight) else _planar(weight).transpose(_FILTER_AXES)
    _check_filter(x, weight, weight.shape[2] * group, kernel_shape)
    padding = padding_for(x.shape, weight.shape[:2], auto_pad, pads, strides, dilations)
    how: dict[str, Any] = {"stride": pair(strides), "padding": padding, "dilation": pair(dilations), "groups": group}
    return convolution.conv2d(x, weight, bias, **how)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    rank = getattr(x, "codes", x).ndim
    codes = coded_input(x.moved(image), weight) if isinstance(x, Dequantized) and x.scale.size == 1 else None
    window = auto_pad, dilations, group, kernel_shape, pads, strides
    return from_image(_convolve(image(plain(x)) if codes is None else codes, weight, bias, *window), rank)


def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weight: Any,
    scale: Array,
    zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    sides = dequantized(x, x_scale, x_zero, 1), plain(dequantized(weight, scale, zero, 0))
    bias = None if bias is None else plain(dequantized(bias, x_scale * scale, None, 0))
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = conv(*sides, bias, auto_pad=auto_pad, group=group, **window)
    return quantize_linear(y, y_scale, y_zero, precision=TensorProto.FLOAT)


def _pack_integers(weight: Array, zero: Any, *, as_float: bool = False, **attrs: Any) -> PackedWeight | None:
    """With `as_float`, the sums are only ever cast to float32, so they are a convolution of two quantized arrays."""
    scale = np.ones(() if zero is None else zero.shape, np.float32)
    return _pack_filter(dequantized(weight, scale, zero, 0), **attrs) if as_float else None


def conv_integer(
    x: Array,
    weight: Any,
    x_zero: Any = None,
    zero: Any = None,
    *,
    as_float: bool = False,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Sums that stay integers are taken in float64, which holds them exactly."""
    window = auto_pad, dilations, group, kernel_shape, pads, strides
    if is_packed(weight):
        return from_image(_convolve(per_tensor(image(x), ONE, x_zero), weight, None, *window), x.ndim)
    x, weight = (
        codes.astype(np.float64) - (0 if shift is None else shift.reshape(-1, *(1,) * (codes.ndim - 1)))
        for codes, shift in ((x, x_zero), (weight, zero))
    )
    return from_image(_convolve(image(x), weight, None, *window), x.ndim).astype(np.int64)


def conv_transpose(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    rank, x = x.ndim, image(x)
    weight = weight if is_packed(weight) else _planar(weight).transpose(_TRANSPOSED_AXES)
    _check_filter(x, weight, weight.shape[2], kernel_shape)
    stride, dilation, extra = pair(strides), pair(dilations), list(pair(output_padding, 0))
    padding = list(padding_for(x.shape, (), "VALID" if auto_pad == "VALID" else "NOTSET", pads, None, None))
    for i, size in enumerate(x.shape[1:3]) if output_shape or auto_pad.startswith("SAME") else ():
        wanted = pair(output_shape[2 - rank :])[i] if output_shape else size * stride[i]
        total = (size - 1) * stride[i] + (weight.shape[i] - 1) * dilation[i] + 1 + extra[i] - wanted
        extra[i], total = extra[i] - min(total, 0), max(total, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        padding[i] = before, total - before
    y = transposed.conv_transpose2d(
        x,
        weight,
        bias,
        stride=stride,
        padding=tuple(padding),
        output_padding=tuple(extra),
        dilation=dilation,
        groups=group,
    )
    return from_image(y, rank)


CONV = Weight((1,), _pack_filter)
CONV_INTEGER = Weight((1, 3), _pack_integers)
CONV_TRANSPOSE = Weight((1,), lambda w, group=1, **_: _pack(w, group, "conv_transpose2d", _TRANSPOSED_AXES))
QLINEAR_CONV = Weight((3, 4, 5), lambda w, scale, zero, **attrs: _pack_filter(dequantized(w, scale, zero, 0), **attrs))
