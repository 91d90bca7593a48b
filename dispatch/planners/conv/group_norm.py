"""Planning GroupNorm."""

from __future__ import annotations

import math

from ....kernels.conv import group_norm as kernels
from ....kernels.post_ops import Step
from ....kernels.simd import ceil_div
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..elementwise import Chain
from ..rowwise import each_row

_ROW_ELEMENTS = 256  # pixels of few channels are joined up to this, which hides the cost of a row
# The parts follow from an image's shape alone, so that bits depend on neither the threads nor the batch.
_PARTS, _LEAST_PART_ROWS, _MOST_PART_ROWS = 4, 32, 512
_NANOSECONDS_PER_ELEMENT, _NANOSECONDS_PER_MOMENT = 0.12, 1
_STEPS = Step("subtract", 1), Step("mul", 1), Step("add", 1)


def _as_rows(arrays: list[Operand]) -> tuple[list[Operand], int]:
    """[N, ..., C] as [N, rows, repeats * C], if all allow it. Their layouts never change the statistics' order."""
    images, *inner, channels = arrays[0].shape
    pixels = math.prod(inner)
    repeats = next((n for n in range(_ROW_ELEMENTS // channels, 1, -1) if pixels % n == 0), 1)
    views = [array.reshape((images, pixels // repeats, repeats * channels)) for array in arrays]
    fit = [view for view in views if view and (view.is_contiguous(-1) or not view.strides[-1])]
    return (fit if len(fit) == len(arrays) else arrays), repeats


def group_norm(
    plan: Plan,
    x: Operand,
    groups: int,
    parameters: list[Operand | None],
    eps: float,
    out: Operand,
    compute: str,
    chain: Chain,
) -> None:
    """`parameters` are the weight and the bias."""
    images, channels = x.shape[0], x.shape[-1]
    (x, out, *operands), repeats = _as_rows([elementwise.contiguous(plan, x, 1), out, *chain.operands])
    width = repeats * channels
    rows = x.size // (images * width)
    part_rows = min(max(ceil_div(rows, _PARTS), _LEAST_PART_ROWS), _MOST_PART_ROWS, rows)
    parts = ceil_div(rows, part_rows)
    moments = kernels.Moments(plan.temporary((images, parts, 2, width), "float64"), rows, part_rows, repeats, channels)
    each_row(
        plan,
        kernels.column_moments,
        images * parts,
        part_rows * width * _NANOSECONDS_PER_ELEMENT,
        x=x.view((images, rows, width)).rows(),
        moments=moments,
    )
    table = plan.temporary((images, 3, width), compute)
    weight, bias = (p and elementwise.contiguous(plan, p) for p in parameters)
    each_row(
        plan,
        kernels.group_parameters,
        images * groups,
        (parts + 1) * width / groups * _NANOSECONDS_PER_MOMENT,
        moments=moments,
        groups=groups,
        eps=eps,
        weight=weight,
        bias=bias,
        out=table,
    )
    shape = images, *(1,) * (x.ndim - 2), x.shape[-1]
    planes = (table.sliced(1, i, i + 1).sliced(2, 0, shape[-1]).view(shape).broadcast_to(x.shape, "") for i in range(3))
    whole = Chain(_STEPS, tuple(planes)).then(Chain(chain.steps, tuple(operands)))
    plan.describe(elementwise.apply(plan, x, out, compute, whole), "one pass sums each channel, and one scales it")
