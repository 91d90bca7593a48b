"""Planning a resize."""

from __future__ import annotations

from ....kernels.conv import resampling as kernels
from ...program.operands import Operand
from ...program.plans import Plan
from .. import elementwise
from ..rowwise import each_row

_NANOSECONDS_PER_PIXEL, _NANOSECONDS_PER_TAP = 2, 0.05  # the second for each channel

Tables = tuple[Operand, Operand | None]  # [outputs, taps] int64 indices, and their float64 weights


def _taps(x: Operand, axis: int, indices: Operand, weights: Operand | None) -> kernels.Taps:
    outputs, count = indices.shape
    unrolled = count if count <= kernels.MOST_UNROLLED else 0
    return kernels.Taps(indices, weights, outputs, count, unrolled, x.shape[axis], x.strides[axis])


def resample(plan: Plan, x: Operand, down: Tables, across: Tables, out: Operand, compute: str) -> None:
    """Add the phase for [N, H, W, C]."""
    x, channels = elementwise.contiguous(plan, x), x.shape[3]
    taps = down[0].shape[1] * across[0].shape[1]
    # Two registers fill one with 16-bit results, and a pixel of few channels takes a short vector.
    lanes = min(2 * plan.target.lanes(compute), 1 << (channels - 1).bit_length())
    task = each_row(
        plan,
        kernels.resample,
        out.size // channels,
        _NANOSECONDS_PER_PIXEL + channels * (1 + taps) * _NANOSECONDS_PER_TAP,
        images=x.rows(1),
        down=_taps(x, 1, *down),
        across=_taps(x, 2, *across),
        out=out,
        channels=channels,
        compute=compute,
        lanes=lanes,
    )
    plan.describe(task, f"each output reads {taps} pixels, and vectors run over the channels", (1, lanes))
