"""Planning the norms."""

from __future__ import annotations

import math
from typing import Any

from ...kernels.post_ops import Step
from ...kernels.rows import norms as kernels
from ..program.operands import Operand
from ..program.plans import Plan
from . import elementwise
from .elementwise import Chain, contiguous
from .rowwise import each_row

_NANOSECONDS_PER_ROW, _NANOSECONDS_PER_ELEMENT = 20, 0.12  # in L2
_STREAMED_BYTES = 1 << 25  # a result that fills L3 will not be found there, so its old lines are not worth reading
_REPEATED_ELEMENTS = 512  # a row this long hides the epilogue's cost per row, and its parameters take 6 KiB of L1


def _dense(plan: Plan, vector: Operand | None) -> Any:
    return vector and contiguous(plan, vector, 0)


def row_norm(
    plan: Plan,
    x: Operand,
    residual: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    out: Operand,
    *,
    centered: bool,
    axis: int,
    eps: float,
    compute: str,
) -> None:
    """Normalize the axes from `axis` on. Unless `centered`, `residual` is written, and must be contiguous in those."""
    if not x.size:
        return
    assert centered or not residual or residual.is_contiguous(axis)
    x, residual = contiguous(plan, x, axis), residual and contiguous(plan, residual, axis)
    weight, bias = _dense(plan, weight), _dense(plan, bias)
    scaled = x if centered else residual or x, residual, weight, bias, out
    half = plan.settings.f16_fma and all(operand.dtype == "float16" for operand in scaled if operand)
    size = math.prod(x.shape[axis:])
    task = each_row(
        plan,
        kernels.row_norm,
        x.size // size,
        _NANOSECONDS_PER_ROW + size * _NANOSECONDS_PER_ELEMENT * (1.5 if residual else 1),
        x=x.rows(axis),
        residual=residual and residual.rows(axis),
        out=out.rows(axis),
        scaling=kernels.Scaling(
            weight, bias, size, out.nbytes >= _STREAMED_BYTES, kernels.Norm(centered, compute, half)
        ),
        eps=eps,
    )
    plan.describe(task, f"one pass sums each row, and one scales it in {'float16' if half else compute}")


def _repeats(arrays: list[Operand], axis: int) -> int:
    """How many pixels to treat as one row, where the channels come last and are few."""
    shape = arrays[0].shape
    pixels, channels = math.prod(shape[:axis]), shape[axis]
    if math.prod(shape[axis + 1 :]) == 1:
        for repeats in range(min(_REPEATED_ELEMENTS // channels, pixels), 1, -1):
            if pixels % repeats == 0 and all(a.reshape((pixels // repeats, repeats * channels)) for a in arrays):
                return repeats
    return 1


def batch_norm(
    plan: Plan,
    x: Operand,
    mean: Operand,
    var: Operand,
    weight: Operand | None,
    bias: Operand | None,
    out: Operand,
    *,
    axis: int,
    eps: float,
    compute: str,
    chain: Chain,
) -> None:
    if not x.size:
        return
    arrays, channels = [contiguous(plan, x), out, *chain.operands], x.shape[axis]
    repeats = _repeats(arrays, axis)
    if repeats > 1:
        arrays, axis = [a.view((x.size // (repeats * channels), repeats * channels)) for a in arrays], 1
    x, out, *operands = arrays
    table = plan.temporary((3, repeats * channels, *(1,) * (x.ndim - 1 - axis)), compute)
    vectors = kernels.Channels(*(_dense(plan, vector) for vector in (mean, var, weight, bias)), channels, eps)
    plan.phase(kernels.channel_parameters.bind(channels=vectors, out=table, repeats=repeats), 1, 1)
    # Folding the mean into the bias would save a step, and lose the values near a large mean.
    steps = tuple(Step(name, 1) for name in ("subtract", "mul", "add")[: 3 if bias else 2])
    planes = (table.sliced(0, i, i + 1).view(table.shape[1:]).broadcast_to(x.shape, "") for i in range(len(steps)))
    whole = Chain(steps, tuple(planes)).then(Chain(chain.steps, tuple(operands)))
    plan.describe(elementwise.apply(plan, x, out, compute, whole), "a factor for each channel, then one pass")
