"""Post-ops with arguments, for `post_ops=`. Those without are given by name, such as "relu" or "gelu"."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _checks
from ._chains import PostOp, with_operand
from .kernels.post_ops import Step

__all__ = ["add", "clip", "elu", "leaky_relu", "mul"]


def add(array: Any) -> PostOp:
    """Add a scalar, or a plain or quantized array that broadcasts to the result."""
    return with_operand("add", array)


def mul(array: Any) -> PostOp:
    """Multiply by a scalar, or by a plain or quantized array that broadcasts to the result."""
    return with_operand("mul", array)


def _with_numbers(name: str, **numbers: Any) -> PostOp:
    return PostOp(Step(name, len(numbers)), tuple(np.array(_checks.real(v, n)) for n, v in numbers.items()))


def clip(low: float | None, high: float | None) -> PostOp:
    """Keep values between two bounds; None leaves that side open."""
    step = _with_numbers("clip", low=-np.inf if low is None else low, high=np.inf if high is None else high)
    if step.arrays[0] > step.arrays[1]:
        raise ValueError(f"low is {low} and high is {high}; low must not be above high")
    return step


def leaky_relu(slope: float = 0.01) -> PostOp:
    """`x` where it is positive, else `slope * x`."""
    return _with_numbers("leaky_relu", slope=slope)


def elu(alpha: float = 1.0) -> PostOp:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _with_numbers("elu", alpha=alpha)
