"""Softmax and rotary embedding."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call
from ..dispatch.planners import transformer
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan


def _plan_softmax(plan: Plan, axis: Any, log: Any, dtype: Any, x: Operand) -> None:
    x = _checks.numbers(x, "x")
    axis, log = _checks.axis_index(axis, x.ndim), _checks.flag(log, "log")
    dtype = _checks.result_type(plan, dtype, _checks.implied_type(x.dtype))
    out = plan.result(x.shape, dtype, transformer.contiguous_from(x.shape, axis))
    plan.allow_in_place(x)
    plan.dims = {"width": x.shape[axis]}
    transformer.softmax(plan, x, out, axis, log, _checks.wider_compute_type(x, out))


def _plan_rope(plan: Plan, interleaved: Any, x: Operand, cos: Operand, sin: Operand) -> None:
    x, cos, sin = _checks.numbers(x, "x"), _checks.numbers(cos, "cos"), _checks.numbers(sin, "sin")
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"x has shape {x.shape}; its last axis must have an even length, to form pairs")
    for name, angles in (("cos", cos), ("sin", sin)):
        angles.broadcast_to((*x.shape[:-1], x.shape[-1] // 2), name)
    out = plan.result(x.shape, _checks.result_type(plan, None, _checks.implied_type(x.dtype)))
    plan.allow_in_place(x)
    transformer.rope(plan, x, cos, sin, out, _checks.flag(interleaved, "interleaved"), _checks.compute_type(out.dtype))


_SOFTMAX = Operator("softmax", "x", _plan_softmax)
_ROPE = Operator("rope", "x cos sin", _plan_rope)


def softmax(x: Any, axis: int = -1, *, log: bool = False, dtype: Any = None, out: Any = None) -> np.ndarray:
    """`exp(x) / sum(exp(x))` along one axis, or with `log` its logarithm."""
    return call(_SOFTMAX, (axis, log, dtype), out, x)


def rope(x: Any, cos: Any, sin: Any, *, interleaved: bool = False, out: Any = None) -> np.ndarray:
    """Turn each pair `(a, b)` of the last axis into `(a * cos - b * sin, b * cos + a * sin)`.

    A pair is `x[..., i]` and `x[..., i + dim / 2]`, or if `interleaved` two neighbours. `cos` and `sin` broadcast
    against `[..., dim / 2]`.
    """
    return call(_ROPE, (interleaved,), out, x, cos, sin)
