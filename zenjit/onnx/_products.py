"""Products, and the packs of their constant weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from .. import formats
from .._ops import products
from .._tensors.packed import PackedWeight, prepack
from .._tensors.quantized import QuantizedArray
from ._codes import Dequantized, per_tensor, quantize_linear
from ._elementwise import widened
from ._model import FLOATS
from ._values import Array, converted, is_constant, plain

ONE = np.ones((), np.float32)


class Weight(NamedTuple):
    """If these inputs are constants, `pack(*inputs, **attributes)` takes the place of the first, unless it is None."""

    inputs: tuple[int, ...]
    pack: Callable[..., Any]
    spent: tuple[int, ...] = ()  # the other inputs that the operator then has no use for


def is_packed(weight: Any) -> bool:
    return type(weight) is PackedWeight


def stored(weight: Any) -> Any:
    """As codes if it can be; None if it is nothing to pack."""
    if isinstance(weight, Dequantized) and (codes := weight.as_weight()) is not None:
        return codes
    weight = plain(weight)
    return weight if weight.dtype in FLOATS and weight.ndim > 1 and weight.size else None


def pack_matrix(b: Any, *, transB: int = 0, **_: Any) -> PackedWeight | None:
    found = stored(b)
    return None if found is None else prepack(found, "linear" if transB else "matmul")


def dequantized(codes: Any, scale: Array, zero_point: Array, axis: int) -> Any:
    return codes if is_packed(codes) else Dequantized(codes, scale, zero_point, axis, 0, np.float32)


def coded_input(x: Any, weight: Any, axes: Any = None) -> QuantizedArray | None:
    """A product takes its input as codes if its weight is."""
    if isinstance(x, Dequantized) and is_packed(weight) and weight.dtype not in FLOATS:
        return x.as_input(axes) if not axes or x.codes.ndim == len(axes) else None
    return None


def matmul(a: Any, b: Any) -> Array:
    if (codes := coded_input(a, b)) is not None:
        return products.matmul(codes, b)
    a = plain(a)
    return products.matmul(a, b) if a.dtype in FLOATS else a @ b


def gemm(
    a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    x = coded_input(a, b, (1, 0) if transA else None)
    if x is None:
        x = plain(a).mT if transA and plain(a).ndim > 1 else plain(a)
    multiply = products.linear if transB else products.matmul
    bias = None if c is None or not beta else c if beta == 1 else widened(c) * beta
    if alpha == 1:
        return multiply(x, b, bias=bias)
    y = multiply(x, b, dtype=np.float64 if x.dtype == np.float64 else np.float32) * alpha
    return y if bias is None else y + widened(bias)


def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Any, b_scale: Array, b_zero: Array, *output: Any
) -> Array:
    y = matmul(dequantized(a, a_scale, a_zero, -2), plain(dequantized(b, b_scale, b_zero, -1)))
    return quantize_linear(y, *output, axis=-2, precision=TensorProto.FLOAT)


def _pack_nbits(
    b: Array, scales: Array, zero_points: Any, *, K: int, N: int, block_size: int, bits: int = 4, **_: Any
) -> Any:
    return prepack(
        formats.from_matmul_nbits(b.reshape(N, -1), scales, zero_points, k=K, block_size=block_size, bits=bits)
    )


def matmul_nbits(
    a: Array,
    b: Any,
    scales: Array,
    zero_points: Any = None,
    g_idx: None = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    if not is_packed(b):
        b = _pack_nbits(b, scales, zero_points, K=K, N=N, block_size=block_size, bits=bits)
    return products.linear(a, b, bias, quantize_input=accuracy_level == 4)


def _fits_int32(k: int) -> bool:
    return k * 255**2 < 2**31


def _pack_integers(b: Array, zero_point: Any, *, as_float: bool = False) -> PackedWeight | None:
    """With `as_float`, the sums are only ever cast to float32, so they are a product of two quantized arrays."""
    if b.ndim < 2 or not b.size:
        return None
    zero = np.zeros((), np.int32) if zero_point is None else zero_point.astype(np.int32)
    if as_float and b.ndim == 2 and _fits_int32(len(b)) and zero.shape in ((), (1,), b.shape[1:]):
        b = QuantizedArray(b, np.ones(zero.shape, np.float32), zero if zero.any() else None)
    return prepack(b, "matmul")


def matmul_integer(
    a: Array, b: Any, a_zero_point: Any = None, b_zero_point: Any = None, *, as_float: bool = False
) -> Array:
    """The exact product of the codes, less what the zero points add. As in ONNX, a sum past int32 wraps."""
    if is_packed(b) and b._quantization:
        return products.matmul(per_tensor(a, ONE, a_zero_point), b)
    k = a.shape[-1]

    def product(left: Array, right: Any) -> Array:
        return converted(products.matmul(left, right, dtype="int32" if _fits_int32(k) else "int64"), np.int32)

    def shifts(zero_point: Any) -> bool:
        return zero_point is not None and (not is_constant(zero_point) or zero_point.any())

    sums, a_zero = product(a, b), 0
    if shifts(a_zero_point):
        a_zero = a_zero_point.astype(np.int32)
        a_zero = a_zero.reshape(()) if a_zero.size == 1 else a_zero[:, None] if a_zero.ndim == 1 < b.ndim else a_zero
        sums = sums - a_zero * product(np.ones((1, k)[-a.ndim :], a.dtype), b)
    if shifts(b_zero_point):
        b_zero = b_zero_point.astype(np.int32)
        rows = product(a, np.ones((k, 1)[: b.ndim], b.dtype)) - k * a_zero
        sums = sums - rows * (b_zero.reshape(()) if b_zero.size == 1 else b_zero)
    return sums


def einsum(*operands: Array, equation: str) -> Array:
    return np.einsum(equation, *operands)


MATMUL = GEMM = Weight((1,), pack_matrix)
NBITS = Weight((1, 2, 3), _pack_nbits, (2, 3))
MATMUL_INTEGER = Weight((1, 3), _pack_integers)
QLINEAR_MATMUL = Weight((3, 4, 5), lambda b, scale, zero: pack_matrix(dequantized(b, scale, zero, -1)))
