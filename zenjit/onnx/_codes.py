"""The quantize operators. Between nodes a quantized tensor is its plain codes, as in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

from .._ops.quantization import dequantize, quantize
from .._tensors.arguments import arguments
from .._tensors.quantized import QuantizedArray
from .._tensors.values import refuse
from ..kernels.quant.codes import FOUR_BIT, LIMITS
from ..kernels.simd import FLOAT8, is_float
from ._model import numpy_type
from ._values import Array, Deferred, beside, converted, in_memory_order, is_constant, plain

_HALF_RANGE = 1 << 15  # a product reads uint16 codes as int16 codes, this much lower


def _lowered(codes: Array) -> Array:
    return (codes.astype(np.int32) - _HALF_RANGE).astype(np.int16)


def codes_of(q: Any) -> Array:
    """Of an array whose codes are whole bytes."""
    return arguments(q)[1][0]


def per_tensor(codes: Array, scale: Any, zero_point: Any = None) -> QuantizedArray:
    """With no check and no copy."""
    if zero_point is not None and is_constant(zero_point) and not zero_point.any():
        zero_point = None
    zero = None if zero_point is None else converted(zero_point, np.int32)
    return QuantizedArray._trusted(codes, converted(scale, np.float32), zero)


def _is_one_encoding(code: str, scale: Array, zero_point: Any) -> bool:
    """Whether the kernels on whole-byte codes with one scale take it as it is."""
    if code not in LIMITS or code in FOUR_BIT or not is_constant(scale, zero_point) or scale.size != 1:
        return False
    return (zero_point is None or zero_point.size == 1) and 0 < float(scale.item()) < np.inf


def _spread(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int) -> Array:
    """A scale or a zero point, made to broadcast against the tensor."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalize_axis_index(axis, len(shape))
    if block_size:
        if parameter.ndim != len(shape) or parameter.shape[axis] != -(-shape[axis] // block_size):
            raise ValueError(f"a parameter of shape {parameter.shape} does not cover {shape} in blocks of {block_size}")
        parameter = np.take(parameter, np.arange(shape[axis]) // block_size, axis)
    elif parameter.ndim == 1:
        parameter = parameter.reshape(-1, *(1,) * (len(shape) - axis - 1))
    if np.broadcast_shapes(parameter.shape, shape) != shape:
        raise ValueError(f"a parameter of shape {parameter.shape} does not fit a tensor of shape {shape}")
    return parameter


class Dequantized(Deferred):
    """DequantizeLinear's result. Products read its codes, and what only moves or picks elements moves those."""

    def __init__(self, codes: Array, scale: Array, zero_point: Any, axis: int, block_size: int, dtype: Any) -> None:
        self.codes, self.scale, self.zero_point, self.dtype = codes, scale, zero_point, np.dtype(dtype)
        self.axis, self.block_size = axis, block_size
        self.has_one_encoding = _is_one_encoding(codes.dtype.name, scale, zero_point)
        self.is_movable = self.has_one_encoding and codes.dtype.kind in "iu"

    def _compute(self) -> Array:
        if self.has_one_encoding:
            return in_memory_order(
                lambda x: dequantize(per_tensor(x, self.scale, self.zero_point), self.dtype), self.codes
            )
        exact = np.float32 if is_float(self.codes.dtype.name) else np.int32
        x, how = converted(self.codes, exact), (self.codes.shape, self.axis, self.block_size)
        if self.zero_point is not None:
            x = x - _spread(converted(self.zero_point, exact), *how)
        return converted(converted(x, np.float32) * _spread(converted(self.scale, np.float32), *how), self.dtype)

    def moved(self, move: Callable[[Array], Array]) -> Dequantized:
        return Dequantized(move(self.codes), self.scale, self.zero_point, 0, 0, self.dtype)

    def _signed(self) -> tuple[Array, Any]:
        if self.codes.dtype != np.uint16:
            return self.codes, self.zero_point
        return _lowered(self.codes), _lowered(
            np.zeros(self.scale.shape) if self.zero_point is None else self.zero_point
        )

    def as_input(self, axes: Any = None) -> QuantizedArray | None:
        """With its axes in this order, if a product can read it."""
        code = self.codes.dtype.name.replace("uint16", "int16")
        if self.dtype != np.float32 or not _is_one_encoding(code, self.scale, self.zero_point):
            return None
        codes, zero_point = self._signed()
        return per_tensor(codes.transpose(axes) if axes else codes, self.scale, zero_point)

    def as_weight(self) -> QuantizedArray | None:
        if self.dtype != np.float32 or self.codes.dtype == np.int32 or self.codes.ndim < 2 or not self.codes.size:
            return None
        (codes, zero), scale = self._signed(), self.scale.astype(np.float32)
        zero = zero.astype(np.int32).reshape(scale.shape) if zero is not None and zero.any() else None
        if self.block_size and scale.size > 1:
            axis = normalize_axis_index(self.axis, codes.ndim)
            return QuantizedArray(
                codes, scale, zero, tuple(self.block_size if i == axis else 1 for i in range(codes.ndim))
            )
        return QuantizedArray(
            codes, *(p if p is None else _spread(p, codes.shape, self.axis, 0) for p in (scale, zero))
        )


def dequantize_linear(
    x: Array, scale: Array, zero_point: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Dequantized:
    return Dequantized(
        x, scale, zero_point, axis, block_size, numpy_type(output_dtype) if output_dtype else scale.dtype
    )


def add(a: Any, b: Any) -> Array:
    """A constant's codes are not folded where the other term has codes too, so that the sum can stay in integers."""
    if all(isinstance(x, Dequantized) and x.is_movable for x in (a, b)) and is_constant(a.codes) != is_constant(
        b.codes
    ):
        a, b = (x.moved(partial(beside, other.codes)) for x, other in ((a, b), (b, a)))
    return plain(a) + plain(b)


def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Array:
    code = (zero_point.dtype if zero_point is not None else numpy_type(output_dtype or TensorProto.UINT8)).name
    division = numpy_type(precision) if precision else scale.dtype
    division = division if division.itemsize == 2 else np.dtype("float32")
    if division == np.float32 and _is_one_encoding(code, scale, zero_point):
        zero = int(zero_point.item()) if zero_point is not None and zero_point.any() else None
        return in_memory_order(lambda x: codes_of(quantize(x, code, scale=float(scale.item()), zero_point=zero)), x)
    step = converted(scale, np.float32)
    refuse((step == 0) | ~np.isfinite(step), step, "scale must be finite and not zero, got {}")
    how = x.shape, axis, block_size
    y = converted(converted(x, division) / _spread(converted(scale, division), *how), np.float32)
    if code not in FLOAT8:
        y = np.where(np.isnan(y), np.float32(0), y)
    if not is_float(code):
        y = np.rint(y) if zero_point is None else np.rint(y) + _spread(zero_point.astype(np.float32), *how)
    low, high = LIMITS.get(code, (0, 2 * _HALF_RANGE - 1))
    return np.clip(y, float(low), float(high)).astype(code)


def dynamic_quantize_linear(x: Array) -> tuple[Array, ...]:
    if not x.size:
        x = np.zeros(x.shape, x.dtype)
    codes, scale, zero_point, *_ = arguments(quantize(x, "uint8", include_zero=True))[1]
    return codes, scale.reshape(()), zero_point.reshape(()).astype(np.uint8)
