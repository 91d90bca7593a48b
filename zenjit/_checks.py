"""Argument checks and result types that planning functions share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from ._tensors.arrays import dtype_name
from .dispatch.machine import settings
from .dispatch.machine.settings import flag as flag
from .dispatch.machine.settings import integer as integer
from .dispatch.planners.tensors import implied_type as implied_type
from .dispatch.program.operands import Operand
from .dispatch.program.plans import Plan
from .kernels.simd import FLOAT8, FLOATS, INTEGERS


def required(operand: Operand | None, name: str) -> Operand:
    if operand is None:
        raise TypeError(f"{name} must be an array, got None")
    return operand


def numbers(operand: Operand | None, name: str) -> Operand:
    """An operand that a float operator can read: any float type, or integers."""
    operand = required(operand, name)
    if operand.dtype == "bool":
        return Operand(operand.slot, "uint8", operand.shape, operand.strides, operand.offset, operand.writeable)
    if operand.dtype not in FLOATS + FLOAT8 + INTEGERS:
        raise TypeError(f"{name} has dtype {operand.dtype}; it must be {', '.join(FLOATS)}, float8 or an integer type")
    return operand


def chosen_precision(now: settings.Settings, precision: Any) -> str:
    return now.precision if precision is None else settings.precision(precision, "precision")


def result_type(plan: Plan, dtype: Any, default: str, allowed: Sequence[str] = FLOATS) -> str:
    """`dtype=` or `out.dtype`, which must agree, else the default."""
    asked = None if dtype is None else dtype_name(dtype)
    if plan.out and asked not in (None, plan.out.dtype):
        raise TypeError(f"dtype is {asked} but out has dtype {plan.out.dtype}; they must agree")
    chosen = plan.out.dtype if plan.out else asked or default
    if chosen not in allowed:
        raise TypeError(
            f"{'out has dtype' if plan.out else 'dtype is'} {chosen}; it must be one of {', '.join(allowed)}"
        )
    return chosen


def compute_type(result: str) -> str:
    return "float64" if result == "float64" else "float32"


def wider_compute_type(source: Operand, out: Operand) -> str:
    """For operators that take differences: narrowing float64 data first would lose them."""
    return "float64" if "float64" in (implied_type(source.dtype), out.dtype) else "float32"


def axis_index(axis: Any, ndim: int, name: str = "axis") -> int:
    if not -ndim <= integer(axis, name) < ndim:
        fits = f"from {-ndim} to {ndim - 1}" if ndim else "an axis, and a scalar has none"
        raise ValueError(f"{name} is {axis}, but the array has {ndim} axes; it must be {fits}")
    return int(axis) % ndim


def real(value: Any, name: str, least: float = -math.inf) -> float:
    """A number that is not NaN."""
    if not isinstance(value, Real) and not (getattr(value, "shape", None) == () and "complex" not in str(value.dtype)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    if not float(value) >= least:
        raise ValueError(f"{name} must be {'a number' if least == -math.inf else f'at least {least:g}'}, got {value}")
    return float(value) if least else abs(float(value))  # as keys, -0.0 and 0.0 are one


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def parameter(operand: Operand | None, name: str, shape: tuple[int, ...]) -> Operand:
    """A weight, bias or statistic, broadcast to the axes that it runs along."""
    operand = numbers(operand, name)
    extra = operand.ndim - len(shape)
    if extra > 0 and operand.shape[:extra] == (1,) * extra and operand.shape[extra:] == shape:
        return operand.view(shape)
    return operand.broadcast_to(shape, name)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
