"""`group_norm`."""

from __future__ import annotations

from typing import Any

import numpy as np

from .. import _chains, _checks, _lookalikes
from .._call import Operator, call
from ..dispatch.planners.conv import group_norm as planner
from ..dispatch.program.operands import Operand
from ..dispatch.program.plans import Plan


def _plan(
    plan: Plan,
    groups: Any,
    eps: Any,
    steps: _chains.Steps,
    dtype: Any,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    *operands: Operand,
) -> None:
    x, groups, eps = _checks.numbers(x, "x"), _checks.integer(groups, "groups", 1), _checks.real(eps, "eps", 0)
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}; it must be [N, ..., C]")
    if x.shape[-1] % groups:
        raise ValueError(f"groups is {groups}, which does not divide the {x.shape[-1]} channels of x {x.shape}")
    parameters = [o and _checks.parameter(o, name, x.shape[-1:]) for o, name in ((weight, "weight"), (bias, "bias"))]
    out, _ = _chains.result(plan, x.shape, steps, dtype, _checks.implied_type(x.dtype))
    chain = _chains.chain(x.shape, steps, operands)
    plan.allow_in_place(x, *operands)
    plan.dims = {"groups": groups}
    if x.size:
        planner.group_norm(plan, x, groups, parameters, eps, out, _checks.wider_compute_type(x, out), chain)


_GROUP_NORM = Operator("group_norm", "x weight bias post_ops", _plan)


def group_norm(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    post_ops: Any = (),
    dtype: Any = None,
    out: Any = None,
) -> np.ndarray:
    """`post_ops((x - mean) / sqrt(var + eps) * weight + bias)`, with the statistics of each group in each image.

    - `x`: [N, ..., C]. The first axis is always the batch.
    - `groups`: how many equal runs the channels form. C gives instance norm.
    - `weight`, `bias`: a value for each channel.

    For the shared keywords, see `help(zenjit)`.
    """
    if type(x) is not np.ndarray:
        _lookalikes.pooled_image(x)
    steps, arrays = _chains.resolve(post_ops)
    return call(_GROUP_NORM, (groups, eps, steps, dtype), out, x, weight, bias, *arrays)
