"""Steps with arguments, for `post_ops`. Those without are given by name.

The names are "relu", "relu6", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "mish" and "hardswish".
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _checks
from ._chains import PostOp, Quantizing, with_operand
from ._custom.step import custom
from ._tensors.arrays import Abstract, as_array, dtype_name
from ._tensors.values import refuse
from .dispatch.program.operands import broadcast_shapes
from .kernels.post_ops import Step
from .kernels.quant.codes import LIMITS

__all__ = ["add", "clip", "custom", "elu", "leaky_relu", "mul", "quantize"]
__dir__ = __all__.copy  # leaves out what is only imported


def add(array: Any) -> PostOp:
    """Add `array`: a scalar, or a plain or quantized array that broadcasts to the result."""
    return with_operand("add", array)


def mul(array: Any) -> PostOp:
    """Multiply by `array`: a scalar, or a plain or quantized array that broadcasts to the result."""
    return with_operand("mul", array)


def _number(value: Any, name: str) -> np.ndarray:
    if not isinstance(value, Abstract):
        return np.array(_checks.real(value, name))
    array = as_array(value, name)
    if array.ndim:
        raise TypeError(f"{name} must be a real number, got {value!r}")
    array = array.astype(np.float64)
    refuse(array != array, array, f"{name} must be a number, got {{}}")
    return array


def _with_numbers(name: str, **numbers: Any) -> PostOp:
    return PostOp(Step(name, len(numbers)), tuple(_number(v, n) for n, v in numbers.items()))


def clip(low: float | None, high: float | None) -> PostOp:
    """Keep values from `low` to `high`; None leaves that side open."""
    step = _with_numbers("clip", low=-np.inf if low is None else low, high=np.inf if high is None else high)
    least, most = step.arrays
    if isinstance(least, Abstract):
        refuse(least > most, least, "low is {}; low must not be above high")
    elif isinstance(most, Abstract):
        refuse(least > most, most, "high is {}; low must not be above high")
    elif least > most:
        raise ValueError(f"low is {low} and high is {high}; low must not be above high")
    return step


def leaky_relu(slope: float = 0.01) -> PostOp:
    """`x` where it is positive, else `slope * x`."""
    return _with_numbers("leaky_relu", slope=slope)


def elu(alpha: float = 1.0) -> PostOp:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _with_numbers("elu", alpha=alpha)


def quantize(scale: Any, zero_point: Any = 0, dtype: Any = "int8") -> PostOp:
    """Last in a chain, and without `out`: make the result a `QuantizedArray` with codes of type `dtype`.

    `scale` and `zero_point` are scalars, or broadcast to the result.
    """
    code = _checks.one_of(dtype_name(dtype), "dtype", list(LIMITS))
    scale, zero_point = as_array(scale, "scale"), as_array(0 if zero_point is None else zero_point, "zero_point")
    for name, array in (("scale", scale), ("zero_point", zero_point)):
        if array.dtype.kind == "c":
            raise TypeError(f"{name} must be real, got dtype {array.dtype}")
    with np.errstate(all="ignore"):
        scales, zeros = scale.astype(np.float32), zero_point.astype(np.int32)
    refuse(~np.isfinite(scales) | (scales == 0), scale, "scale must be finite and not zero in float32, got {}")
    most, rule = (0, "0") if "float" in code else (2**22, "whole, and within 2**22")
    wrong = (zeros != zero_point) | (zeros > most) | (zeros < -most)
    refuse(wrong, zero_point, f"zero_point must be {rule} for {code}, got {{}}")
    try:
        shape = broadcast_shapes(scales.shape, zeros.shape)
    except ValueError:
        raise ValueError(f"zero_point has shape {zeros.shape}, which does not match scale's {scales.shape}") from None
    return PostOp(Step(Quantizing(code), 2), tuple(np.broadcast_to(p, shape).copy() for p in (scales, zeros)))
