"""Products, convolutions, pools, norms and softmax: ONNX's inputs and attributes, passed to zenjit's operators.

Images keep ONNX's NCHW shape, as views of NHWC memory, so nothing is copied between layers.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from .. import post
from .._ops import attention as _attention
from .._ops import convolution, norms, pooling, products, transformer
from .._ops.elementwise import apply, cast
from .._tensors.arguments import arguments
from .._tensors.packed import PackedWeight
from .._tensors.quantized import QuantizedArray
from ..dispatch.planners.attention import MAX_DIM
from ..kernels.quant.codes import LIMITS
from ..kernels.simd import FLOAT8
from ._codes import numpy_type, plain
from ._steps import TO_NCHW, TO_NHWC, broadcasts, is_channels_last

Ints = Sequence[int] | None
FILTER_AXES = (2, 3, 1, 0)  # from ONNX's [C_out, C / groups, KH, KW]


def transposed(x: Any, axes: tuple[int, ...]) -> Any:
    if x.ndim != len(axes):
        raise ValueError(f"expected a tensor with {len(axes)} axes, got shape {x.shape}")
    if type(x) is not QuantizedArray:
        return x.transpose(axes)
    layout, (codes, scale, zero_point, _, _) = arguments(x)
    if scale.size == 1 and layout.code in ("int8", "uint8"):
        return QuantizedArray._trusted(codes.transpose(axes), scale, zero_point)
    return x._transposed(axes)


def matmul(a: Any, b: Any, *, linear: bool = False, quantize_input: bool = False, post_ops: Any = ()) -> np.ndarray:
    """With `linear`, `b` is [N, K]."""
    multiply = products.linear if linear else products.matmul
    return plain(multiply(a, b, post_ops=post_ops, quantize_input=quantize_input))


def _padding(
    shape: Sequence[int], taps: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> Any:
    """For an NHWC shape."""
    if auto_pad in ("NOTSET", "VALID", ""):
        top, left, bottom, right = pads if pads and auto_pad != "VALID" else (0, 0, 0, 0)
        return (top, bottom), (left, right)
    sides = []
    for size, tap, stride, dilation in zip(shape[1:3], taps, strides or (1, 1), dilations or (1, 1), strict=True):
        total = max((-(-size // stride) - 1) * stride + (tap - 1) * dilation + 1 - size, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        sides.append((before, total - before))
    return tuple(sides)


def conv(
    x: Any,
    weight: Any,
    bias: np.ndarray | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    post_ops: Any = (),
) -> np.ndarray:
    x = transposed(x, TO_NHWC)
    if type(weight) is not PackedWeight:
        weight = transposed(weight, FILTER_AXES)
    if x.shape[3] != weight.shape[2] * group or (kernel_shape and tuple(kernel_shape) != weight.shape[:2]):
        height, width, inputs, _ = weight.shape
        raise ValueError(
            f"the filter is {height}x{width} on {inputs * group} channels, but kernel_shape is {kernel_shape} "
            f"and the input has {x.shape[3]} channels"
        )
    result = convolution.conv2d(
        x,
        weight,
        bias,
        stride=tuple(strides or (1, 1)),
        padding=_padding(x.shape, weight.shape[:2], auto_pad, pads, strides, dilations),
        dilation=tuple(dilations or (1, 1)),
        groups=group,
        post_ops=post_ops,
    )
    return plain(result).transpose(TO_NCHW)


def _pool(
    pool: Any, x: Any, taps: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, ceil_mode: int, **more: Any
) -> np.ndarray:
    x = transposed(x, TO_NHWC)
    padding = _padding(x.shape, taps, auto_pad, pads, strides, more.get("dilation"))
    if x.dtype.kind in "iu":  # codes
        x = QuantizedArray(x, 1.0)
    ceiling = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    result = pool(x, tuple(taps), stride=tuple(strides or (1, 1)), padding=padding, ceil_mode=ceiling, **more)
    return plain(result).transpose(TO_NCHW)


def max_pool(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> np.ndarray:
    dilation = tuple(dilations or (1, 1))
    return _pool(pooling.max_pool2d, x, kernel_shape, auto_pad, pads, strides, ceil_mode, dilation=dilation)


def average_pool(
    x: np.ndarray,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> np.ndarray:
    counting = bool(count_include_pad)
    return _pool(pooling.avg_pool2d, x, kernel_shape, auto_pad, pads, strides, ceil_mode, count_include_pad=counting)


def global_pool(pool: Any) -> Any:
    def run(x: np.ndarray) -> np.ndarray:
        image = x if x.ndim == 4 else x.reshape(*x.shape[:2], math.prod(x.shape[2:]), 1)
        return pool(image, kernel_shape=image.shape[2:]).reshape(x.shape[:2] + (1,) * (x.ndim - 2))

    return run


def _row_norm(norm: Any, x: np.ndarray, parameters: list[Any], axis: int, epsilon: float, dtype: Any) -> np.ndarray:
    if all(broadcasts(p, x.shape[axis:]) for p in parameters):
        return norm(x, *parameters, eps=epsilon, axis=axis, dtype=dtype)
    # ONNX lets them vary from row to row too, and a Mul or Add that joined the norm may enlarge it.
    steps = [step(p) for step, p in zip((post.mul, post.add), parameters, strict=False) if p is not None]
    shape = np.broadcast_shapes(x.shape, *(p.shape for p in parameters if p is not None))
    normalized = norm(x, eps=epsilon, axis=axis, dtype=_wide(x))
    return apply(np.broadcast_to(normalized, shape), steps, dtype=x.dtype if dtype is None else dtype)


def _wide(x: np.ndarray) -> str:
    return "float64" if x.dtype == np.float64 else "float32"


def layer_norm(
    x: np.ndarray,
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
    wide, axes = x.astype(np.float64), tuple(range(axis, x.ndim))  # the statistics serve only training
    statistics = wide.mean(axes, keepdims=True), (wide.var(axes, keepdims=True) + epsilon) ** -0.5
    return y, *(array.astype(numpy_type(stash_type)) for array in statistics)


def rms_norm(x: np.ndarray, scale: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    dtype = None if scale is None else scale.dtype
    return _row_norm(norms.rms_norm, x, [scale], normalize_axis_index(axis, x.ndim), epsilon, dtype)


def batch_norm(
    x: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    mean: np.ndarray,
    var: np.ndarray,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> np.ndarray:
    if is_channels_last(x):
        return norms.batch_norm(x.transpose(TO_NHWC), mean, var, scale, bias, eps=epsilon).transpose(TO_NCHW)
    image = x if x.ndim > 1 else x[:, None]
    return norms.batch_norm(image, mean, var, scale, bias, eps=epsilon, axis=1).reshape(x.shape)


def group_norm(
    x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> np.ndarray:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups is {num_groups}, which does not divide {x.shape[1]} channels")
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    normalized = norms.layer_norm(groups, eps=epsilon, dtype=_wide(x)).reshape(x.shape)
    shape = (-1,) + (1,) * (x.ndim - 2)
    return apply(normalized, [post.mul(scale.reshape(shape)), post.add(bias.reshape(shape))], dtype=x.dtype)


def instance_norm(x: np.ndarray, scale: np.ndarray, bias: np.ndarray, *, epsilon: float = 1e-5) -> np.ndarray:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


def softmax_axis(axis: int | None, opset: int) -> int:
    return axis if axis is not None else -1 if opset >= 13 else 1


def softmax(x: np.ndarray, *, opset: int, axis: int | None = None, log: bool = False) -> np.ndarray:
    axis = normalize_axis_index(softmax_axis(axis, opset), x.ndim)
    if opset >= 13 or axis == x.ndim - 1:
        return transformer.softmax(x, axis, log=log)
    # Until opset 13, it takes all axes from `axis` on together.
    return transformer.softmax(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), log=log).reshape(x.shape)


def attention(
    q: np.ndarray,
    keys: np.ndarray,
    v: np.ndarray,
    mask: Any = None,
    *,
    scale: float,
    opset: int,
    axis: int | None,
    nan_to_zero: bool,
) -> np.ndarray:
    """`Softmax(q @ keys * scale + mask) @ v`, in one kernel wherever that means the same.

    With `nan_to_zero`, weights that are NaN become zeros. The kernel does so for a fully masked row, and for no other.
    """
    fits = (
        2 <= q.ndim == keys.ndim == v.ndim
        and softmax_axis(axis, opset) in (-1, q.ndim - 1)
        and q.shape[:-2] == keys.shape[:-2] == v.shape[:-2]
        and max(q.shape[-1], v.shape[-1]) <= MAX_DIM
        and broadcasts(mask, (*q.shape[:-1], keys.shape[-1]))
    )
    if fits and (nan_to_zero or mask is None or not _hides_a_row(mask)):
        # With its memory in the order of q's, the Transpose and Reshape that join the heads copy nothing.
        out = np.empty_like(q, shape=(*q.shape[:-1], v.shape[-1])) if q.strides[-1] == q.itemsize else None
        result = _attention.attention(q, keys.mT, v, mask=mask, scale=scale, out=out)
        if not (nan_to_zero and np.isnan(result).any()):
            return result
    scores = products.matmul(q, keys, post_ops=post.mul(scale), dtype=_wide(q))
    weights = softmax(scores if mask is None else scores + mask, opset=opset, axis=axis)
    if nan_to_zero:
        weights[np.isnan(weights)] = 0
    return products.matmul(weights.astype(v.dtype, copy=False), v)


def _hides_a_row(mask: np.ndarray) -> bool:
    return bool(np.atleast_1d(mask == -np.inf).all(-1).any())


_CAST_BY_KERNEL = frozenset(map(np.dtype, ("float16", "bfloat16", "float32", *FLOAT8)))
_FLOAT8_LIMITS = {np.dtype(name): LIMITS[name][1] for name in FLOAT8}


def cast_like(x: np.ndarray, like: Any, *, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    dtype = like.dtype
    if x.dtype == dtype:
        return x
    if saturate and dtype in _FLOAT8_LIMITS:
        x = np.asarray(np.clip(x.astype(_wide(x)), -_FLOAT8_LIMITS[dtype], _FLOAT8_LIMITS[dtype]))
    if x.dtype in _CAST_BY_KERNEL and dtype in _CAST_BY_KERNEL:
        return cast(x, dtype)
    return x.astype(dtype) if np.can_cast(x.dtype, dtype, "unsafe") else x.astype(np.float32).astype(dtype)


def cast_to(x: np.ndarray, *, to: int, saturate: int = 1, round_mode: str = "up") -> np.ndarray:
    return cast_like(x, np.empty(0, numpy_type(to)), saturate=saturate)
