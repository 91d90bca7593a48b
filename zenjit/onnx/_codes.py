"""The quantize operators. Between nodes a quantized tensor is its plain codes, as in ONNX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from .. import formats, integer, post
from .._ops.elementwise import apply
from .._ops.products import matmul
from .._ops.quantization import dequantize, quantize
from .._tensors.arguments import arguments
from .._tensors.quantized import QuantizedArray
from ..kernels.quant.codes import FOUR_BIT
from ._steps import in_memory_order

INTEGER_CODES = ("int8", "uint8", "int16")
_WHOLE_BYTES = frozenset(map(np.dtype, INTEGER_CODES))
_HALF_RANGE = 1 << 15  # uint16 codes run as int16 codes, this much lower


def numpy_type(onnx_type: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(onnx_type))


def plain(result: Any) -> np.ndarray:
    """An operator's fresh result as ONNX has it. `codes` would lock the memory, and so force a copy of an output."""
    if type(result) is np.ndarray:
        return result
    layout, (stored, *_) = arguments(result)
    return result.codes if layout.code in FOUR_BIT else stored


def _other_sign(codes: np.ndarray, dtype: Any) -> np.ndarray:
    return np.asarray(codes.view(np.uint16) ^ _HALF_RANGE).view(dtype)


def _parameters(
    shape: tuple[int, ...], scale: np.ndarray, zero_point: np.ndarray | None, axis: int, block_size: int
) -> tuple[Any, Any, Any]:
    """The scale, zero point and block in zenjit's terms."""
    scale = scale.astype(np.float32)
    zero: Any = None if zero_point is None else zero_point.astype(np.int32).reshape(scale.shape)
    if scale.size == 1:
        return scale.item(), zero.item() if zero is not None and zero.any() else None, None
    axis = np.lib.array_utils.normalize_axis_index(axis, len(shape))
    if zero is not None and not zero.any():
        zero = None
    if block_size:
        return scale, zero, tuple(block_size if i == axis else 1 for i in range(len(shape)))
    if scale.ndim == 1:
        scale = scale.reshape(-1, *(1,) * (len(shape) - axis - 1))
    return scale, None if zero is None else zero.reshape(scale.shape), None


def quantized(
    x: np.ndarray, scale: np.ndarray, zero_point: Any = None, *, axis: int = 1, block_size: int = 0
) -> QuantizedArray:
    """DequantizeLinear's inputs as one array, for a kernel to read."""
    if scale.size == 1 and x.dtype in _WHOLE_BYTES and scale.dtype == np.float32:
        return QuantizedArray._trusted(x, scale, zero_point.astype(np.int32) if zero_point else None)
    if x.dtype == np.uint16:
        x = _other_sign(x, np.int16)
        zero_point = _other_sign(np.zeros(scale.shape, np.uint16) if zero_point is None else zero_point, np.int16)
    return QuantizedArray(x, *_parameters(x.shape, scale, zero_point, axis, block_size))


def dequantize_linear(
    x: np.ndarray,
    scale: np.ndarray,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> np.ndarray:
    dtype = numpy_type(output_dtype) if output_dtype else scale.dtype
    if x.dtype == np.int32:  # a bias, or the sums of MatMulInteger
        factor, zero, _ = _parameters(x.shape, scale, zero_point, axis, 0)
        return apply(x if zero is None else x - zero, post.mul(factor), dtype=dtype)
    return dequantize(quantized(x, scale, zero_point, axis=axis, block_size=block_size), dtype)


def code_type(zero_point: np.ndarray | None, output_dtype: int = 0) -> np.dtype:
    return (
        zero_point.dtype if zero_point is not None else numpy_type(output_dtype) if output_dtype else np.dtype("uint8")
    )


def division_type(scale: np.ndarray, precision: int = 0) -> np.dtype:
    """The type in which QuantizeLinear divides."""
    dtype = numpy_type(precision) if precision else scale.dtype
    return dtype if dtype.itemsize == 2 else np.dtype("float32")


def _quotient(x: np.ndarray, scale: np.ndarray, dtype: np.dtype, axis: int, block_size: int) -> np.ndarray:
    factor, _, block = _parameters(x.shape, scale, None, axis, block_size)
    if block:
        factor = factor.take(np.arange(x.shape[axis]) // block_size, axis)
    return np.asarray(x.astype(dtype) / np.asarray(factor, dtype))


def quantize_linear(
    x: np.ndarray,
    scale: np.ndarray,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> np.ndarray:
    dtype = code_type(zero_point, output_dtype)
    if (narrow := division_type(scale, precision)) != np.float32:  # the kernel divides in float32
        x, scale = _quotient(x, scale, narrow, axis, block_size), np.ones(scale.shape)
    if dtype == np.uint16:
        zero = _other_sign(np.zeros(scale.shape, dtype) if zero_point is None else zero_point, np.int16)
        return _other_sign(quantize_linear(x, scale.astype(np.float32), zero, axis=axis, block_size=block_size), dtype)
    factor, zero, block = _parameters(x.shape, scale, zero_point, axis, block_size)
    return plain(quantize(x, dtype, scale=factor, zero_point=zero, block_size=block))


def quantize_step(scale: np.ndarray, zero_point: Any = None, *, output_dtype: int = 0, **_: Any) -> list[Any]:
    """A per-tensor QuantizeLinear as a post-op."""
    zero = 0 if zero_point is None else int(zero_point.item())
    return [post.quantize(scale.item(), zero, code_type(zero_point, output_dtype))]


def dynamic_quantize_linear(x: np.ndarray) -> tuple[np.ndarray, ...]:
    q: Any = quantize(x, "uint8", include_zero=True)
    return plain(q), q.scale.reshape(()), q.zero_point.reshape(()).astype(np.uint8)


def matmul_integer(a: np.ndarray, b: Any, a_zero_point: Any = None, b_zero_point: Any = None) -> np.ndarray:
    """The exact product of the codes, less what the zero points add. As in ONNX, a sum past int32 wraps."""
    k = a.shape[-1]

    def product(left: np.ndarray, right: Any) -> np.ndarray:
        return matmul(left, right, dtype="int32" if k * 255**2 < 2**31 else "int64").astype(np.int32, copy=False)

    sums, a_zero = product(a, b), 0
    if a_zero_point is not None and a_zero_point.any():
        a_zero = a_zero_point.astype(np.int32)
        a_zero = a_zero.reshape(()) if a_zero.size == 1 else a_zero[:, None] if a_zero.ndim == 1 < b.ndim else a_zero
        sums -= a_zero * product(np.ones((1, k)[-a.ndim :], a.dtype), b)
    if b_zero_point is not None and b_zero_point.any():
        b_zero = b_zero_point.astype(np.int32)
        rows = product(a, np.ones((k, 1)[: b.ndim], b.dtype)) - k * a_zero
        sums -= rows * (b_zero.reshape(()) if b_zero.size == 1 else b_zero)
    return sums


def nbits_weight(b: np.ndarray, scales: np.ndarray, zero_points: Any = None, *, k: int, n: int, block_size: int) -> Any:
    return formats.from_matmul_nbits(b.reshape(n, -1), scales, zero_points, k=k, block_size=block_size)


class Encoding(NamedTuple):
    """One scale and zero point that are known at load, so that a run neither converts nor checks them."""

    scale: float
    zero_point: int
    dtype: str

    def reader(self) -> Callable[[np.ndarray], QuantizedArray]:
        """From integer codes to the array that they stand for."""
        scale = np.array(self.scale, np.float32)
        zero_point = np.array(self.zero_point, np.int32) if self.zero_point else None
        return functools.partial(QuantizedArray._trusted, scale=scale, zero_point=zero_point, code_type=self.dtype)

    def quantizer(self) -> Callable[[np.ndarray], np.ndarray]:
        scale, zero_point, dtype = self
        return in_memory_order(lambda x: plain(quantize(x, dtype, scale=scale, zero_point=zero_point)))

    def dequantizer(self) -> Callable[[np.ndarray], np.ndarray]:
        read = self.reader()
        return in_memory_order(lambda codes: dequantize(read(codes)))


def integer_add(a: Encoding, b: Encoding, result: Encoding) -> Callable[..., np.ndarray]:
    read_a, read_b, how = a.reader(), b.reader(), result._asdict()
    return in_memory_order(lambda x, y: plain(integer.add(read_a(x), read_b(y), **how)))


def integer_layer_norm(source: Encoding, result: Encoding, eps: float) -> Callable[..., np.ndarray]:
    read, how = source.reader(), result._asdict()

    def run(x: np.ndarray, *parameters: Any) -> np.ndarray:
        if x.shape[-1:] == (1,):  # a Mul or Add that joined the norm may lengthen the row; its copies normalize alike
            x = x.repeat(max((p.size for p in parameters if p is not None), default=1), -1)
        return plain(integer.layer_norm(read(x), *parameters, eps=eps, **how))

    return run


def integer_softmax(source: Encoding, result: Encoding) -> Callable[..., np.ndarray]:
    read = source.reader()
    if result.dtype == "int8":  # the same codes, with a zero point of -128
        return lambda x: (plain(integer.softmax(read(x))) ^ 128).view(np.int8)
    return lambda x: plain(integer.softmax(read(x), dtype=result.dtype))
