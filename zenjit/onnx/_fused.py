"""The operators that ONNX Runtime's optimizer writes, apart from attention. Each is taken apart, for `jit` to fuse."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from .._ops import norms
from . import _convolutions, _elementwise, _products
from ._codes import dynamic_quantize_linear
from ._elementwise import widened
from ._indexing import gather
from ._layers import Ints
from ._values import Array, converted

ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "Relu": _elementwise.relu,
    "Sigmoid": _elementwise.activation("sigmoid"),
    "Tanh": _elementwise.activation("tanh"),
    "Clip": lambda x, low, high: _elementwise.clip(x, low, high, opset=11),
    "LeakyRelu": lambda x, alpha=0.01: _elementwise.leaky_relu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: _elementwise.hard_sigmoid(x, alpha=alpha, beta=beta),
}


def _plus(x: Array, *terms: Any) -> Array:
    for term in terms:
        x = x if term is None else widened(x) + widened(term)
    return x


def skip_layer_norm(
    x: Array, skip: Array, gamma: Array, beta: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> tuple[Any, ...]:
    total = _plus(x, bias, skip)
    return norms.layer_norm(total, gamma, beta, eps=epsilon, dtype=x.dtype), None, None, total


def skip_rms_norm(x: Array, skip: Array, gamma: Array, bias: Any = None, *, epsilon: float = 1e-12) -> tuple[Any, ...]:
    total = _plus(x, bias, skip)
    return norms.rms_norm(total, gamma, eps=epsilon, dtype=x.dtype), None, None, total


def embed_layer_norm(
    ids: Array,
    segment_ids: Any,
    words: Array,
    positions: Array,
    segments: Any,
    gamma: Array,
    beta: Array,
    mask: Any = None,
    position_ids: Any = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    places = gather(positions, np.arange(ids.shape[1]) if position_ids is None else position_ids)
    total = _plus(gather(words, ids), places, None if segment_ids is None else gather(segments, segment_ids))
    lengths = np.zeros(len(ids), np.int32) if mask is None else np.count_nonzero(mask == 1, axis=1)
    return norms.layer_norm(total, gamma, beta, eps=epsilon, dtype=words.dtype), lengths, total


def bias_gelu(x: Array, bias: Array) -> Array:
    return _elementwise.gelu(_plus(x, bias))


def fast_gelu(x: Array, bias: Any = None) -> Array:
    return _elementwise.gelu(_plus(x, bias), approximate="tanh")


def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return _elementwise.swish(x, alpha=alpha)


def _oriented(x: Array, transposed: int, batch_last: int) -> Array:
    x = np.moveaxis(x, 0, -2) if batch_last else x
    return x.mT if transposed and x.ndim > 1 else x


def pack_matmul(b: Any, *, transB: int = 0, transBatchB: int = 0, **_: Any) -> Any:
    return _products.pack_matrix(_oriented(b, transB, transBatchB)) if isinstance(b, np.ndarray) else None


def matmul(
    a: Array, b: Any, *, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Array:
    b = b if _products.is_packed(b) else _oriented(b, transB, transBatchB)
    if alpha == 1:
        return _products.matmul(_oriented(a, transA, transBatchA), b)
    return _products.matmul(widened(_oriented(a, transA, transBatchA)), b) * alpha


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Array:
    y = _products.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return ACTIVATIONS[activation](y, *(p for p in (activation_alpha, activation_beta) if p is not None))


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    residual: Any = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = _convolutions.conv(x, weight, bias, auto_pad=auto_pad, group=group, **window)
    return ACTIVATIONS[activation](_plus(y, residual), *activation_params)


def integers(zero_point: int) -> _products.Weight:
    """For a weight whose zero point is this input."""
    return _products.Weight((1, zero_point), partial(_products.MATMUL_INTEGER.pack, as_float=True))


def matmul_integer_to_float(
    a: Array, b: Any, a_scale: Array, b_scale: Array, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Array:
    sums = converted(_products.matmul_integer(a, b, a_zero, b_zero), np.float32)
    return _plus(sums * (widened(a_scale) * widened(b_scale)), bias)


def dynamic_quantize_matmul(a: Array, b: Any, b_scale: Array, b_zero: Any = None, bias: Any = None) -> Array:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)
