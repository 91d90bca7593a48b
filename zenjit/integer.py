"""Operators from per-tensor quantized arrays to the same, so that a quantized graph stays in integers.

Each lands within one code of dequantizing, computing and quantizing in float64.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from . import _checks, _lookalikes
from ._call import Operator, call
from ._keys import remembered
from ._tensors import granularity
from ._tensors.arguments import arguments
from ._tensors.arrays import as_array, as_integers
from ._tensors.quantized import QuantizedArray
from ._tensors.values import number, refuse, vector
from .dispatch.planners import integer as _integer
from .dispatch.program.operands import Operand, broadcast_shapes
from .dispatch.program.plans import Plan
from .kernels.quant.codes import INTEGER_CODES, LIMITS

__all__ = ["add", "layer_norm", "softmax"]
__dir__ = __all__.copy  # leaves out what is only imported


def _opened(q: Any, name: str) -> tuple[np.ndarray, float, float]:
    """The codes, and the scale and intercept that give their values."""
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"{name} must be a per-tensor QuantizedArray, got {type(q).__name__}; see zenjit.quantize")
    layout, (_, scales, zero_point, offset, _) = arguments(q)
    if layout.code not in INTEGER_CODES:
        raise TypeError(f"{name} has {layout.code} codes; they must be one of {', '.join(INTEGER_CODES)}")
    if scales.size > 1:
        raise ValueError(f"{name} has scales of shape {scales.shape}; it must be quantized per tensor")
    if not scales.size:
        return q._byte_codes(), 1.0, 0.0
    scale = scales.item() if type(scales) is np.ndarray else number(scales)
    intercept = 0.0 if offset is None else number(offset)
    return q._byte_codes(), scale, intercept if zero_point is None else intercept - number(zero_point) * scale


class _Encoding(NamedTuple):
    """How a result is quantized."""

    code: str
    scale: np.ndarray
    zero_point: np.ndarray
    numbers: tuple[Any, Any]  # the same two, from `number`

    def wrap(self, codes: np.ndarray) -> QuantizedArray:
        return QuantizedArray._trusted(codes, self.scale, self.zero_point, code_type=self.code)


@remembered()  # checking takes longer than a small call
def _encoding(scale: Any, zero_point: Any, dtype: Any) -> _Encoding:
    code = granularity.type_among(dtype, "dtype", list(INTEGER_CODES))
    stored = granularity.floats(scale, "scale", "float32")
    if stored.size != 1:
        raise ValueError(
            f"scale has shape {stored.shape}; the result is quantized per tensor, so it must be one number"
        )
    refuse(stored == 0, as_array(scale, "scale"), "scale must not be zero in float32, got {}")
    zero: Any = granularity.zero_points(0 if zero_point is None else zero_point, code, ())
    return _Encoding(code, stored.reshape(()), zero.astype(np.int32), (number(stored), number(zero)))


def _plan_add(plan: Plan, code: str, compute: str | None, a: Operand, b: Operand, numbers: Operand) -> None:
    try:
        shape = broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"a has shape {a.shape} and b has shape {b.shape}, which do not broadcast together") from None
    out = plan.result(shape, INTEGER_CODES[code])
    plan.shown.pop()
    _integer.add(plan, a.broadcast_to(shape, "a"), b.broadcast_to(shape, "b"), numbers, out, code, compute)


def _row_shape(x: Operand) -> tuple[int, ...]:
    if not x.ndim:
        raise ValueError("x is a scalar; it must have an axis to work along")
    return x.shape[-1:]


def _plan_layer_norm(
    plan: Plan, code: str, eps: Any, x: Operand, weight: Operand | None, bias: Operand | None, numbers: Operand
) -> None:
    shape, eps = _row_shape(x), _checks.real(eps, "eps", 0)
    weight, bias = (o and _checks.parameter(o, name, shape) for o, name in ((weight, "weight"), (bias, "bias")))
    plan.shown.pop()
    _integer.layer_norm(plan, x, weight, bias, numbers, plan.result(x.shape, INTEGER_CODES[code]), code, eps)


def _plan_softmax(plan: Plan, code: str, x: Operand, numbers: Operand) -> None:
    _row_shape(x)
    plan.shown.pop()
    _integer.softmax(plan, x, numbers, plan.result(x.shape, code))


def _plan_surrogate(plan: Plan, code: str, x: Operand, *scores: Operand) -> None:
    _row_shape(x)
    del plan.shown[1:]
    spread = [operand.broadcast_to(x.shape[:-1], "surrogate") for operand in scores]
    _integer.surrogate_softmax(plan, x, spread, plan.result(x.shape, code))


@remembered()
def _scores(bias: Any, slope: Any, limit: Any, code: str) -> tuple[Any, ...]:
    """The least score, the slope, and the limit cut to the greatest distance that these codes can have."""
    given = {"bias": bias, "slope": slope, "limit": limit}
    arrays = {name: as_integers(value, f"the surrogate's {name}", strict=True) for name, value in given.items()}
    try:
        broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(str(array.shape) for array in arrays.values())
        raise ValueError(f"the surrogate's parts have shapes {shapes}, which do not broadcast together") from None
    for name, array in arrays.items():
        least, wide = int(name == "bias"), array.astype(np.int64)
        refuse(
            (wide < least) | (wide >= 2**31),
            array,
            f"the surrogate's {name} must be from {least} to 2**31 - 1, got {{}}",
        )
        arrays[name] = wide
    bias, slope, limit = arrays.values()
    limit = np.minimum(limit, LIMITS[code][1] - LIMITS[code][0])
    lowest = (bias - slope * limit)[...]
    refuse(lowest < 0, lowest, "the surrogate's score bias - slope * limit is {}; it must not be negative")
    return lowest, slope, limit[...]


_ADD = Operator("integer.add", "a b", _plan_add)
_LAYER_NORM = Operator("integer.layer_norm", "x weight bias", _plan_layer_norm)
_SOFTMAX = Operator("integer.softmax", "x", _plan_softmax)
_SURROGATE = Operator("integer.softmax", "x surrogate", _plan_surrogate)
_PROBABILITIES = {code: _encoding(1 / (LIMITS[code][1] + 1), 0, code) for code in ("uint8", "int16")}


def add(
    a: QuantizedArray, b: QuantizedArray, *, scale: Any, zero_point: Any = 0, dtype: Any = "int8"
) -> QuantizedArray:
    """`a + b`, which broadcast together, quantized with `scale` and `zero_point` to codes of type `dtype`."""
    (a_codes, a_scale, a_intercept), (b_codes, b_scale, b_intercept) = _opened(a, "a"), _opened(b, "b")
    result = _encoding(scale, zero_point, dtype)
    step, zero = result.numbers
    numbers = a_scale / step, b_scale / step, (a_intercept + b_intercept) / step + zero
    known = type(numbers[0]) is type(numbers[1]) is type(numbers[2]) is float
    compute = _integer.sum_type(numbers, a_codes.itemsize, b_codes.itemsize) if known else None
    return result.wrap(call(_ADD, (result.code, compute), None, a_codes, b_codes, vector(*numbers)))


def layer_norm(
    x: QuantizedArray,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    scale: Any,
    zero_point: Any = 0,
    dtype: Any = "int8",
) -> QuantizedArray:
    """`zj.layer_norm(x, weight, bias, eps=eps)`, quantized with `scale` and `zero_point` to codes of type `dtype`.

    It runs over the last axis, with statistics from exact sums. `weight` and `bias` are float vectors.
    """
    codes, x_scale, _ = _opened(x, "x")
    if type(weight) is not np.ndarray or type(bias) is float:
        _lookalikes.norm_parameters(codes, weight, bias)
    result = _encoding(scale, zero_point, dtype)
    numbers = vector(x_scale, *result.numbers)
    return result.wrap(call(_LAYER_NORM, (result.code, eps), None, codes, weight, bias, numbers))


def softmax(x: QuantizedArray, *, dtype: Any = "uint8", surrogate: Any = None) -> QuantizedArray:
    """Softmax over the last axis of `x`. `dtype` is uint8, for codes of scale 1/256, or int16, for scale 1/32768.

    `surrogate=(bias, slope, limit)`, for models trained with it, replaces the exponential by the integer score
    `bias - slope * min(row maximum - code, limit)`. Each is an integer or an array over the leading axes.
    """
    codes, x_scale, _ = _opened(x, "x")
    known = type(dtype) is str and dtype in _PROBABILITIES
    result = _PROBABILITIES[dtype if known else granularity.type_among(dtype, "dtype", list(_PROBABILITIES))]
    if surrogate is None:
        return result.wrap(call(_SOFTMAX, (result.code,), None, codes, vector(x_scale)))
    if not _checks.is_sequence(surrogate) or len(surrogate) != 3:
        raise TypeError(f"surrogate must be (bias, slope, limit), got {surrogate!r}")
    return result.wrap(call(_SURROGATE, (result.code,), None, codes, *_scores(*surrogate, arguments(x)[0].code)))
