"""Softmax, top-k and rotary embedding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import _checks
from .._call import Operator, call
from ..dispatch.planners import selection, transformer
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan


def _plan_softmax(plan: Plan, axis: Any, log: Any, dtype: Any, x: Operand) -> None:
    x = _checks.numbers(x, "x")
    log, dtype = _checks.flag(log, "log"), _checks.result_type(plan, dtype, _checks.implied_type(x.dtype))
    if axis is None or isinstance(axis, tuple):
        axes = range(x.ndim) if axis is None else sorted(_checks.axis_index(each, x.ndim) for each in axis)
        if len(set(axes)) < len(axes):
            raise ValueError(f"axis is {axis}, which names an axis twice")
        out = plan.result(x.shape, dtype, 0)
        plan.dims = {"width": math.prod(x.shape[each] for each in axes)}
        transformer.joint_softmax(plan, x, out, list(axes), log, _checks.wider_compute_type(x, out))
        return
    axis = _checks.axis_index(axis, x.ndim)
    out = plan.result(x.shape, dtype, transformer.contiguous_from(x.shape, axis))
    plan.allow_in_place(x)
    plan.dims = {"width": x.shape[axis]}
    transformer.softmax(plan, x, out, axis, log, _checks.wider_compute_type(x, out))


def _plan_topk(plan: Plan, k: Any, axis: Any, largest: Any, x: Operand) -> None:
    dtype, x = _checks.required(x, "x").dtype, _checks.numbers(x, "x")
    k, axis, largest = _checks.integer(k, "k", 0), _checks.axis_index(axis, x.ndim), _checks.flag(largest, "largest")
    if k > x.shape[axis]:
        raise ValueError(f"k is {k}, but axis {axis} of x has only {x.shape[axis]} elements")
    shape, order = (*x.shape[:axis], k, *x.shape[axis + 1 :]), (*range(axis), *range(axis + 1, x.ndim), axis)
    x, values, indices = (
        each.transpose(*order) for each in (x, plan.result(shape, dtype), plan.result(shape, "int64"))
    )
    plan.dims = {"width": x.shape[-1], "k": k}
    selection.top_k(plan, x, values, indices, largest)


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
_TOPK = Operator("topk", "x", _plan_topk)
_ROPE = Operator("rope", "x cos sin", _plan_rope)


def softmax(x: Any, axis: Any = -1, *, log: bool = False, dtype: Any = None, out: Any = None) -> np.ndarray:
    """`exp(x) / sum(exp(x))` over `axis`: one, a tuple, or with None all. With `log`, its logarithm.

    For the shared keywords, see `help(zenjit)`.
    """
    return call(_SOFTMAX, (axis, log, dtype), out, x)


def topk(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """The `k` largest values of `x` along `axis`, best first, and their int64 indices; without `largest`, the smallest.

    Ties go to the lower index, and NaN counts as the largest.
    """
    return call(_TOPK, (k, axis, largest), None, x)


def rope(x: Any, cos: Any, sin: Any, *, interleaved: bool = False, out: Any = None) -> np.ndarray:
    """Turn each pair `(a, b)` of the last axis of `x` into `(a * cos - b * sin, b * cos + a * sin)`.

    A pair is `x[..., i]` and `x[..., i + dim / 2]`, or if `interleaved` two neighbours. `cos` and `sin` broadcast
    against [..., dim / 2].

    For the shared keywords, see `help(zenjit)`.
    """
    return call(_ROPE, (interleaved,), out, x, cos, sin)
