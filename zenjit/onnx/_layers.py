"""Pools, norms and softmax: ONNX's inputs and attributes, passed to zenjit's operators.

Images keep ONNX's NCHW shape, as views of NHWC memory, so nothing is copied between layers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .._ops import group_norm as grouped
from .._ops import norms, pooling, transformer
from ._codes import codes_of, per_tensor
from ._elementwise import widened
from ._values import Array, Grouped, converted, is_constant, plain

Ints = Sequence[int] | None
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_MAX_DEVIATIONS = 16  # a mean this far from zero costs four bits when it is folded into the bias


def image(x: Array) -> Array:
    """NHWC. A signal of one axis is one pixel high."""
    if x.ndim not in (3, 4):
        raise ValueError(f"expected a tensor with 3 or 4 axes, got shape {x.shape}")
    return (x if x.ndim == 4 else x[:, :, None]).transpose(TO_NHWC)


def from_image(x: Array, rank: int) -> Array:
    return x.transpose(TO_NCHW) if rank == 4 else x[:, 0].mT


def pair(values: Ints, usual: int = 1) -> tuple[int, ...]:
    """For an image's two axes."""
    return (usual, usual, *(values or ()))[-2:]


def padding_for(
    shape: Sequence[int], taps: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Any:
    """For an NHWC shape."""
    if auto_pad in ("NOTSET", "VALID", ""):
        pads = pads if pads and auto_pad != "VALID" else ()
        return tuple(zip(pair(pads[: len(pads) // 2], 0), pair(pads[len(pads) // 2 :], 0), strict=True))
    sides = []
    for size, tap, stride, dilation in zip(shape[1:3], taps, pair(strides), pair(dilations), strict=True):
        total = max((-(-size // stride) - 1) * stride + (tap - 1) * dilation + 1 - size, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        sides.append((before, total - before))
    return tuple(sides)


def _pool(
    pool: Any, x: Any, taps: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, ceil_mode: int, **more: Any
) -> Array:
    rank, x, taps = x.ndim, image(x), pair(taps)
    padding = padding_for(x.shape, taps, auto_pad, pads, strides, more.get("dilation"))
    if x.dtype.kind in "iu":  # codes
        x = per_tensor(x, np.ones((), np.float32))
    ceiling = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    result = pool(x, taps, stride=pair(strides), padding=padding, ceil_mode=ceiling, **more)
    return from_image(codes_of(result), rank)


def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Array:
    return _pool(pooling.max_pool2d, x, kernel_shape, auto_pad, pads, strides, ceil_mode, dilation=pair(dilations))


def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    counting = bool(count_include_pad)
    return _pool(pooling.avg_pool2d, x, kernel_shape, auto_pad, pads, strides, ceil_mode, count_include_pad=counting)


def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    means = _pool(pooling.avg_pool2d, abs(widened(x)) ** p, kernel_shape, auto_pad, pads, strides, 0)
    return (means * math.prod(kernel_shape)) ** (1 / p)


def local_response_norm(x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Array:
    x, widths = widened(x), [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    means = np.lib.stride_tricks.sliding_window_view(np.pad(x * x, widths), size, 1).mean(-1)
    return x / (bias + alpha * means) ** beta


def global_pool(pool: Any) -> Any:
    def run(x: Array) -> Array:
        whole = x if x.ndim in (3, 4) else x.reshape(*x.shape[:2], math.prod(x.shape[2:]), 1)
        return pool(whole, kernel_shape=whole.shape[2:]).reshape(x.shape[:2] + (1,) * (x.ndim - 2))

    return run


def _fits(parameter: Any, shape: tuple[int, ...]) -> bool:
    return parameter is None or np.broadcast_shapes(parameter.shape, shape) == shape


def _row_norm(norm: Any, x: Array, parameters: list[Any], axis: int, epsilon: float, dtype: Any) -> Array:
    if all(_fits(p, x.shape[axis:]) for p in parameters):
        return norm(x, *parameters, eps=epsilon, axis=axis, dtype=dtype)
    y = norm(widened(x), eps=epsilon, axis=axis)  # ONNX lets them vary from row to row too
    for step, parameter in zip((np.multiply, np.add), parameters, strict=False):
        y = y if parameter is None else step(y, widened(parameter))
    return y


def layer_norm(
    x: Array,
    scale: Any = None,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int = 1,
) -> Any:
    axis = normalize_axis_index(axis, x.ndim)
    y = _row_norm(norms.layer_norm, x, [scale, bias], axis, epsilon, None)
    if outputs == 1:
        return y
    wide, axes = converted(x, np.float64), tuple(range(axis, x.ndim))  # the statistics serve only training
    return y, wide.mean(axes, keepdims=True), 1 / np.sqrt(wide.var(axes, keepdims=True) + epsilon)


def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    return _row_norm(norms.rms_norm, x, [scale], normalize_axis_index(axis, x.ndim), epsilon, scale.dtype)


def _by_channel(x: Array, *parameters: Array) -> list[Array]:
    channels = x.shape[1] if x.ndim > 1 else 1
    if any(p.shape != (channels,) for p in parameters):
        raise ValueError(f"the input has {channels} channels, but the parameters are {[p.shape for p in parameters]}")
    return [converted(p, x.dtype).reshape(-1, *(1,) * (x.ndim - 2)) for p in parameters]


def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    x, deviation = widened(x), np.sqrt(converted(var, np.float64) + epsilon)
    scale, bias, mean = (converted(p, np.float64) for p in (scale, bias, mean))
    factor = scale / deviation
    if is_constant(factor, bias, mean) and (abs(mean) < _MAX_DEVIATIONS * deviation).all():
        factor, bias = _by_channel(x, factor, bias - mean * factor)
        return x * factor + bias
    mean, factor, bias = _by_channel(x, mean, factor, bias)
    return (x - mean) * factor + bias


def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups is {num_groups}, which does not divide {x.shape[1]} channels")
    if x.ndim > 2 and x.size and x.strides[1] == x.itemsize:  # as a convolution leaves it
        _by_channel(x, scale, bias)
        return np.moveaxis(grouped.group_norm(np.moveaxis(x, 1, -1), num_groups, scale, bias, eps=epsilon), -1, 1)
    groups = widened(x).reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    normalized = norms.layer_norm(groups, eps=epsilon).reshape(x.shape)
    scale, bias = _by_channel(normalized, scale, bias)
    return normalized * scale + bias


def instance_norm(x: Any, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Any:
    if isinstance(x, Grouped):
        parameters = (np.repeat(p, x.image.shape[1] // x.shape[1]) for p in (scale, bias))
        y = group_norm(x.image, *parameters, num_groups=x.shape[1], epsilon=epsilon)
        return Grouped(converted(y, x.image.dtype), x.shape)
    x = plain(x)
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def softmax(x: Array, *, opset: int, axis: int | None = None, log: bool = False) -> Array:
    axis = normalize_axis_index(axis if axis is not None else -1 if opset >= 13 else 1, x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return transformer.softmax(x, axis, log=log)
    # Until opset 13, it takes all axes from `axis` on together.
    return transformer.softmax(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), log=log).reshape(x.shape)
