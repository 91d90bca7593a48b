"""Operators that treat each element alone."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _chains, _checks
from .._call import Operator, call
from ..dispatch.planners import elementwise
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan
from ..kernels.simd import FLOAT8, FLOATS


def _plan_apply(plan: Plan, steps: _chains.Steps, dtype: Any, x: Operand, *operands: Operand) -> None:
    x = _checks.numbers(x, "x")
    out, compute = _chains.result(plan, x.shape, steps, dtype, _checks.implied_type(x.dtype))
    chain = _chains.chain(x.shape, steps, operands)
    plan.allow_in_place(x, *operands)
    plan.describe(elementwise.apply(plan, x, out, compute, chain), "one pass for the whole chain")


def _plan_cast(plan: Plan, dtype: Any, x: Operand) -> None:
    x = _checks.numbers(x, "x")
    if dtype is None:
        raise TypeError(f"dtype must be one of {', '.join(FLOATS + FLOAT8)}, got None")
    out = plan.result(x.shape, _checks.result_type(plan, dtype, "", FLOATS + FLOAT8))
    plan.allow_in_place(x)
    compute = _checks.compute_type(_checks.implied_type(x.dtype))
    plan.describe(elementwise.apply(plan, x, out, compute), "one pass")


_APPLY = Operator("apply", "x post_ops", _plan_apply)
_CAST = Operator("cast", "x", _plan_cast)


def apply(x: Any, post_ops: Any, *, dtype: Any = None, out: Any = None) -> np.ndarray:
    """Run `post_ops` on `x`, of any shape, in one pass.

    For the shared keywords, see `help(zenjit)`.
    """
    steps, arrays = _chains.resolve(post_ops)
    return call(_APPLY, (steps, dtype), out, x, *arrays)


def cast(x: Any, dtype: Any, *, out: Any = None) -> np.ndarray:
    """Convert `x` to `dtype`, among the float types and float8: the bits of `x.astype(dtype)`, and a NaN for a NaN.

    For the shared keywords, see `help(zenjit)`.
    """
    return call(_CAST, (dtype,), out, x)
